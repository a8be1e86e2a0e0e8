SLOW = """\
from rejelly_nb.models import BatchLimits
slow = MockModel(delay=0.05, price=Price(1, 0))
slow.batch_limits = BatchLimits(texts=10, concurrency=1)
texts = [f"text {n}" for n in range(5_000)]
"""


def test_a_cell_shows_progress_and_after_an_interrupt_goes_on_where_it_was(kernel):
    kernel.run(SLOW)
    kernel.start("vectors = await rj.embed(texts, slow)")
    kernel.wait_for(lambda result: "0 of 5,000 texts" in result.live()[1])
    assert "Embedding" in kernel.result.live()[1]
    kernel.interrupt()
    assert "Stopped: embed" in kernel.finish().view["text/plain"]
    kernel.run("slow.delay, slow.batch_limits = 0, BatchLimits()")
    done = kernel.run("vectors = await rj.embed(texts, slow)")
    assert "reused → 256 dimensions" in done.view["text/plain"]
    assert not done.stderr
    assert int(kernel.eval("sum(map(len, slow.embedded))")) <= 5_010


def test_the_kernels_cap_holds_and_the_ledger_has_each_request_once(kernel):
    kernel.run("before = len(rj.usage_frame(history=True))\nawait rj.embed('first', echo)")
    assert kernel.eval("len(rj.usage_frame(history=True)) - before") == "1"
    kernel.run("%budget 0")
    assert "BudgetExceededError" in kernel.attempt("await rj.embed('second', echo)").error

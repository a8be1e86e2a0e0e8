"""The model here would stream for minutes, so a cell that ends at all was stopped."""

import re

import pytest

SETUP = """\
slow = MockModel("word " * 20_000, chunk_delay=0.02, price=Price(1, 10))
closed = []

@rj.create_agent(model=slow)
async def child(n):
    await rj.equip_resource("r", create=lambda: n, destroy=closed.append)
    rj.equip_instruction(f"child {n}")
    async def announce(events):
        async for event in events:
            if event.type == "text":
                return print("streaming", flush=True)
    rj.on_stream(announce)
    return await rj.prompt_agent()

@rj.create_agent
async def parent():
    await asyncio.gather(child(1), child(2))
    await child(3)
"""


def start_streaming(kernel, cell):
    kernel.run(SETUP)
    kernel.start(cell)
    kernel.wait_for(lambda result: result.stdout.count("streaming") >= 2)


def assert_stopped_cleanly(kernel):
    result = kernel.finish(10)
    assert result.error and len(result.error.splitlines()) < 14, result.error
    kernel.run("await asyncio.sleep(0.1)")
    assert kernel.eval("sorted(closed), len(slow.calls)") == "([1, 2], 2)"
    assert (
        kernel.eval("rj.last_run().status, rj.last_run().usage.cost_usd > 0")
        == "('cancelled', True)"
    )
    return result


@pytest.mark.parametrize(
    "cell",
    [
        "%agent parent()",
        "%%agent\nawait parent()",
        "await parent()",
        "parent.run_sync()",
        "%%time\n%agent parent()",
        "await asyncio.sleep(0)\nparent.run_sync()",
        "async with rj.run_with():\n    await parent()",
        "with rj.run_with():\n    parent.run_sync()",
        "for _ in range(5):\n    try:\n        await parent()\n    except Exception:\n        pass",
    ],
)
def test_an_interrupt_ends_a_parent_with_streaming_children(any_kernel, cell):
    start_streaming(any_kernel, cell)
    any_kernel.interrupt()
    result = assert_stopped_cleanly(any_kernel)
    assert result.view["text/plain"].startswith("Stopped")
    assert not result.ok or "%%time" in cell  # which swallows every error in IPython 8


@pytest.mark.parametrize(
    "cell",
    [
        "gate = asyncio.Semaphore(2)\n"
        "async def gated(n):\n    async with gate:\n        return await child(n)\n"
        "await asyncio.gather(*map(gated, range(1, 9)), return_exceptions=True)",
        "from concurrent.futures import ThreadPoolExecutor\n"
        "with ThreadPoolExecutor(2) as pool:\n    list(pool.map(child.run_sync, range(1, 9)))",
    ],
    ids=["tasks", "threads"],
)
def test_runs_that_wait_their_turn_do_not_start_after_an_interrupt(any_kernel, cell):
    start_streaming(any_kernel, cell)
    any_kernel.interrupt()
    assert not any_kernel.finish(10).ok
    any_kernel.run("await asyncio.sleep(0.1)")
    assert any_kernel.eval("sorted(closed), len(slow.calls)") == "([1, 2], 2)"


def test_the_stop_button_does_the_same_and_is_shown_only_where_it_works(any_kernel):
    start_streaming(any_kernel, "%agent parent()")
    any_kernel.wait_for(lambda result: "word word" in result.live()[1])
    has_button = 'data-action="stop"' in any_kernel.result.live()[1]
    assert has_button == (any_kernel.version == "7")
    any_kernel.click(action="stop") if has_button else any_kernel.interrupt()
    assert "last_run()" in assert_stopped_cleanly(any_kernel).error


def test_a_blocking_cell_shows_no_dead_button(kernel):
    start_streaming(kernel, "parent.run_sync()")
    kernel.wait_for(lambda result: "word word" in result.live()[1])
    assert "<button" not in kernel.result.live()[1]
    kernel.interrupt()
    assert_stopped_cleanly(kernel)


def test_a_second_interrupt_gets_past_blocking_code(any_kernel):
    any_kernel.run("%%agent stuck()\nprint('in', flush=True)\ntime.sleep(600)")
    any_kernel.start("%%agent\nawait asyncio.gather(stuck())")
    any_kernel.wait_for(lambda result: result.stdout)
    any_kernel.interrupt()
    any_kernel.wait_for(lambda result: result.live()[0])
    any_kernel.interrupt()
    assert not any_kernel.finish(10).ok
    assert any_kernel.eval("rj.last_run().status") == "'cancelled'"


def test_an_interrupt_outside_a_run_is_an_ordinary_one(any_kernel):
    any_kernel.run("%%agent quick()\n1")
    any_kernel.start("quick.run_sync()\nprint('in', flush=True)\ntime.sleep(600)")
    any_kernel.wait_for(lambda result: result.stdout)
    any_kernel.interrupt()
    assert "KeyboardInterrupt" in any_kernel.finish(10).error


REFUND = """\
from rejelly_nb.middleware import require_approval
paid = []
def refund(amount: int):
    paid.append(amount)

@rj.create_agent(model=MockModel(
    lambda c: c.messages[-1]["content"] if len(c.messages) > 1 else calls_tool("refund", amount=5)
))
async def clerk():
    rj.equip_tool(refund, middleware=[require_approval()])
    rj.equip_instruction("Refund it.")
    return await rj.prompt_agent()
"""


@pytest.mark.parametrize(("action", "paid"), [("approve", "[5]"), ("deny", "[]")])
def test_a_tool_waits_for_a_click(kernel, action, paid):
    kernel.run(REFUND)
    kernel.start("%agent clerk()")
    html = kernel.wait_for(lambda result: "Approve" in result.live()[1]).live()[1]
    kernel.click(action=action, id=re.search(r'data-id="(\w+)"', html)[1])
    assert kernel.finish().ok
    assert kernel.eval("paid") == paid


@pytest.mark.parametrize(("typed", "paid"), [("y", "[5]"), ("", "[]")])
def test_where_no_click_can_arrive_approval_is_typed(any_kernel, typed, paid):
    any_kernel.run(REFUND)
    any_kernel.start("clerk.run_sync()")
    assert "Run refund with" in any_kernel.client.get_stdin_msg(timeout=30)["content"]["prompt"]
    any_kernel.client.input(typed)
    assert any_kernel.finish().ok
    assert any_kernel.eval("paid") == paid


def test_an_interrupted_question_does_not_take_the_next_answer(any_kernel):
    any_kernel.run(REFUND)
    any_kernel.start("clerk.run_sync()")
    any_kernel.client.get_stdin_msg(timeout=30)
    any_kernel.interrupt()
    assert not any_kernel.finish(10).ok
    any_kernel.start("time.sleep(0.1); input()")
    any_kernel.client.get_stdin_msg(timeout=30)
    any_kernel.client.input("y")
    assert any_kernel.finish(10).value == "'y'"
    assert any_kernel.eval("paid") == "[]"


def test_with_nobody_to_ask_approval_is_denied(any_kernel):
    any_kernel.run(REFUND)
    result = any_kernel.run("%agent clerk()", attended=False)
    assert "not approved" in result.value and any_kernel.eval("paid") == "[]"
    assert "1 tool call failed" in result.view["text/plain"]


def test_a_run_left_in_the_background_finishes_its_view_later(kernel):
    kernel.run("go = asyncio.Event()")
    kernel.run("%%agent patient()\nawait go.wait()\n'late'")
    kernel.run("task = asyncio.create_task(patient())\nawait asyncio.sleep(0.01)")
    updates = kernel.run("go.set()\nawait task").displays.values()
    assert [view["text/plain"].splitlines()[:2] for view in updates] == [["Done: patient", "late"]]


def test_a_task_belongs_to_the_cell_that_created_it_and_outlives_a_later_stop(any_kernel):
    any_kernel.run(f"{SETUP}go = asyncio.Event()")
    any_kernel.run("%%agent patient()\nawait go.wait()\n'late'")
    created = any_kernel.run(
        "async def later():\n    await go.wait()\n    go.clear()\n    return await patient()\n"
        "task = asyncio.create_task(later())"
    )
    inputs = (m for m in created.messages if m["msg_type"] == "execute_input")
    request = next(inputs)["parent_header"]["msg_id"]
    any_kernel.start("go.set()\nawait asyncio.sleep(0.01)\nawait parent()")
    any_kernel.wait_for(lambda result: result.stdout.count("streaming") >= 2)
    any_kernel.interrupt()
    assert not any_kernel.finish(10).ok
    result = any_kernel.run("go.set()\nawait task")
    assert result.value == "'late'"
    [final] = [
        m
        for m in result.messages
        if "Done: patient" in str(m["content"].get("data", {}).get("text/plain"))
    ]
    assert final["parent_header"]["msg_id"] == request
    cell = any_kernel.eval("get_ipython().meta.rejelly.recent[0].cell")
    assert cell == str(created.reply["execution_count"])


INTERRUPT_THRICE = "import signal\ndef mash(*_):\n    for _ in range(3): signal.raise_signal(2)\n"


@pytest.mark.parametrize("call", ["%agent ask()", "await asyncio.gather(ask())", "ask.run_sync()"])
def test_interrupts_while_a_run_is_stored_and_drawn_lose_neither(kernel, call):
    kernel.run("%%agent ask()\nequip_instruction('paid for')\nawait prompt_agent()")
    kernel.run(
        f"{INTERRUPT_THRICE}from unittest.mock import patch\n"
        "def interrupted(owner, name):\n"
        "    real = getattr(owner, name)\n"
        "    return patch.object(owner, name, lambda *args: mash() or real(*args))\n"
        "from rejelly_nb.notebook.kernel import cell_view as view\n"
        "from rejelly_nb.store.store import Store, open_store\n"
        "patches = [interrupted(Store, 'save_run'), interrupted(view, 'group_bundle')]\n"
        "for each in patches: each.start()"
    )
    result = kernel.attempt(call)
    kernel.run("for each in patches: each.stop()")
    assert re.match(r"(Done|Stopped): ask .*\npaid for", result.view["text/plain"])
    assert kernel.eval("open_store().load_run(rj.last_run().id).value") == "'paid for'"


def test_another_interrupt_does_not_cut_a_teardown_short(kernel):
    kernel.run(
        "import signal\nclosed = []\nasync def close(r):\n"
        "    for _ in range(3):\n        signal.raise_signal(2)\n"
        "        await asyncio.sleep(0.01)\n"
        "    closed.append(r)"
    )
    body = "await equip_resource('r', create=lambda: 1, destroy=close)\nsignal.raise_signal(2)"
    assert "Stopped" in kernel.attempt(f"%%agent\n{body}\nawait asyncio.sleep(600)").error
    assert kernel.eval("closed") == "[1]"


@pytest.mark.parametrize("how", ["interrupt", "button"])
def test_a_sync_tool_sees_an_interrupt_and_the_stop_button(kernel, how):
    kernel.run(
        "import threading\nsaw = threading.Event()\n"
        "def work():\n    print('began', flush=True)\n"
        "    while not rj.is_cancelled(): time.sleep(0.01)\n    saw.set()"
    )
    kernel.start("%%agent\nawait call_tool(work)")
    kernel.wait_for(lambda result: "began" in result.stdout and result.live()[0])
    kernel.click(action="stop") if how == "button" else kernel.interrupt()
    kernel.finish(10)
    assert kernel.eval("saw.wait(10)") == "True"

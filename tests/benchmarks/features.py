"""Each feature at a usual size and at ten times that. See docs/performance.md.

A case takes a size, does its set-up, and returns the async function to time.
"""

import asyncio
import gc
import os
import sqlite3
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np
import PIL.Image

import rejelly_nb as rj
from rejelly_nb import tracing, widgets
from rejelly_nb.analysis.row_table import Choice, RowTable
from rejelly_nb.models import Price
from rejelly_nb.render.bundles import last_state
from rejelly_nb.render.trace.view import RunGroup
from rejelly_nb.store import open_store
from rejelly_nb.store.store import Store, usage_statement
from rejelly_nb.testing import MockModel, calls_tool, streams
from tests.evaluation.labelling import messages, route, wrong_on
from tests.support.batch_server import OpenAIBatchServer
from tests.support.kernel import start_kernel
from tests.support.pdfs import save_pdf

CASES = {}


def case(size, unit):
    def register(build):
        CASES[build.__name__.replace("_", " ")] = size, unit, build
        return build

    return register


def mock(reply="Done."):
    return MockModel(reply, price=Price(1, 2), usage=rj.models.Usage(10, 5))


def asking(model, equip=lambda: None, schema=None, **options):
    @rj.create_agent(model=model, **options)
    async def ask(text="Begin."):
        equip()
        rj.equip_instruction(text)
        return await rj.prompt_agent(schema)

    return ask


async def add(a: int, b: int):
    return a + b


def fanning_out(n):
    child = asking(mock())

    @rj.create_agent
    async def parent():
        return await asyncio.gather(*(child(f"Part {i}.") for i in range(n)))

    return parent


async def wide_run(n):
    await fanning_out(n)()
    return rj.last_run()


def timed(function, *arguments):
    async def call():
        function(*arguments)

    return call


@case(500, "records")
async def tool_usage_with_a_listener(n):
    @rj.create_agent
    async def search():
        rj.equip_budget(on_update=lambda update: update.aggregate.cost_usd)
        for number in range(n):
            rj.record_tool_usage("search", costs={"micro_usd": 1}, details={"query": number})

    return search


@case(20, "tools")
async def equipping_tools(n):
    tools = [rj.tool(add, name=f"add{i}") for i in range(n)]
    return asking(mock(), lambda: [*map(rj.equip_tool, tools)])


def adding(n):
    return mock(lambda call: calls_tool("add", a=1, b=2) if len(call.messages) < 2 * n else "Done.")


@case(50, "turns")
async def tool_loop(n):
    return asking(adding(n), lambda: rj.equip_tool(add), max_turn_steps=n + 1)


@case(50, "turns")
async def tool_loop_under_model_middleware(n):
    async def house_style(ctx, next):
        ctx.messages = [{"role": "system", "content": "Be brief."}, *ctx.messages]
        async for event in next():
            yield event

    return (await tool_loop(n)).fork(model=rj.augment_model(adding(n), [house_style]))


@case(50, "turns")
async def large_tool_results_under_a_cap(n):
    async def add(a: int, b: int):
        return f'The sum of {a} and {b} is "{a + b}", naïvely.\n' * 250

    model = MockModel(adding(n).default, price=Price(1, 2))
    agent = asking(model, lambda: rj.equip_tool(add), max_turn_steps=n + 1)

    async def capped():
        async with rj.run_with(budget=1_000) as run:
            await agent()
        open_store().save_run(run)

    return capped


@case(50, "calls")
async def parallel_sync_tools(n):
    def double(a: int):
        return 2 * a

    calls = [calls_tool("double", a=i) for i in range(n)]
    model = mock(lambda call: calls if len(call.messages) == 1 else "Done.")
    return asking(model, lambda: rj.equip_tool(double))


@case(50, "calls")
async def tools_on_one_connection(n):
    database = sqlite3.connect("", check_same_thread=False)

    def double(a: int):
        return database.execute("select 2 * ?", [a]).fetchone()[0]

    calls = [calls_tool("double", a=i) for i in range(n)]
    model = mock(lambda call: calls if len(call.messages) == 1 else "Done.")
    return asking(model, lambda: rj.equip_tool(double))


@case(200, "messages")
async def chat_history(n):
    history = [{"role": ("user", "assistant")[i % 2], "content": "word " * 50} for i in range(n)]

    @rj.create_agent(model=mock())
    async def chat():
        await rj.prompt_chat(history)

    return chat


@case(1000, "items")
async def memory_and_scope(n):
    value = [{"id": i, "tags": ["a", "b"]} for i in range(n)]

    def equip():
        rj.equip_memory("items", [])[1](value)
        rj.equip_scope(items=value)
        rj.expect_scope()["items"]

    return asking(mock(), equip)


@case(5, "levels")
async def deep_tree(n):
    leaf = asking(mock())

    @rj.create_agent
    async def level(depth):
        await leaf()
        return depth and await level(depth - 1)

    return lambda: level(n - 2)


@case(100, "children")
async def wide_tree(n):
    return fanning_out(n)


@case(100, "children")
async def wide_tree_under_a_cap(n):
    parent = fanning_out(n)

    async def capped():
        async with rj.run_with(budget=0.5):
            await parent()

    return capped


def looping(n):
    @rj.create_agent(model=mock(), max_reborns=n)
    async def loop(step=1):
        rj.equip_memory("step", 0)[1](step)
        rj.equip_instruction(f"Step {step}.")
        await rj.prompt_agent()
        return rj.reborn(step=step + 1) if step < n else None

    return loop


@case(100, "generations")
async def generations(n):
    return looping(n)


@case(100, "resources")
async def resources(n):
    @rj.create_agent
    async def owner():
        for i in range(n):
            await rj.equip_resource(str(i), create=object, destroy=id, expose=True)
            rj.expect_resource(str(i))

    return owner


@case(2, "images")
async def images(n):
    pictures = [PIL.Image.effect_mandelbrot((640, 480), (-2, -1, 1, i + 1), 50) for i in range(n)]

    async def send_and_show():
        await asking(mock())(pictures)
        rj.last_run()._repr_mimebundle_()

    return send_and_show


@case(50, "pages")
async def a_pdf(n):
    path = save_pdf(Path("report.pdf"), n)

    async def send_and_show():
        await asking(mock())(path)
        rj.last_run()._repr_mimebundle_()

    return send_and_show


class Ones:
    id, provider = "ones", "mock"

    async def embed(self, texts):
        return rj.models.Embeddings(np.ones((len(texts), 384), np.float32))


@case(2000, "texts")
async def embedding_and_storing(n):
    return lambda: rj.embed([os.urandom(40).hex() for _ in range(n)], Ones())


@case(2000, "texts")
async def reusing_embeddings(n):
    await rj.embed(texts := [os.urandom(40).hex() for _ in range(n)], Ones())
    return lambda: rj.embed(texts, Ones())


@case(2000, "chunks")
async def partial_objects(n):
    async def follow(events):
        async for _ in events:
            pass

    model = mock(streams("[", *['{"a": 1},'] * n, "{}]"))
    return asking(model, lambda: rj.on_stream(follow), list[dict])


@case(100, "children")
async def replay(n):
    run = await wide_run(n)

    async def again():
        async with rj.run_with(snapshot=tracing.restore_snapshot(run)):
            await run.call.agent()

    return again


@case(100, "children")
async def diff(n):
    runs = await wide_run(n), await wide_run(n + 1)
    return timed(lambda: tracing.diff_runs(*runs)._repr_mimebundle_())


@case(100, "children")
async def saved_view(n):
    return timed((await wide_run(n))._repr_mimebundle_)


@case(100, "children")
async def last_state_of_a_view(n):
    group = RunGroup([await wide_run(n)])
    return timed(lambda: last_state(group))


@case(100, "generations")
async def saved_view_of_a_loop(n):
    await looping(n)()
    return timed(rj.last_run()._repr_mimebundle_)


async def long_chat(n):
    @rj.create_agent(model=MockModel("It is **lost**.\n\n- Refund it\n- Send it again"))
    async def support(message):
        rj.equip_instruction(message)
        return await rj.prompt_agent()

    chat = support.chat()
    for number in range(n):
        await chat(f"Where is A-{number}?")
    return chat


@case(50, "earlier turns")
async def turn_of_a_chat(n):
    chat = await long_chat(n)
    return lambda: chat.fork()("Thanks.")


@case(50, "turns")
async def transcript(n):
    return timed((await long_chat(n))._repr_mimebundle_)


@case(100, "children")
async def explorer_search(n):
    run = await wide_run(n)
    return timed(lambda: widgets.TraceWidget(run, query="Part 7").close())


def comparing(n):
    models = {"old": wrong_on(range(n // 5)), "new": wrong_on(range(n // 10, n // 4))}
    return partial(rj.compare, route, messages(n), models=models, score="label", reuse=False)


@case(100, "rows")
async def comparison_of_two_arms(n):
    return comparing(n)


@case(100, "rows")
async def search_of_a_table_of_rows(n):
    rows = (await comparing(n)()).rows

    def search():
        table = RowTable(rows)
        while table.unread:
            table.read_more()
        table.select(Choice("message 7", sort="input"))

    return timed(search)


@case(500, "rows")
async def batch_job_and_its_server(n):
    async def run():
        with OpenAIBatchServer() as server:
            server.checks = False
            await rj.map_agent(asking(server.model()), list(map(str, range(n))), batch=True)

    return run


@case(100, "generations")
async def html_file(n):
    await looping(n)()
    return timed(rj.last_run().save, "run.html")


@case(100, "children")
async def store_and_load(n):
    run, store = await wide_run(n), open_store()
    return timed(lambda: (store.save_run(run), store.load_run(run.id)))


@case(100, "children")
async def jsonl_and_load(n):
    run = await wide_run(n)
    return timed(lambda: (run.save("run.jsonl"), tracing.load_run("run.jsonl")))


@case(1000, "calls")
async def frames(n):
    run = await wide_run(n)
    return timed(lambda: (rj.span_frame(run), rj.cost_summary(run), rj.reprice(run, Price(1, 1))))


async def stored_ledger(n):
    [record] = (await wide_run(1)).trace.records
    store = Store(Path(f"{n} {os.urandom(4).hex()}.sqlite").resolve())
    records = (
        record | {"time": 1.8e9 + i, "run_id": f"{i:x}", "request": f"{i:x}", "agent": f"a{i % 9}"}
        for i in range(n)
    )
    store.file.write(*map(usage_statement, records))
    return store.file.path


@case(5000, "records")
async def frame_of_a_store(n):
    return timed(partial(rj.usage_frame, stores=await stored_ledger(n)))


@case(5000, "records")
async def sums_of_a_store(n):
    return timed(partial(rj.cost_summary, by=["day", "agent"], stores=await stored_ledger(n)))


@case(5000, "records")
async def cost_report_of_a_store(n):
    path = await stored_ledger(n)
    return timed(lambda: rj.cost_report(stores=path)._repr_html_())


@case(5000, "records")
async def plot_of_a_store(n):
    path = await stored_ledger(n)
    return timed(lambda: rj.plot_costs(stores=path)._repr_png_())


async def best_of_three(build, size):
    work, times = await build(size), []
    for _ in range(4):
        gc.collect()
        began = process_time()
        await work()
        times.append(process_time() - began)
    return min(times[1:])


def in_a_kernel(folder):
    """Magics, with the live view and the store on: CPU per run, and memory as runs add up."""
    with start_kernel(folder) as kernel:
        kernel.run(
            "%load_ext rejelly_nb\nimport psutil, time\nfrom rejelly_nb.testing import MockModel"
        )
        kernel.run("m = MockModel('Done.')\n%model m")
        kernel.run("%%agent ask(n)\nequip_instruction(f'Row {n}.')\nawait prompt_agent()")
        clock = "time.process_time(), psutil.Process().memory_info().rss / 2**20"
        print("\n| Runs in a kernel | CPU per run | Memory |\n|--:|--:|--:|")
        for done in range(10_000, 60_000, 10_000):
            began, _ = eval(kernel.eval(clock))
            kernel.start(
                "m.calls.clear()\nfor n in range(10_000):\n    %agent ask(n)\nm.calls.clear()"
            )
            assert kernel.finish(600).ok
            ended, megabytes = eval(kernel.eval(clock))
            print(f"| {done:,} | {(ended - began) * 100:.0f} µs | {megabytes:.0f} MB |")


async def main(wanted):
    print("| Feature | Size | CPU | At ten times | Growth |\n|---|---|--:|--:|--:|")
    for name, (size, unit, build) in CASES.items():
        if wanted in name:
            small, large = [await best_of_three(build, n) * 1000 for n in (size, size * 10)]
            figures = f"{small:.2f} ms | {large:.1f} ms | {large / small:.1f}"
            print(f"| {name.capitalize()} | {size:,} {unit} | {figures} |", flush=True)


if __name__ == "__main__":
    wanted = " ".join(sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["REJELLY_HOME"] = folder
        asyncio.run(main(wanted))
        if wanted in "kernel":
            in_a_kernel(Path(folder))

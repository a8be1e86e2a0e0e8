"""Speed and memory of jobs, each case in a process of its own.

    python -m tests.benchmarks.jobs [case ...]

The cases are scale, reused, fingerprint, throughput, frame and coverage. Run them on an idle
machine.
"""

import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import BaseModel

from rejelly_nb import (
    cost_report,
    cost_summary,
    create_agent,
    equip_instruction,
    equip_tool,
    estimate,
    map_agent,
    prompt_agent,
    run_with,
    usage_frame,
)
from rejelly_nb.core.tools.fingerprint import Watch
from rejelly_nb.models import Finish, OpenAIModel, Price, Text, Usage
from rejelly_nb.store.ledger import ledger
from rejelly_nb.store.store import open_store, usage_statement
from tests.jobs.agents import cent_model, echo, texts, uneven_rows, use_tool

ANSWER = '{"items":[{"id":0,"name":"item 0"},{"id":1,"name":"item 1"}]}'  # as the server's
PRICE = Price(0.25, 2)
LATENCY, CONCURRENCY = 0.2, 200


class Item(BaseModel):
    id: int
    name: str


class Order(BaseModel):
    items: list[Item]


@create_agent
async def extract(ticket: str) -> Order:
    equip_instruction(ticket)
    return await prompt_agent(Order)


class InstantModel:
    """Unlike MockModel, it remembers no call, which would count as the job's memory."""

    id = provider = "instant"
    calculate_cost = staticmethod(PRICE.cost)

    async def stream(self, messages, options):
        yield Text(ANSWER)
        yield Usage(120, 12)
        yield Finish()


def tickets(rows):
    return pd.DataFrame({"ticket": [f"Ticket {n}. " + "I paid twice. " * 30 for n in range(rows)]})


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


@contextmanager
def timed():
    taken, wall, cpu = {}, time.perf_counter(), time.process_time()
    yield taken
    taken.update(wall=time.perf_counter() - wall, cpu=time.process_time() - cpu)


async def run_job(data, model, **options):
    with timed() as taken:
        out = await map_agent(extract, data, model=model, budget=1000, **options)
    assert out.run_status.eq("ok").all()
    return out, taken


async def scale(rows):
    data = tickets(int(rows))
    before = peak_mb()
    _, taken = await run_job(data, InstantModel())
    stored = sum(path.stat().st_size for path in Path(os.environ["REJELLY_HOME"]).glob("*.sqlite"))
    print(
        f"{len(data):,} rows: {taken['wall']:.1f} s, {taken['cpu'] / len(data) * 1e6:.0f} µs of "
        f"CPU a row, peak memory +{peak_mb() - before:.0f} MB with the result, "
        f"store {stored / 2**20:.0f} MB"
    )


async def reused():
    await run_job(data := tickets(10_000), InstantModel())
    out, taken = await run_job(data, InstantModel())
    assert out.run_cost_usd.sum() == 0
    print(f"10,000 rows, all reused: {taken['wall']:.1f} s ({taken['cpu']:.1f} s of CPU)")


async def fingerprint():
    numbers = np.arange(10**6)
    orders = pd.DataFrame({"id": numbers, "total": numbers / 7, "name": numbers.astype(str)})

    def look(text: str):
        return orders.total.iat[len(text)]

    @create_agent
    async def clerk(text: str) -> str:
        equip_tool(look)
        equip_instruction(text)
        return await prompt_agent()

    spent = []

    def counted(method):
        def call(*arguments):
            began = time.thread_time()
            result = method(*arguments)
            spent.append(time.thread_time() - began)
            return result

        return call

    # Two jobs differ by more than this costs, so it is timed within one.
    for name in ("fingerprint", "close"):
        setattr(Watch, name, counted(getattr(Watch, name)))
    for dtype in ("string[pyarrow]", "object"):
        orders["name"] = orders.name.astype(dtype)
        spent.clear()
        with timed() as taken:
            out = await map_agent(clerk, texts(2000), model=cent_model(use_tool, id=dtype))
        assert out.run_status.eq("ok").all()
        rest = taken["cpu"] - sum(spent)
        print(
            f"2,000 rows whose tool reads a million-row frame with {dtype} text: fingerprints add "
            f"{sum(spent):.2f} s of CPU to {rest:.2f} s, or {sum(spent) / rest:.0%}"
        )


async def throughput():
    serve = [sys.executable, "-m", "tests.benchmarks.frameworks.server"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/0-0-2-{LATENCY * 1000:.0f}-0"
            model = OpenAIModel("m", base_url=url, price=PRICE)
            await run_job(tickets(1), model, reuse=False)  # loads aiohttp
            out, taken = await run_job(tickets(10_000), model, concurrency=CONCURRENCY)
        finally:
            server.terminate()
    rate = len(out) / taken["wall"]
    print(
        f"10,000 rows, {CONCURRENCY} at a time, on a {LATENCY * 1000:.0f} ms server: {rate:.0f} "
        f"rows/s, {rate * LATENCY / CONCURRENCY:.0%} of the most possible, "
        f"{taken['cpu'] / len(out) * 1e6:.0f} µs of CPU a row"
    )


async def frame():
    async with run_with(model=InstantModel()) as run:
        await extract("A ticket.")
    event = next(event for event in run.events if event.type == "budget:update")
    before = peak_mb()
    for start in range(1, 10**6, 1000):
        numbers = range(start, min(start + 1000, 10**6))
        records = [event.data | {"run_id": f"{n:016x}", "time": 1.8e9 + n} for n in numbers]
        for record in records:
            ledger.add(record)
        open_store().file.write(*map(usage_statement, records))
    print(f"A ledger of 1,000,000 records: peak memory +{peak_mb() - before:.0f} MB")
    for name, work in {
        "cost_summary(history=True)": lambda: cost_summary(history=True),
        "cost_report()": cost_report,
    }.items():
        with timed() as taken:
            work()
        print(f"{name}: {taken['cpu']:.1f} s of CPU, peak memory +{peak_mb() - before:.0f} MB")
    for history in (False, True):
        with timed() as taken:
            rows = len(usage_frame(history=history))
        print(
            f"usage_frame({history=}), {rows:,} rows: {taken['wall']:.1f} s "
            f"({taken['cpu']:.1f} s of CPU)"
        )


async def coverage():
    for spreads in (2, 0.3), (1.5, 1), (1.5, 1.5), (0, 2):
        results = []
        for seed in range(1000, 1200):
            data, model, total = uneven_rows(seed, 2000, *spreads)
            low, high = (await estimate(echo, data, model=model, reuse=False)).cost_range
            results.append((low <= total <= high, low / total, high / total))
        covered, lows, highs = np.transpose(results)
        print(
            f"estimate, log-normal sigmas {spreads}: covers {covered.mean():.1%} of 200, "
            f"median range {np.median(lows):.2f} to {np.median(highs):.2f} of the true total"
        )


def command(*arguments):
    return [sys.executable, "-m", "tests.benchmarks.jobs", "--here", *arguments]


def main(cases):
    for case in cases or ("scale", "reused", "fingerprint", "throughput", "frame", "coverage"):
        for arguments in [["1000"], ["10000"], ["100000"]] if case == "scale" else [[]]:
            with tempfile.TemporaryDirectory() as home:
                environment = os.environ | {"REJELLY_HOME": home, "TQDM_DISABLE": "1"}
                subprocess.run(command(case, *arguments), env=environment, check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--here", name, *arguments]:
            asyncio.run(globals()[name](*arguments))
        case cases:
            main(cases)

import os
import re
import sqlite3
import subprocess
import sys
from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image
from pydantic import BaseModel

from rejelly_nb import call_tool, last_run, run_with, tool
from rejelly_nb.errors import SnapshotError
from rejelly_nb.tracing import restore_snapshot
from tests.jobs.agents import cent_model, use_tool, with_tool


class Order(BaseModel):
    total: int


@dataclass(slots=True)
class Slotted:
    _hidden: int


class Size(Enum):
    SMALL, LARGE = 1, 2


def column(n, dtype=None):
    return pd.Series([*[1] * 2000, None, n], dtype=dtype)


def ring(n):
    items = [n]
    items += [items, items]
    return items


def chain(n):
    value = [n]
    for _ in range(5000):
        value = [value]
    return value


VALUES = {
    "dict": lambda n: {**dict.fromkeys(range(5000)), "last": n},
    "records": lambda n: [{"a": [1]}] * 2000 + [{"a": [n]}],
    "text": lambda n: "x" * 60_000 + str(n),
    "set": lambda n: {"a", "b", "c", ("d", n)},
    "defaultdict": lambda n: defaultdict(list, a=deque([n])),
    "ring": ring,
    "chain": chain,
    "model": lambda n: Order(total=n),
    "slots": Slotted,
    "enum": Size,
    "namespace": lambda n: SimpleNamespace(a=n, db=sqlite3.connect(":memory:")),
    "date": lambda n: date(2020, 1, n),
    "decimal": Decimal,
    "path": lambda n: Path(str(n)),
    "pattern": lambda n: re.compile("a" * 300 + str(n)),
    "closure": lambda n: cache(lambda: n),
    "ufunc": lambda n: [np.sin, np.cos][n - 1],
    "array": lambda n: np.array([[1, 2], [3, n]]).T,
    "objects": lambda n: np.array([{"a": n}]),
    "image": lambda n: Image.new("L", (2, 2), n),
    "floats": lambda n: column(n).to_frame(),
    "nullable": lambda n: column(n, "Int64"),
    "strings": lambda n: column(n, "string"),
    "arrow strings": lambda n: pd.Series(["a", None, str(n)], dtype="string[pyarrow]"),
    "categories": lambda n: column(n, "category"),
    "times": lambda n: pd.Series(pd.to_datetime([0, n], utc=True)),
    "intervals": lambda n: pd.interval_range(0, n),
    "index": lambda n: pd.Series([1], pd.MultiIndex.from_tuples([("a", n)])),
    "polars": lambda n: pl.DataFrame({"a": ["x", str(n)], "b": [[1], None]}),
    "arrow": lambda n: pa.table({"a": [None, n], "b": [[1], [2]]}),
}


async def record(fn):
    await with_tool(fn).fork(model=cent_model(use_tool))("a")
    return restore_snapshot(last_run())


async def is_served(fn, snapshot):
    async with run_with(model=cent_model(use_tool), snapshot=snapshot) as run:
        await with_tool(fn)("a")
    [call] = run.trace.find("tool:call")
    assert call.status == "ok"
    return any(e.data.get("reused") for e in run.events if e.type == "tool:call:end")


def reading(value):
    def look(text: str):
        return type(value).__name__

    return look


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
async def test_a_value_counts_by_its_whole_content(make):
    snapshot = await record(reading(make(1)))
    assert await is_served(reading(make(1)), snapshot)
    assert not await is_served(reading(make(2)), snapshot)


def test_fingerprints_are_the_same_in_every_process():
    script = f"""
import asyncio
from {__name__} import VALUES, reading, record
for make in VALUES.values():
    entries = asyncio.run(record(reading(make(1))))["entries"].values()
    print(*(entry["fingerprint"] for entry in entries if "content" in entry))
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        ).splitlines()
        for seed in "12"
    )
    assert first == second
    assert len(set(first)) == len(VALUES)


NOTEBOOK = """
RATE, total, log = 2, 0, []
def helper(): return RATE
class Shop:
    total = 1
    def price(self): return 3
def look(text: str):
    log.append(text)
    return helper() + Shop().price() + Shop.total + settings.FEE
"""


@pytest.mark.parametrize(
    ("edit", "served"),
    [
        ("RATE = 3", False),
        ("def helper(): return -RATE", False),
        ("Shop.price = lambda self: 4", False),
        ("settings.FEE = 2", False),
        ("settings.OTHER = 2", True),
        ("total = 5", True),
        ("log.append('more')", True),
        (NOTEBOOK, True),
    ],
)
async def test_helpers_and_globals_count_if_the_tool_reads_them(edit, served):
    namespace = {"__name__": "__main__", "settings": ModuleType("settings")}
    exec("settings.FEE = 1" + NOTEBOOK, namespace)
    snapshot = await record(namespace["look"])
    exec(edit, namespace)
    assert await is_served(namespace["look"], snapshot) == served


async def test_a_partial_counts_by_its_table_but_not_by_what_it_adds_itself():
    def look(table, log, text: str):
        log.append(text)
        return int(table.a.sum())

    table, log = pd.DataFrame({"a": [1, 2]}), []
    snapshot = await record(partial(look, table, log))
    assert await is_served(partial(look, table, log), snapshot)
    table.loc[1, "a"] = 3
    assert not await is_served(partial(look, table, log), snapshot)


async def test_a_replay_asks_about_a_value_that_was_too_large_to_record():
    look = reading(list(range(200_000)))
    snapshot = await record(look)
    with pytest.raises(SnapshotError, match=r"tool\(look, reuse=True\)"):
        await is_served(look, snapshot)
    assert await is_served(tool(look, reuse=True), snapshot)
    assert not await is_served(tool(look, reuse=False), snapshot)


@pytest.mark.parametrize(
    ("value", "declared", "calls_made"),
    [
        (None, None, 1),
        ({"a": [1.0, True]}, dict, 1),
        (Order(total=1), Order, 1),
        ((date(2020, 1, 1), 2), tuple[date, int], 1),
        ((1, 2), list, 3),
        (list(range(2000)), list, 3),
    ],
)
async def test_call_tool_is_served_if_its_value_can_be_made_again(value, declared, calls_made):
    calls, snapshot = [], None

    def fetch() -> declared:
        calls.append(1)
        return value

    for _ in range(3):
        async with run_with(snapshot=snapshot) as run:
            assert repr(await call_tool(fetch)) == repr(value)
        snapshot = restore_snapshot(run)
    assert len(calls) == calls_made


@pytest.mark.parametrize("reuse", [None, True])
async def test_call_tool_is_not_served_for_arguments_that_only_look_the_same(reuse):
    @tool(reuse=reuse)
    def total(numbers: list[int]):
        return sum(numbers)

    async with run_with() as run:
        await call_tool(total, numbers=[0] * 2000 + [1])
    async with run_with(snapshot=restore_snapshot(run)):
        assert await call_tool(total, numbers=[0] * 2000 + [2]) == 2

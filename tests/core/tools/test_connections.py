import asyncio
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

import duckdb
import pytest

from rejelly_nb import (
    augment_tool,
    call_tool,
    create_agent,
    equip_resource,
    equip_tool,
    errors,
    expect_resource,
    instrument,
    map_agent,
    prompt_chat,
    run_with,
    tool,
)
from rejelly_nb.middleware import timeout
from rejelly_nb.testing import MockModel, calls_tool
from tests.core.support import ask, asker, tool_replies

shared = None


def echo(cursor, n):
    """It gives another call's number if that call runs between its two steps."""
    cursor.execute(f"select {n}")
    time.sleep(0.005)
    return cursor.fetchone()[0]


def by_global(n: int):
    return echo(shared, n)


def by_helper(n: int):
    return by_global(n)


def by_resource(n: int):
    return echo(expect_resource("db"), n)


def by_computed_resource(n: int):
    return echo(expect_resource("DB".lower()), n)


def by_closure(held, get=lambda held: held):
    def query(n: int):
        return echo(get(held), n)

    return query


@dataclass(slots=True)
class Shop:
    _db: object
    barrier: object = None

    @property
    def db(self):
        return self._db

    def query(self, n: int):
        return echo(self.db, n)

    def weather(self):
        return self.barrier.wait(10)


def by_cache(db):
    held = iter([db])
    connect = cache(lambda: next(held))
    connect()
    return by_closure(connect, lambda connect: connect())


WAYS = {
    "global": lambda db: by_global,
    "helper": lambda db: by_helper,
    "closure": by_closure,
    "bound argument": lambda db: partial(echo_typed, db),
    "method": lambda db: Shop(db).query,
    "dict": lambda db: by_closure({"main": {"db": db}}, lambda held: held["main"]["db"]),
    "namespace": lambda db: by_closure(SimpleNamespace(db=db), lambda held: held.db),
    "instrumented": lambda db: by_closure(instrument(db, ops=["execute"])),
    "cache": by_cache,
    "resource": lambda db: by_resource,
    "computed resource": lambda db: by_computed_resource,
}


def echo_typed(db, n: int):
    return echo(db, n)


@pytest.fixture(params=["duckdb", "sqlite3"])
def db(request, monkeypatch):
    ducks = request.param == "duckdb"
    connection = duckdb.connect() if ducks else sqlite3.connect("", check_same_thread=False)
    with closing(connection):
        monkeypatch.setitem(globals(), "shared", connection if ducks else connection.cursor())
        yield shared


async def numbers_from(*tools):
    calls = (call_tool(tools[n % len(tools)], n=n) for n in range(8))
    return await asyncio.gather(*calls)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_calls_that_share_a_connection_take_turns(db, way):
    async with run_with(providers={"db": db}):
        assert await numbers_from(way(db), by_global) == list(range(8))


async def test_a_tool_on_the_loop_waits_for_one_in_a_thread(db):
    assert await numbers_from(by_global, tool(by_global, thread=False)) == list(range(8))


async def test_a_models_calls_take_turns_on_an_exposed_resource(db, agent, model):
    @agent
    async def report():
        await equip_resource("db", lambda: db, expose=True)
        await ask(tools=[by_resource])

    model.sequence([calls_tool("by_resource", n=n) for n in range(4)])
    await report()
    assert tool_replies(model) == ["0", "1", "2", "3"]


async def test_duckdbs_default_connection_is_shared_too():
    def query(n: int):
        return echo(duckdb, n)

    assert await numbers_from(query) == list(range(8))


async def test_rows_that_are_returned_unread_are_still_the_calls_own(db):
    def query(n: int):
        return db.execute(f"select {n}")

    async def read(n):
        cursor = await call_tool(query, n=n)
        time.sleep(0.005)
        return cursor.fetchone()[0]

    assert await asyncio.gather(*map(read, range(8))) == list(range(8))


async def test_tools_that_share_no_connection_stay_parallel(db):
    barrier, other = threading.Barrier(6), duckdb.connect()

    def first():
        return echo(db, barrier.wait(10))

    def second():
        return echo(expect_resource("other"), barrier.wait(10))

    def own():
        return echo(duckdb.connect(), barrier.wait(10))

    weather = Shop(db, barrier).weather
    async with run_with(providers={"db": db, "other": other}):
        met = await asyncio.gather(*map(call_tool, [first, second, own, own, weather, weather]))
    assert sorted(met) == list(range(6))


async def test_a_call_that_timed_out_keeps_its_turn_and_one_that_waited_never_runs(db):
    go, ran = threading.Event(), []

    def slow(n: int):
        go.wait(10)
        ran.append(echo(db, n))

    for n in (1, 2):
        with pytest.raises(errors.CallTimeoutError):
            await call_tool(augment_tool(slow, [timeout(0.1)]), n=n)
    go.set()
    assert (await call_tool(by_global, n=3), ran) == (3, [1])


async def test_sub_agents_may_use_the_connections_that_their_callers_hold():
    barrier = threading.Barrier(2)

    def delegating(own, others):
        model = MockModel("done").sequence([calls_tool("query", n=n) for n in range(3)])
        # The search doesn't look into an iterator, so the caller holds only its own connection.
        tools = iter([by_closure([own, others], lambda both: both[1])])

        def delegate():
            echo(own, barrier.wait(10))
            asker.fork(model=model).run_sync(tools=tools)
            return tool_replies(model)

        return delegate

    a, b = duckdb.connect(), duckdb.connect()
    async with run_with(), asyncio.timeout(30):
        replies = await asyncio.gather(call_tool(delegating(a, b)), call_tool(delegating(b, a)))
    assert replies == [["0", "1", "2"]] * 2


async def test_an_async_tool_never_runs_in_the_middle_of_a_sync_one(db, model):
    async def later(n: int):
        await asyncio.sleep(0.002 * n)
        return echo(db, n)

    model.sequence([calls_tool("later" if n % 2 else "by_global", n=n) for n in range(8)])
    await asker.fork(model=model)(tools=iter([later, by_global]))
    assert tool_replies(model) == list("01234567")


by_another_name = tool(by_global)


async def directly(n: int):
    await asyncio.sleep(0.002 * n)
    return echo(shared, n), await call_tool(by_global, n=n)


async def by_calling_its_tool(n: int):
    await asyncio.sleep(0.002 * n)
    return by_global(n), await call_tool(by_global, n=n)


async def by_an_alias(n: int):
    await asyncio.sleep(0.002 * n)
    return by_another_name(n), await call_tool(by_another_name, n=n)


async def by_a_helper(n: int):
    await asyncio.sleep(0.002 * n)
    return by_helper(n), await call_tool(by_global, n=n)


async def as_a_resource(n: int):
    await asyncio.sleep(0.002 * n)
    return echo(expect_resource("db"), n), await call_tool(by_global, n=n)


@pytest.mark.parametrize(
    "handler", [directly, by_calling_its_tool, by_an_alias, by_a_helper, as_a_resource]
)
async def test_an_agents_own_code_never_runs_in_the_middle_of_another_rows_tool(db, handler):
    async with run_with(providers={"db": db}):
        out = await map_agent(create_agent(handler), range(8), reuse=False)
    assert list(out.value) == [f"[{n},{n}]" for n in range(8)]


async def test_an_agent_that_starts_while_a_tool_has_its_connection_waits(db):
    began = threading.Event()

    def slow():
        db.execute("select 1")
        began.set()
        time.sleep(0.05)
        return db.fetchone()[0]

    @create_agent
    async def report(connection):
        return echo(connection, 2)

    call = asyncio.create_task(call_tool(slow))
    await asyncio.to_thread(began.wait, 10)
    assert (await report(db), await call) == (2, 1)


async def test_thread_false_guards_a_connection_that_only_a_local_variable_holds():
    @create_agent
    async def analyst():
        with closing(duckdb.connect()) as own:

            def query(n: int):
                return echo(own, n)

            call = asyncio.create_task(call_tool(tool(query, thread=False), n=1))
            await asyncio.sleep(0.002)
            return echo(own, 2), await call

    assert await analyst() == (2, 1)


def thread_of_a_query():
    return echo(shared, threading.get_ident())


async def test_tools_stay_in_threads_if_their_agent_only_equips_them(db, model):
    @create_agent(model=model)
    async def analyst():
        def inner():
            return echo(shared, threading.get_ident())

        for each in (thread_of_a_query, inner, by_global):
            equip_tool(each)
        await prompt_chat("Go.")

    model.sequence([calls_tool("thread_of_a_query"), calls_tool("inner")])
    await analyst()
    assert threading.get_ident() not in map(int, tool_replies(model))

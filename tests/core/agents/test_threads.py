import asyncio
import contextlib
import contextvars
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

from rejelly_nb import (
    augment_tool,
    create_agent,
    equip_memory,
    equip_scope,
    errors,
    expect_resource,
    expect_scope,
    get_usage_stats,
    last_run,
    record_tool_usage,
    run_with,
    tool,
)
from rejelly_nb.testing import calls_tool
from tests.core.support import (
    ask,
    asker,
    cancel,
    tool_error,
    tool_replies,
)


async def test_sync_tools_have_enough_threads_to_all_run_at_once(model):
    barrier = threading.Barrier(64)

    def meet():
        return barrier.wait(10) >= 0

    model.sequence([calls_tool("meet")] * 64)
    await asker.fork(model=model)(tools=[meet])
    assert tool_replies(model) == ["true"] * 64


async def test_the_sync_hooks_work_in_a_thread_and_updates_are_atomic(agent, model):
    def slowly_add_one(count):
        time.sleep(0)
        return count + 1

    def work():
        _, set_count = equip_memory("count", 0)
        for _ in range(50):
            set_count(slowly_add_one)
        record_tool_usage("work", costs={"credits": 1})
        equip_scope(b=2)
        return [dict(expect_scope()), expect_resource("db")]

    @agent
    async def parent():
        await ask(tools=[work])
        return equip_memory("count")[0], get_usage_stats().own.costs["credits"]

    model.sequence([calls_tool("work")] * 8)
    async with run_with(scope={"a": 1}, providers={"db": "db"}):
        assert await parent() == (400, 8)
    assert set(tool_replies(model)) == {'[{"a":1,"b":2},"db"]'}


@pytest.mark.parametrize("call", [asker.run_sync, lambda text: asyncio.run(asker(text))])
async def test_an_agent_called_from_a_thread_is_a_child_of_the_tool_call(model, call):
    def delegate():
        return call("Inner.")

    model.sequence(calls_tool("delegate"), "from the child")
    await asker.fork(model=model)(tools=[delegate])
    assert tool_replies(model) == ["from the child"]
    assert last_run().usage.call_count == 3
    assert last_run().trace.find("agent")[1].parent.kind == "tool:call"


async def test_an_error_that_the_thread_causes_ends_the_run_and_names_the_cure(model):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:

        def query():
            return connection.execute("select 7").fetchone()[0]

        model.sequence(calls_tool("query"), calls_tool("query"))
        with pytest.raises(errors.ToolThreadError, match="thread=False"):
            await asker.fork(model=model)(tools=[query])
        await asker.fork(model=model)(tools=[tool(query, thread=False)])
    assert tool_replies(model) == ["7"]


async def test_an_error_that_merely_speaks_of_threads_goes_to_the_model(model):
    def reply():
        raise ValueError("The posts are not in the same thread.")

    model.sequence(calls_tool("reply"))
    await asker.fork(model=model)(tools=[reply])
    assert "same thread" in tool_error(model)


async def test_a_thread_that_was_given_up_on_is_ignored_and_can_call_no_model(agent, model):
    started, go, done, outcome = threading.Event(), threading.Event(), threading.Event(), []

    async def give_up(ctx, next):
        async with asyncio.timeout(None) as deadline:
            waiting = asyncio.create_task(asyncio.to_thread(started.wait, 10))
            waiting.add_done_callback(lambda _: deadline.reschedule(0))
            return await next()

    def slow():
        started.set()
        go.wait(10)
        try:
            asker.run_sync()
        except errors.RunEndedError as error:
            outcome.append(error)
        done.set()

    @agent
    async def parent():
        await ask(tools=[augment_tool(slow, [give_up])])
        go.set()
        await asyncio.to_thread(done.wait, 10)

    model.sequence(calls_tool("slow"))
    await parent()
    assert "TimeoutError" in tool_error(model)
    assert (len(outcome), len(model.calls)) == (1, 2)


async def test_cancelling_does_not_wait_for_a_thread(model):
    started, go, ended = threading.Event(), threading.Event(), threading.Event()

    def block():
        started.set()
        go.wait(60)
        ended.set()

    model.sequence(calls_tool("block"))
    task = asyncio.create_task(asker.fork(model=model)(tools=[block]))
    await asyncio.to_thread(started.wait, 10)
    await cancel(task)
    assert not ended.is_set()
    go.set()
    assert len(model.calls) == 1


def test_run_sync_works_in_a_script_under_a_plain_with(model):
    with run_with(model=model) as run:
        assert [asker.run_sync(), asker.run_sync()] == ["ok", "ok"]
    assert (run.status, run.usage.call_count) == ("ok", 2)


def test_threads_under_one_run_do_not_depend_on_each_others_loops():
    first_started, second_started = threading.Event(), threading.Event()

    @create_agent
    async def first():
        first_started.set()
        await asyncio.to_thread(second_started.wait, 10)

    @create_agent
    async def second():
        second_started.set()
        await asyncio.sleep(0.05)
        return "done"

    with run_with():
        thread = threading.Thread(target=contextvars.copy_context().run, args=[first.run_sync])
        thread.start()
        first_started.wait(10)
        assert second.run_sync() == "done"
        thread.join()


def test_run_sync_works_inside_a_running_loop():
    # In a process of its own, as this patches asyncio for good.
    script = """
import asyncio
from rejelly_nb import create_agent, last_run

@create_agent
async def child():
    return await asyncio.sleep(0, "hello")

@create_agent
async def parent():
    return child.run_sync()

print(asyncio.run(parent()), len(last_run().trace.find("agent")))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "hello 2\n"

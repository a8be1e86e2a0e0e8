import asyncio
import contextlib

import numpy as np
import pytest

from rejelly_nb import (
    create_agent,
    equip_resource,
    errors,
    expect_resource,
    last_run,
    reborn,
    run_with,
)
from tests.core.support import (
    cancel,
    events,
    forever,
    steps,
)


@pytest.fixture
def log():
    return []


@pytest.fixture
def equip(log):
    """`equip_resource`, with an async `create` and `destroy` that write to the log."""

    def equip(key, **options):
        async def create():
            log.append(f"+{key}")
            await steps(2)
            return key

        async def destroy(value):
            log.append(f"-{value}")
            await steps(2)
            log.append("done")

        return equip_resource(key, create=create, destroy=destroy, **options)

    return equip


SAME = np.random.default_rng()


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (["ab", 10**20, b"x", None], ["".join("ab"), int("1" + "0" * 20), b"x", None], True),
        ([float("nan"), 1], [float("nan"), np.float64(1)], True),
        ([SAME], [SAME], True),
        ([[1]], [[1]], False),
        ([1], [True], False),
        ([0.0], [-0.0], False),
        ([1], [1, 2], False),
    ],
)
async def test_a_resource_lasts_across_reborn_until_a_dep_changes(log, equip, first, second, same):
    @create_agent
    async def twice(deps, again):
        assert await equip("a", deps=deps) == "a"
        return reborn(deps=second, again=False) if again else None

    await twice(first, True)
    assert log == ["+a", "-a", "done"] * (1 if same else 2)


@pytest.mark.parametrize("fails", [False, True])
async def test_teardown_is_last_in_first_out_and_one_at_a_time(log, equip, fails):
    @create_agent
    async def own():
        await equip("a")
        await equip("b")
        assert not fails

    with contextlib.suppress(AssertionError):
        await own()
    assert log == ["+a", "+b", "-b", "done", "-a", "done"]
    destroys = [span for span in last_run().trace.walk() if span.name.startswith("destroy")]
    assert [span.parent.kind for span in destroys] == ["agent", "agent"]


async def test_a_resource_that_another_is_built_on_outlives_it(log, equip):
    @create_agent
    async def own():
        await equip_resource("session", lambda: equip("pool"), lambda _: log.append("-session"))

    await own()
    assert log == ["+pool", "-session", "-pool", "done"]


async def test_teardown_survives_repeated_cancellation(log, equip):
    @create_agent
    async def own():
        await equip("a")
        await equip("b")
        await forever()

    task = asyncio.create_task(own())
    await steps()
    while task.cancel():
        await steps(1)
    assert log == ["+a", "+b", "-b", "done", "-a", "done"]


async def test_concurrent_calls_create_once(log, equip):
    @create_agent
    async def race():
        return await asyncio.gather(equip("a"), equip("a"))

    assert await race() == ["a", "a"]
    assert log == ["+a", "-a", "done"]


@pytest.mark.parametrize("falsy", [0, None, []])
async def test_a_falsy_resource_is_a_resource(log, falsy):
    @create_agent
    async def own():
        await equip_resource("r", lambda: falsy, log.append, expose=True)
        return await equip_resource("r", object, log.append, expose=True), expect_resource("r")

    assert await own() == (falsy, falsy)
    assert log == [falsy]


async def test_a_borrowed_resource_has_no_destroy_span():
    @create_agent
    async def borrow():
        await equip_resource("r", list)

    await borrow()
    assert [event.data["op"] for event in events("resource:op:start")] == ["create"]


async def test_a_failing_destroy_is_a_warning_and_blocks_nothing(log, equip, caplog):
    @create_agent
    async def own():
        await equip("a")
        await equip_resource("r", list, lambda _: 1 / 0, deps=[1])
        return await equip_resource("r", lambda: "new", lambda _: 1 / 0, deps=[2])

    assert await own() == "new"
    assert log[-2:] == ["-a", "done"]
    assert caplog.text.count("Destroying the resource 'r' failed") == 2


async def test_a_failing_create_raises_and_can_be_tried_again(log):
    @create_agent
    async def own():
        with pytest.raises(ZeroDivisionError):
            await equip_resource("r", lambda: 1 / 0, log.append)
        await equip_resource("r", lambda: "second", log.append)

    await own()
    assert log == ["second"]


async def test_one_that_finishes_creating_after_teardown_began_is_destroyed(log):
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        return "late"

    @create_agent
    async def own():
        await equip_resource("r", stubborn, log.append)

    task = asyncio.create_task(own())
    await steps()
    await cancel(task)
    assert log == ["late"]


async def test_a_context_manager_is_entered_and_left_in_one_task(log):
    @contextlib.asynccontextmanager
    async def session():
        task = asyncio.current_task()
        yield "session"
        log.append(task is asyncio.current_task())

    @create_agent
    async def own():
        stream = await equip_resource("file", lambda: open(__file__), enter=True)  # noqa: SIM115
        return stream, await equip_resource("session", session, enter=True)

    stream, value = await own()
    assert (stream.closed, value, log) == (True, "session", [True])


@create_agent
async def reader(key="db", **options):
    return expect_resource(key, **options)


async def test_the_nearest_exposed_resource_wins_and_then_the_providers():
    @create_agent
    async def holder(value, expose, child):
        await equip_resource("db", lambda: value, expose=expose)
        return await child()

    async with run_with(providers={"db": "provider"}):
        assert await holder("far", True, lambda: holder("near", True, reader)) == "near"
        assert await holder("far", True, lambda: holder("near", False, reader)) == "far"
        assert await holder("private", False, reader) == "provider"


async def test_a_resource_is_exposed_from_when_it_is_equipped_and_after_reborn():
    seen = []

    @create_agent
    async def holder(again):
        seen.append(await reader(optional=True))
        await equip_resource("db", lambda: "db", expose=True)
        return reborn(again=False) if again else await reader()

    assert await holder(True) == "db"
    assert seen == [None, "db"]


async def test_a_missing_resource_names_those_there_are():
    with pytest.raises(errors.ResourceNotFoundError, match="available: cache"):
        async with run_with(providers={"cache": 1}):
            await reader()

import asyncio
import contextlib
from collections import Counter
from contextvars import ContextVar
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rejelly_nb import (
    call_tool,
    create_agent,
    equip_instruction,
    equip_resource,
    equip_tool,
    errors,
    last_run,
    on_stream,
    prompt_agent,
    reborn,
    run_with,
)
from rejelly_nb.core.runtime.host import RunDefaults, host
from rejelly_nb.models import Text
from rejelly_nb.testing import MockModel, calls_tool
from tests.core.support import (
    ask,
    asker,
    cancel,
    forever,
    other_tasks,
    steps,
)


class Endless:
    id = provider = "endless"
    opened = closed = 0

    async def stream(self, messages, options):
        self.opened += 1
        try:
            yield Text("so far")
            await forever()
        finally:
            self.closed += 1


async def test_cancelling_closes_the_stream_and_tears_down():
    model, destroyed = Endless(), []

    async def consumer(stream):
        await forever()

    @create_agent(model=model)
    async def slow():
        await equip_resource("r", lambda: "r", destroyed.append)
        on_stream(consumer)
        await ask()

    task = asyncio.create_task(slow())
    await steps()
    await cancel(task)
    assert (model.opened, model.closed, destroyed) == (1, 1, ["r"])
    assert last_run().status == "cancelled"
    assert not other_tasks()


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("instead", [None, ValueError("no")])
@pytest.mark.parametrize("name", ["stubborn", "hands_on"])
async def test_a_tool_that_swallows_the_cancellation_gets_no_new_request(
    model, calls, instead, name
):
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        if instead:
            raise instead

    async def hands_on():
        return stubborn()

    model.sequence([calls_tool(name)] * calls)
    task = asyncio.create_task(asker.fork(model=model)(tools=[stubborn, hands_on]))
    await steps()
    await cancel(task)
    assert len(model.calls) == 1


async def test_a_context_variable_that_a_tool_sets_stays_in_that_call(model):
    user, seen = ContextVar("user", default="nobody"), []

    async def log_in():
        seen.append(user.get())
        user.set("root")

    model.sequence(*[calls_tool("log_in")] * 5)
    await asker.fork(model=model)(tools=[log_in])
    assert (seen, user.get()) == (["nobody"] * 5, "nobody")


async def test_a_task_group_that_fails_in_a_tool_is_not_taken_for_a_cancellation(model):
    async def fail():
        raise ValueError

    async def grouped():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    model.sequence(calls_tool("grouped"))
    assert await asker.fork(model=model)(tools=[grouped]) == "ok"


@pytest.mark.parametrize("started", [True, False])
async def test_children_that_still_run_are_cancelled_and_awaited(started):
    log = []

    @create_agent
    async def child():
        try:
            await forever()
        finally:
            await steps(3)
            log.append("cleaned up")

    @create_agent
    async def parent():
        await equip_resource("r", lambda: "destroyed", log.append)
        task = asyncio.create_task(child())
        await steps(5 * started)
        return task

    assert (await parent()).cancelled()
    assert log == ["cleaned up"] * started + ["destroyed"]
    assert not other_tasks()


async def test_a_child_under_an_inner_run_in_its_own_task_is_cancelled_too():
    async def helper():
        async with run_with():
            await create_agent(forever)()

    @create_agent
    async def parent():
        task = asyncio.create_task(helper())
        await steps()
        return task

    assert (await parent()).cancelled()


async def test_a_child_that_swallowed_a_cancellation_is_still_stopped(monkeypatch):
    monkeypatch.setattr("rejelly_nb.core.tasks.GRACE_SECONDS", 0.01)

    @create_agent
    async def child():
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await forever()

    @create_agent
    async def parent():
        task = asyncio.create_task(child())
        await steps()
        task.cancel()
        await steps()
        return task

    assert (await parent()).cancelled()


async def test_a_child_that_resists_cancellation_can_start_no_request(agent, model):
    @create_agent
    async def child():
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await ask()

    @agent
    async def parent():
        task = asyncio.create_task(child())
        await steps()
        return task

    assert isinstance((await parent()).exception(), errors.RunEndedError)
    assert not model.calls


async def test_a_task_that_outlives_its_agent_can_start_nothing(agent):
    async def later(start):
        await steps()
        await start()

    @agent
    async def parent():
        starts = asker, ask, lambda: equip_resource("r", list), lambda: call_tool(forever)
        return [asyncio.create_task(later(start)) for start in starts]

    outcomes = await asyncio.gather(*await parent(), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [errors.RunEndedError] * 4


async def test_a_run_can_be_cancelled_from_another_thread():
    task = asyncio.create_task(asker.fork(model=Endless())())
    await steps()
    await asyncio.to_thread(last_run().cancel)
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("where", ["tool", "child"])
async def test_in_a_notebook_an_interrupt_in_a_subtask_cancels_the_run(monkeypatch, model, where):
    async def interrupted():
        raise KeyboardInterrupt

    @create_agent(model=model.sequence(calls_tool("interrupted")))
    async def parent():
        await (ask(tools=[interrupted]) if where == "tool" else asyncio.gather(child()))

    session = MagicMock(defaults=RunDefaults, replay_source=lambda: None)
    monkeypatch.setattr(host, "session", session)
    child = create_agent(interrupted)
    with pytest.raises(asyncio.CancelledError):
        await parent()
    assert last_run().status == "cancelled"


async def busy_program(made, destroyed, fail_at=None):
    """Uses resources in every way at once. It can be made to fail at one of its own steps."""
    ticks = iter(range(10_000))

    async def tick():
        await asyncio.sleep(0)
        if next(ticks) == fail_at:
            raise ZeroDivisionError

    async def create():
        await tick()
        made.append(thing := object())
        return thing

    async def destroy(thing):
        await asyncio.sleep(0)
        destroyed.append(thing)
        await tick()

    async def consumer(stream):
        async for _ in stream:
            await tick()

    async def use():
        await equip_resource("shared", create, destroy)
        await tick()

    @create_agent
    async def node(depth, generation=0):
        await equip_resource("changing", create, destroy, deps=[generation])
        on_stream(consumer)
        await ask(tools=[use])
        await tick()
        if depth:
            await asyncio.gather(node(depth - 1), node(depth - 1))
        return None if generation else reborn(generation=1)

    await node(1)


def busy_model():
    return MockModel(lambda call: "ok" if len(call.messages) > 1 else [calls_tool("use")] * 2)


async def disturbed(cancel_after=(), fail_at=None):
    made, destroyed, model = [], [], busy_model()

    async def program():
        async with run_with(model=model):
            await busy_program(made, destroyed, fail_at)

    task = asyncio.create_task(program())
    await steps(1)
    requests = None
    for count in cancel_after:
        await steps(count)
        if task.cancel() and requests is None:
            await steps(1)  # a task that was ready to run gets this step before it is told
            requests = len(model.calls)
    await asyncio.gather(task, return_exceptions=True)
    assert Counter(destroyed) == Counter(made)
    assert not other_tasks()
    phases = Counter(event.type.rpartition(":")[2] for event in last_run().events)
    assert phases["start"] == phases["end"]
    if requests is not None and fail_at is None:
        assert task.cancelled()
        assert len(model.calls) == requests
    return task


async def test_cancellation_at_every_await_leaves_nothing_behind():
    count = 0
    while (await disturbed([count])).cancelled():
        count += 1
    assert count > 100


@given(st.lists(st.integers(0, 80), max_size=3), st.none() | st.integers(0, 150))
def test_every_resource_made_is_destroyed_once_whatever_goes_wrong(cancel_after, fail_at):
    asyncio.run(disturbed(cancel_after, fail_at))


async def test_no_tool_starts_after_a_cancellation_that_comes_with_its_call():
    sent = []

    async def send():
        sent.append("email")

    def reply(call):
        asyncio.get_running_loop().call_soon(task.cancel)
        return calls_tool("send")

    @create_agent(model=MockModel(reply))
    async def clerk():
        equip_tool(send)
        equip_instruction("Send it.")
        return await prompt_agent()

    for _ in range(5):  # a turn may happen to yield to the loop, which hides the fault
        await asyncio.wait([task := asyncio.create_task(clerk())])
    assert task.cancelled() and not sent

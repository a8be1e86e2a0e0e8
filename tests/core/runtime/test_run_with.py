import gc
import weakref

import pytest

from rejelly_nb import (
    create_agent,
    equip_budget,
    equip_resource,
    errors,
    expect_resource,
    expect_scope,
    last_run,
    on_stream,
    run_with,
)
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import Run
from tests.core.support import ask, asker, events, priced, steps


async def test_a_top_level_call_opens_a_run_by_itself():
    await asker.fork(model=priced())()
    run = last_run()
    assert (run.name, run.status, run.value, run.usage.cost_usd) == ("asker", "ok", "ok", 0.00002)
    assert run.trace.kind == "runWith"


async def test_a_failed_run_is_still_the_last_run():
    with pytest.raises(KeyError) as caught:
        await asker.fork(model=MockModel(KeyError("x")))()
    assert (last_run().status, last_run().error) == ("error", caught.value)


async def test_a_model_may_be_a_key_of_the_registry():
    async with run_with(model="a", model_registry={"a": MockModel("A"), "b": MockModel("B")}):
        assert [await asker(), await asker.fork(model="b")()] == ["A", "B"]


async def test_a_run_joins_an_outside_trace(model):
    outside = {"trace_id": "t" * 32, "parent_span_id": "p" * 16}
    async with run_with(model, trace={**outside, "name": "job", "attributes": {"a": 1}}) as run:
        await asker()
    first = run.events[0].trace
    assert {event.trace.trace_id for event in run.events} == {"t" * 32}
    assert (run.name, first.parent_span_id, first.attributes) == ("job", "p" * 16, {"a": 1})


async def test_an_inner_run_inherits_what_it_does_not_give():
    @create_agent
    async def report():
        return await ask(), dict(expect_scope()), expect_resource("a"), expect_resource("b")

    registry, given = {"m": MockModel("outer")}, {"a": 1, "b": 1}
    async with run_with("m", registry, providers=given, scope=given):
        async with run_with(providers={"b": 2}, scope={"b": 2}):
            assert await report() == ("outer", {"a": 1, "b": 2}, 1, 2)
        assert await report() == ("outer", given, 1, 1)


async def test_nested_runs_book_usage_once_and_the_outermost_is_the_last_run():
    async with run_with(priced()) as outer:
        await asker()
        async with run_with() as inner:
            await asker()
    assert (outer.usage.total_tokens, inner.usage.total_tokens) == (30, 15)
    assert [len(events("budget:update", run)) for run in (outer, inner)] == [2, 1]
    assert last_run() is outer


async def test_an_inner_run_obeys_the_outer_cap():
    model = priced()
    with pytest.raises(errors.BudgetExceededError):
        async with run_with(model, budget=0) as outer, run_with(budget=100):
            await asker()
    assert (outer.status, model.calls) == ("over_budget", [])


async def test_a_run_can_be_rebuilt_from_its_events():
    await asker.fork(model=priced())()
    copy = Run.from_events(last_run().events)
    assert (copy.status, copy.value, copy.usage) == ("ok", "ok", last_run().usage)


async def test_a_run_and_what_it_held_are_freed_without_the_cycle_collector():
    class Big:
        pass

    async def consumer(stream):
        async for _ in stream:
            pass

    async def look():
        return await asker()

    @create_agent
    async def hold(big):
        await equip_resource("big", lambda: big, id)
        equip_budget(lambda update: big)
        on_stream(consumer)
        await ask(tools=[look])

    gc.disable()
    try:
        async with run_with(MockModel("ok").sequence(calls_tool("look"))):
            await hold(big := Big())
        held = [weakref.ref(big), weakref.ref(last_run())]
        del big
        async with run_with():
            await steps(2)
        assert [ref() for ref in held] == [None, None]
    finally:
        gc.enable()

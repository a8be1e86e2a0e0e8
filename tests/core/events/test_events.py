import contextlib
import json

import numpy as np
import pytest

from rejelly_nb import (
    create_agent,
    custom_span,
    equip_resource,
    equip_trace_attr,
    instrument,
    last_run,
    prompt_chat,
    reborn,
    run_with,
    tool,
)
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import EventBus, get_event_bus
from tests.core.support import ask, asker, events


async def test_every_kind_of_event_appears_and_is_json(agent, model):
    @agent
    async def everything(again):
        if again:
            return reborn(again=False)
        await equip_resource("r", list)
        equip_trace_attr({"rejelly.x": 1})
        with custom_span("mine"):
            instrument([], ops=["copy"]).copy()
        return await ask(schema=int, tools=[tool(lambda: 1, name="one")])

    model.sequence(calls_tool("one"), "no", "1")
    await everything(True)
    pairs = "runWith agent generation promptAgent turn model:call tools:execute tool:call"
    pairs += " resource:op instrument:op custom:span"
    points = {"agent:reborn", "validation:success", "validation:fail", "budget:update", "sys:log"}
    expected = points | {f"{kind}:{end}" for kind in pairs.split() for end in ("start", "end")}
    assert {event.type for event in last_run().events} == expected
    dicts = [event.to_dict() for event in last_run().events]
    assert json.loads(json.dumps(dicts)) == dicts
    assert list(dicts[0]) == ["type", "timestamp", "agent_id", "trace", "data"]
    assert list(dicts[0]["trace"]) == ["trace_id", "span_id", "parent_span_id", "attributes"]
    assert [fields["agent_id"] for fields in dicts] == [
        None,
        *["everything"] * (len(dicts) - 2),
        None,
    ]


async def test_a_child_nests_under_the_tool_call_that_made_it(model):
    @create_agent
    async def child():
        pass

    await asker.fork(model=model.sequence([calls_tool("child")] * 2))(tools=[child])
    calls = last_run().trace.find("tool:call")
    assert [[span.kind for span in call.children] for call in calls] == [["agent"], ["agent"]]


def trace_size():
    return len(json.dumps([event.to_dict() for event in last_run().events]))


async def test_a_trace_grows_linearly_with_the_turns_of_a_tool_loop():
    def read():
        return "x" * 1000

    async def size(turns):
        model = MockModel("ok").sequence(*[calls_tool("read")] * turns)
        await asker.fork(model=model, max_turn_steps=99)(tools=[read])
        assert last_run().trace.find("turn")[-1].messages == list(model.calls[-1].messages)
        return trace_size()

    assert await size(80) < 4.2 * await size(20)


async def test_a_trace_grows_linearly_with_a_chat_over_generations():
    async def size(turns):
        model, history = MockModel("x" * 1000), []

        @create_agent(model=model)
        async def chat():
            history.append("And?")
            history.extend((await prompt_chat(history)).delta)
            return reborn() if len(history) < 2 * turns else None

        await chat()
        assert last_run().trace.find("turn")[-1].messages == list(model.calls[-1].messages)
        return trace_size()

    assert await size(80) < 4.2 * await size(20)


async def test_any_argument_is_recorded_briefly_and_left_untouched():
    class Hostile:
        def __getattr__(self, name):
            raise RuntimeError

    @create_agent
    async def identity(*values):
        return values

    cyclic = {}
    cyclic["self"] = cyclic
    generator = iter([1])
    big = ["x" * 10**7, list(range(10**6)), np.zeros((1000, 1000)), 10**5000, b"\xff"]
    await identity(cyclic, Hostile(), generator, "\ud83d", *big)
    text = json.dumps([event.to_dict() for event in last_run().events], ensure_ascii=False)
    assert len(text.encode()) < 200_000
    assert list(generator) == [1]


async def test_an_error_that_cannot_be_printed_still_ends_the_run_as_itself():
    class UnprintableError(Exception):
        __str__ = None

    with pytest.raises(UnprintableError):
        await asker.fork(model=MockModel(UnprintableError()))()
    assert events("runWith:end")[0].data["error"]["type"] == "UnprintableError"


async def test_subscribers_get_one_type_or_all_until_they_unsubscribe(model):
    bus, ends, everything, everywhere = EventBus(), [], [], []
    stop = bus.subscribe("agent:end", ends.append)
    bus.subscribe("*", everything.append)
    stop_global = get_event_bus().subscribe("*", everywhere.append)
    async with run_with(model, event_bus=bus) as run, run_with(event_bus=bus):
        await asker()
        stop()
        await asker()
    stop_global()
    assert len(ends) == 1
    assert everything == everywhere == run.events


async def test_a_failing_subscriber_is_logged_and_harms_nothing(model, caplog):
    bus, seen = EventBus(), []
    bus.subscribe("agent:end", lambda event: 1 / 0)
    bus.subscribe("agent:end", seen.append)
    async with run_with(model, event_bus=bus):
        assert await asker() == "ok"
    assert len(seen) == 1
    assert "ZeroDivisionError" in caplog.text


async def test_a_custom_span_has_attributes_children_and_a_status(model):
    async with run_with(model) as run:
        with contextlib.suppress(KeyError), custom_span("rank", {"a": 1}) as span:
            span.set_attribute("b", 2)
            await asker()
            raise KeyError
    (span,) = run.trace.children
    assert (span.name, span.attributes, span.status) == ("rank", {"a": 1, "b": 2}, "error")
    assert span.children[0].kind == "agent"

import asyncio

import pytest
from pydantic import BaseModel

from rejelly_nb import (
    create_agent,
    errors,
    on_stream,
)
from rejelly_nb.models import Extra, Reasoning, Text, ToolCallChunk
from rejelly_nb.testing import MockModel, streams
from tests.core.support import (
    ask,
    forever,
    other_tasks,
    steps,
)


class Note(BaseModel):
    text: str


def look():
    return "seen"


async def streamed(model, schema=None, seen=None):
    seen = [] if seen is None else seen

    async def collect(stream):
        async for event in stream:
            seen.append(event)

    @create_agent(model=model)
    async def talk():
        on_stream(collect)
        await ask(schema=schema, tools=[look])

    await talk()
    return seen


async def test_a_turns_events_come_in_order(model):
    model.sequence(
        streams(Reasoning("hm"), ToolCallChunk(0, "c", "look", "{}"), Extra({"a": 1})),
        streams('{"text": "a', 'b"}'),
    )
    seen = await streamed(model, Note)
    turns = [" ".join(event.type for event in seen if event.turn_index == n) for n in (0, 1)]
    assert turns == [
        "turn_start reasoning tool_call_stream extra usage tool_call turn_done",
        "turn_start text structured_data text structured_data usage structured_data turn_done",
    ]
    _, reasoning, chunk, extra, usage, call, done = seen[:7]
    assert (reasoning.delta, chunk.chunk.name, extra.extra) == ("hm", "look", {"a": 1})
    assert (call.tool_call.id, done.finish_reason) == ("c", "tool_calls")
    assert usage.usage.prompt_tokens > 0
    assert [(e.data["text"], e.status, e.is_valid) for e in seen if e.data] == [
        ("a", "partial", True),
        ("ab", "partial", True),
        ("ab", "complete", True),
    ]


async def test_a_rejected_answer_ends_as_invalid_data_and_a_list_is_unwrapped(model):
    model.sequence('{"value": ["x"]}', streams('{"value": [1,', " 2]}"))
    seen = await streamed(model, list[int])
    assert [(event.data, event.status) for event in seen if event.data] == [
        (["x"], "partial"),
        (["x"], "error"),
        ([1], "partial"),
        ([1, 2], "partial"),
        ([1, 2], "complete"),
    ]


async def test_a_models_failure_arrives_as_an_error():
    failure, seen = errors.ModelError("broken"), []
    with pytest.raises(errors.ModelError):
        await streamed(MockModel(streams("so far", failure)), seen=seen)
    assert (seen[-1].type, seen[-1].error) == ("error", failure)


async def test_the_partial_objects_of_a_burst_add_up_to_linear_size():
    seen = await streamed(MockModel(streams("[", *["1,"] * 5000, "1]")), list[int])
    assert sum(len(event.data) for event in seen if event.data) < 5000 * 50


async def test_partial_objects_keep_coming_while_text_trickles():
    class Trickle:
        id = provider = "trickle"

        async def stream(self, messages, options):
            yield Text('{"text": "' + "x" * 10_000)
            await asyncio.sleep(0.1)
            yield Text("y")
            yield Text('"}')

    seen = await streamed(Trickle(), Note)
    assert any(e.status == "partial" and e.data["text"].endswith("y") for e in seen)


async def test_a_failing_consumer_harms_neither_the_run_nor_the_others(agent, caplog):
    seen = []

    async def broken(stream):
        async for _ in stream:
            raise ValueError("consumer")

    async def slow(stream):
        async for event in stream:
            await steps(5)
            seen.append(event.type)

    @agent
    async def talk():
        on_stream(broken)
        on_stream(slow)
        return await ask()

    assert await talk() == "ok"
    assert seen == ["turn_start", "text", "usage", "turn_done"]
    assert "A stream consumer failed" in caplog.text


async def test_a_consumer_that_is_not_awaited_is_cancelled_at_the_end(agent):
    seen = []

    async def endless(stream):
        seen.extend([event.type async for event in stream])
        await forever()

    @agent
    async def talk():
        on_stream(endless, await_on_end=False)
        return await ask()

    assert await talk() == "ok"
    assert seen[-1] == "turn_done"
    assert not other_tasks()


async def test_a_partial_object_is_valid_once_it_fits_the_type():
    class Pair(BaseModel):
        a: str
        b: str

    seen = await streamed(MockModel(streams('{"a": "x"', ', "b": "y', 'z"}')), Pair)
    assert [e.is_valid for e in seen if e.status == "partial"] == [False, True, True]


@pytest.mark.parametrize(
    ("pieces", "whole"), [(["a\ud83d", "\ude00b"], "a😀b"), (["a", "\ud83d"], "a\ufffd")]
)
async def test_half_a_surrogate_pair_waits_for_the_other(model, pieces, whole):
    chunks = [ToolCallChunk(0, "c", "look", piece) for piece in pieces]
    model.sequence(streams(*map(Reasoning, pieces), *chunks), streams(*pieces))
    seen = await streamed(model)
    for kind in ("text", "reasoning"):
        assert "".join(event.delta for event in seen if event.type == kind) == whole
    assert "".join(event.chunk.arguments for event in seen if event.chunk) == whole


@pytest.mark.parametrize("halves", [("\ud83d", "\ude00"), (r"\ud83d", r"\ude00")])
async def test_a_partial_object_never_holds_half_a_character(halves):
    seen = await streamed(MockModel(streams('{"text": "a' + halves[0], halves[1] + '"}')), Note)
    assert [event.data["text"] for event in seen if event.data] == ["a", "a😀", "a😀"]

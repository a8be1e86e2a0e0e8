import dataclasses

import pytest

from rejelly_nb import (
    ToolOutput,
    create_agent,
    equip_system,
    equip_tool_call_loop_middleware,
    errors,
)
from rejelly_nb.testing import calls_tool
from tests.core.support import ask, events, tool_replies


def echo(n: int):
    return n


def round_of(*numbers):
    return [calls_tool("echo", n=n) for n in numbers]


async def run_under(model, *middleware):
    @create_agent(model=model)
    async def parent():
        equip_system("System.")
        for layer in middleware:
            equip_tool_call_loop_middleware(layer, config={"strict": True})
        await ask("Task.", tools=[echo])

    await parent()


async def test_the_outer_layer_filters_and_outputs_return_to_call_order(model):
    seen = []

    async def skip_first(ctx, calls, next):
        return [*await next(calls[1:]), ToolOutput(calls[0].id, {"skipped": True})]

    async def inner(ctx, calls, next):
        seen.extend([[(c.name, c.arguments) for c in calls], len(ctx.original_calls)])
        return await next(calls)

    await run_under(model.sequence(round_of(1, 2)), skip_first, inner)
    assert tool_replies(model) == ['{"skipped":true}', "2"]
    assert seen == [[("echo", '{"n":2}')], 2]
    assert len(events("tool:call:start")) == 1
    shown = events("promptAgent:start")[0].data["loop_middleware"]
    assert shown == {"skip_first": {"strict": True}, "inner": {"strict": True}}


async def test_the_context_tells_of_earlier_rounds_and_is_read_only(model):
    seen = []

    async def watch(ctx, calls, next):
        seen.append(ctx)
        return await next(calls)

    await run_under(model.sequence(round_of(1), round_of(2)), watch)
    first, second = seen
    assert (first.step, first.tool_turns, second.step) == (1, (), 2)
    assert [output.content for output in second.tool_turns[0].outputs] == ["1"]
    assert (first.system, first.instruction) == ("System.", "Task.")
    with pytest.raises(AttributeError):
        first.system = "Other."


async def test_middleware_can_change_a_call_and_its_output(model):
    async def rewrite(ctx, calls, next):
        (output,) = await next([dataclasses.replace(calls[0], arguments='{"n": 5}')])
        return [dataclasses.replace(output, content=f"Got {output.content}.")]

    await run_under(model.sequence(round_of(1)), rewrite)
    assert tool_replies(model) == ["Got 5."]


@pytest.mark.parametrize("result", [None, [], ["text"]])
async def test_a_call_left_without_output_is_an_error(model, result):
    async def forget(ctx, calls, next):
        return result

    with pytest.raises(errors.LoopMissingToolOutputError, match="echo"):
        await run_under(model.sequence(round_of(1)), forget)

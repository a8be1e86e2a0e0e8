"""One round of tool calls, inside the loop middleware."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rejelly_nb.core.events.spans import OpenSpan
from rejelly_nb.core.events.types import TOOL_ROUND, ToolRoundStart
from rejelly_nb.core.llm.content import Content, ToolContent, result_content, to_content
from rejelly_nb.core.llm.messages import Message, ToolCall, ToolOutput
from rejelly_nb.core.middleware import run_chain
from rejelly_nb.core.prompting.policy import PromptRuntime, check_runtime
from rejelly_nb.core.prompting.tool_call import answer_call
from rejelly_nb.core.runtime.context import Context
from rejelly_nb.core.tasks import gather_or_cancel, is_anything_due
from rejelly_nb.core.tools.definition import Tool
from rejelly_nb.core.tools.loop_middleware import LoopContext, ToolTurn
from rejelly_nb.core.values.functions import never_waits
from rejelly_nb.errors import LoopMissingToolOutputError


async def execute_tools(runtime: PromptRuntime, calls: Iterable[ToolCall]) -> list[Message]:
    """Run the calls concurrently, and return their `tool` messages in call order.

    runtime = runtime.extend([turn.message, *await execute_tools(runtime, turn.tool_calls)])
    """
    check_runtime(runtime)
    context, prompt = runtime.context(), runtime.prompt
    calls, step = tuple(calls), prompt.tool_rounds + 1
    context.check_alive()
    if context.is_cancelled():
        await asyncio.sleep(0)  # the run's cancellation arrives here, before any tool starts
    with OpenSpan(TOOL_ROUND, ToolRoundStart(step=step)):
        if prompt.draft.loop_middleware:
            outputs = await _through_middleware(runtime, calls, step)
            prompt.tool_turns.append(ToolTurn(calls, tuple(outputs)))
            contents = [output.content for output in outputs]
        else:
            contents = await _run_calls(context, runtime.tools_by_name, calls)
    prompt.tool_rounds += 1
    results: list[Message] = [
        {"role": "tool", "content": _copied(content), "tool_call_id": call.id}
        for call, content in zip(calls, contents, strict=True)
    ]
    if prompt.exchange:
        prompt.exchange.note_results(results)
    return results


def _copied(content: Content) -> Content:
    return content if isinstance(content, str) else to_content(content) or ""


async def _run_calls(
    context: Context, tools: Mapping[str, Tool], calls: Sequence[ToolCall]
) -> list[Content]:
    """Run each call in its own task, so that no tool can swallow the run's cancellation."""
    lone = tools.get(calls[0].name) if len(calls) == 1 else None
    if lone and not lone.middleware and never_waits(lone.handler):  # so it can't swallow one
        if is_anything_due():
            await asyncio.sleep(0)  # a cancellation that is on its way arrives here
        return [await answer_call(context, tools, calls[0])]
    return await gather_or_cancel([answer_call(context, tools, call) for call in calls])


async def _through_middleware(
    runtime: PromptRuntime, calls: tuple[ToolCall, ...], step: int
) -> list[ToolOutput]:
    prompt = runtime.prompt
    ctx = LoopContext(step, calls, tuple(prompt.tool_turns), runtime.system, runtime.instruction)
    real: dict[int, ToolOutput] = {}  # outputs of real calls, which are already converted

    async def run_calls(calls: Sequence[ToolCall]) -> list[ToolOutput]:
        calls = list(calls)
        contents = await _run_calls(runtime.context(), runtime.tools_by_name, calls)
        outputs = [
            ToolOutput(call.id, content if isinstance(content, str) else ToolContent(content))
            for call, content in zip(calls, contents, strict=True)
        ]
        real.update({id(output): output for output in outputs})
        return outputs

    outputs = await run_chain(prompt.draft.loop_middleware, ctx, run_calls, calls)
    return [
        output if id(output) in real else replace(output, content=result_content(output.content))
        for output in _in_call_order(calls, outputs)
    ]


def _in_call_order(calls: Sequence[ToolCall], outputs: object) -> list[ToolOutput]:
    given = outputs if isinstance(outputs, Iterable) else ()
    by_id = {output.call_id: output for output in given if isinstance(output, ToolOutput)}
    if missing := [f"{call.name} ({call.id})" for call in calls if call.id not in by_id]:
        raise LoopMissingToolOutputError(
            f"Loop middleware gave no output for {', '.join(missing)}. "
            "Return a list: what `await next(calls)` gives, and a ToolOutput(call.id, content) "
            "for each call that it holds back."
        )
    return [by_id[call.id] for call in calls]

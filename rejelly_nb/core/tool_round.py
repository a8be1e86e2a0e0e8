"""One round of tool calls, inside the loop middleware."""

from collections.abc import Iterable, Sequence

from rejelly_nb.core.chain import chain
from rejelly_nb.core.content import Content, ToolContent, result_content
from rejelly_nb.core.hooks.tool import LoopContext, ToolTurn
from rejelly_nb.core.messages import Message, ToolCall, ToolOutput
from rejelly_nb.core.policy import PromptRuntime
from rejelly_nb.core.spans import OpenSpan
from rejelly_nb.core.tasks import gather_or_cancel
from rejelly_nb.core.tool_call import answer_call
from rejelly_nb.errors import LoopMissingToolOutputError

# A lone call needs no task. But a task starts a fresh stack, which deep nesting does need.
_MAX_INLINE_DEPTH = 8


async def execute_tools(runtime: PromptRuntime, calls: Iterable[ToolCall]) -> list[Message]:
    """Run the calls concurrently, and return their `tool` messages in call order.

    runtime = runtime.extend([turn.message, *await execute_tools(runtime, turn.tool_calls)])
    """
    context, prompt, tools = runtime.context(), runtime.prompt, runtime.tools_by_name
    calls, step = tuple(calls), len(prompt.tool_turns) + 1
    shallow = context.invocation is not None and context.invocation.depth < _MAX_INLINE_DEPTH
    made: dict[int, ToolOutput] = {}

    async def run_calls(calls: Sequence[ToolCall]) -> list[ToolOutput]:
        if len(calls) == 1 and shallow:
            contents = [await answer_call(context, tools, calls[0])]
        else:
            contents = await gather_or_cancel(answer_call(context, tools, call) for call in calls)
        outputs = [
            ToolOutput(call.id, content if isinstance(content, str) else ToolContent(content))
            for call, content in zip(calls, contents, strict=True)
        ]
        made.update({id(output): output for output in outputs})
        return outputs

    def content_of(output: ToolOutput) -> Content:
        """Convert what middleware made up. What the tools gave is converted, and cut, already."""
        return output.content if id(output) in made else result_content(output.content)[0]  # type: ignore[no-any-return]

    with OpenSpan("tools:execute", {"step": step}):
        if middleware := prompt.draft.loop_middleware:
            earlier = tuple(prompt.tool_turns)
            ctx = LoopContext(step, calls, earlier, runtime.system, runtime.instruction)
            outputs = _in_call_order(calls, await chain(middleware, ctx, run_calls)(calls))
        else:
            outputs = await run_calls(calls)
    prompt.tool_turns.append(ToolTurn(calls, tuple(outputs)))
    return [
        {"role": "tool", "content": content_of(output), "tool_call_id": output.call_id}
        for output in outputs
    ]


def _in_call_order(
    calls: Sequence[ToolCall], outputs: Iterable[ToolOutput] | None
) -> list[ToolOutput]:
    by_id = {output.call_id: output for output in outputs or ()}
    if missing := [f"{call.name} ({call.id})" for call in calls if call.id not in by_id]:
        raise LoopMissingToolOutputError(
            f"Loop middleware gave no output for {', '.join(missing)}. "
            "Return a ToolOutput(call.id, content) for each call that it holds back."
        )
    return [by_id[call.id] for call in calls]

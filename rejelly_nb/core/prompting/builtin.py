"""The two ready policies, written on the same primitives as a user's own."""

from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

from rejelly_nb.core.llm.messages import Message, to_message
from rejelly_nb.core.prompting.policy import PromptRuntime, create_agent_policy
from rejelly_nb.core.prompting.tool_round import execute_tools
from rejelly_nb.core.prompting.turn import make_options, to_answer_type
from rejelly_nb.core.prompting.validation import take_validated_turn
from rejelly_nb.errors import ToolLoopExceededError

T = TypeVar("T")

Prompt = str | Mapping[str, Any] | Sequence[Mapping[str, Any] | str] | None


@dataclass(frozen=True, slots=True)
class ChatResult(Generic[T]):
    """The answer, and the messages that followed those you gave."""

    data: T
    delta: list[Message]


async def _tool_loop(runtime: PromptRuntime, schema: Any) -> ChatResult[Any]:
    delta: list[Message] = []
    answer = to_answer_type(schema)
    while True:
        turn = await take_validated_turn(runtime, make_options(runtime, answer, None, None), schema)
        if not turn.tool_calls:
            return ChatResult(turn.data, delta + turn.delta)
        if runtime.prompt.used_turn_steps >= runtime.prompt.max_turn_steps:
            raise ToolLoopExceededError(
                f"The model still wanted {', '.join(call.name for call in turn.tool_calls)} after "
                f"{runtime.max_turn_steps} turns. Tell it when to stop, or raise max_turn_steps."
            )
        new = turn.delta + await execute_tools(runtime, turn.tool_calls)
        history = runtime.history.extend_with_own(new)
        runtime = PromptRuntime(runtime.prompt, history, runtime.tools_by_name, runtime.adapter)
        delta += new


async def _answer(runtime: PromptRuntime, schema: Any) -> Any:
    return (await _tool_loop(runtime, schema)).data


async def _chat(runtime: PromptRuntime, schema: Any, chat: Prompt) -> ChatResult[Any]:
    result = await _tool_loop(runtime if chat is None else runtime.extend(chat), schema)
    # The trace holds these messages too, so the caller gets copies.
    return ChatResult(result.data, list(map(to_message, result.delta)))


_prompt_agent = create_agent_policy(_answer, id="prompt_agent")
_prompt_chat = create_agent_policy(_chat, id="prompt_chat")


@overload
async def prompt_agent(schema: None = None) -> str: ...
@overload
async def prompt_agent(schema: type[T]) -> T: ...
@overload
async def prompt_agent(schema: Any) -> Any: ...
def prompt_agent(schema: Any = None) -> Coroutine[Any, Any, Any]:
    """Send what is equipped, run the tools that the model calls, and return its typed answer.

    triage = await prompt_agent(Triage)
    """
    return _prompt_agent(schema)


@overload
async def prompt_chat(message: Prompt = None, *, schema: None = None) -> ChatResult[str]: ...
@overload
async def prompt_chat(message: Prompt = None, *, schema: type[T]) -> ChatResult[T]: ...
@overload
async def prompt_chat(message: Prompt = None, *, schema: Any) -> ChatResult[Any]: ...
def prompt_chat(
    message: Prompt = None, *, schema: Any = None
) -> Coroutine[Any, Any, ChatResult[Any]]:
    """Like `prompt_agent`, with a message or a history after the instruction.

    reply = await prompt_chat([*history, question])
    history += [question, *reply.delta]
    """
    return _prompt_chat(schema, message)

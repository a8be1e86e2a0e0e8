"""Policies: how a generation's one prompt is carried out, on a frozen draft."""

import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.spans import OpenSpan, warn
from rejelly_nb.core.events.types import PROMPT, PromptStart
from rejelly_nb.core.llm.adapter import ModelAdapter, ModelLike, PlainModel, as_given
from rejelly_nb.core.llm.content import Content, join_content, to_content
from rejelly_nb.core.llm.messages import History, Message, Messages, to_message
from rejelly_nb.core.runtime.context import Context, Draft, current, in_agent
from rejelly_nb.core.runtime.exchange import Exchange
from rejelly_nb.core.tools.definition import Tool, to_tool
from rejelly_nb.core.tools.loop_middleware import ToolTurn
from rejelly_nb.core.values.preview import preview
from rejelly_nb.errors import (
    DuplicateToolNameError,
    InvalidPromptRuntimeError,
    PromptAgentAlreadyCalledError,
)

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(slots=True)
class PromptState:
    """What all forks of a runtime share."""

    context: Context
    draft: Draft
    max_turn_steps: int
    max_retries: int
    traced: dict[str | bytes, Any]  # see `Invocation.traced`
    exchange: Exchange | None
    used_turn_steps: int = 0
    turns: int = 0  # unlike steps, these count retries
    tool_rounds: int = 0
    tool_turns: list[ToolTurn] = field(default_factory=list)  # kept only for loop middleware
    # The text and the usage of each reply that called no tool, and that nothing has rejected.
    answers: list[tuple[str, list[UsageRecord]]] = field(default_factory=list)
    corrections: frozenset[str] = frozenset()
    validated: bool = False
    ended: bool = False


@dataclass(frozen=True, slots=True)
class PromptRuntime:
    """The frozen draft. To go on from it, make a new one with `extend` or `fork`."""

    prompt: PromptState
    history: History
    tools_by_name: Mapping[str, Tool]
    adapter: ModelAdapter

    @property
    def model(self) -> ModelAdapter | PlainModel:
        return as_given(self.adapter)

    @property
    def messages(self) -> tuple[Message, ...]:
        """Copies of the messages. To send changed ones, pass them to `fork`."""
        return tuple(map(to_message, self.history.messages))

    @property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(self.tools_by_name.values())

    @property
    def system(self) -> str:
        return "\n\n".join(self.prompt.draft.systems)

    @property
    def instruction(self) -> Content:
        return to_content(join_content(self.prompt.draft.instructions))

    @property
    def used_turn_steps(self) -> int:
        return self.prompt.used_turn_steps

    @property
    def max_turn_steps(self) -> int:
        return self.prompt.max_turn_steps

    @property
    def max_retries(self) -> int:
        return self.prompt.max_retries

    def extend(self, messages: Messages) -> "PromptRuntime":
        """Return a fork with these messages added."""
        history = self.history.extend(messages)
        return PromptRuntime(self.prompt, history, self.tools_by_name, self.adapter)

    def fork(
        self,
        *,
        messages: Messages | None = None,
        tools: Iterable[Callable[..., Any] | Tool] | None = None,
        model: ModelLike | None = None,
    ) -> "PromptRuntime":
        """Return a copy with these replaced. All forks draw on one turn budget."""
        return PromptRuntime(
            self.prompt,
            self.history if messages is None else History().extend(messages),
            self.tools_by_name if tools is None else _by_name(tools),
            self.adapter if model is None else self.prompt.context.run.resolve(model),
        )

    def context(self) -> Context:
        """The caller's context, which must be inside this runtime's policy."""
        context = current.get()
        if self.prompt.ended or context is None or context.draft is not self.prompt.draft:
            when = "after its policy had ended" if self.prompt.ended else "from another agent"
            raise InvalidPromptRuntimeError(
                f"A prompt runtime was used {when}. Use it only inside the policy's handler."
            )
        return context


def check_runtime(runtime: object) -> None:
    if not isinstance(runtime, PromptRuntime):
        raise InvalidPromptRuntimeError(
            f"The first argument must be the policy's runtime, not {runtime!r:.60}. To send "
            "your own messages, pass runtime.extend(messages) or runtime.fork(messages=messages)."
        )


def _by_name(tools: Iterable[Callable[..., Any] | Tool]) -> dict[str, Tool]:
    definitions = [to_tool(fn) for fn in tools]
    by_name = {definition.name: definition for definition in definitions}
    if len(by_name) < len(definitions):
        raise DuplicateToolNameError(f"Two tools share a name: {[d.name for d in definitions]}.")
    return by_name


def create_agent_policy(
    handler: Callable[Concatenate[PromptRuntime, P], Awaitable[R]], id: str | None = None
) -> Callable[P, Coroutine[Any, Any, R]]:
    """Make a prompt function like `prompt_agent`. Its handler gets the runtime, then the arguments.

    @create_agent_policy
    async def one_shot(runtime):
        return (await execute_turn(runtime, tool_choice="none")).text
    """
    name = id or getattr(handler, "__name__", "policy")

    @functools.wraps(handler)
    def policy(*args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        if (context := current.get()) and context.draft:
            context.draft.called_policy = name
        return carry_out(*args, **kwargs)

    async def carry_out(*args: P.args, **kwargs: P.kwargs) -> R:
        runtime = _freeze(name)
        prompt, draft = runtime.prompt, runtime.prompt.draft
        data: PromptStart = {"policy": name}
        if draft.loop_middleware:
            data["loop_middleware"] = preview({m.name: m.config for m in draft.loop_middleware})
        if prompt.context.scope:
            data["scope"] = preview(prompt.context.scope)
        with OpenSpan(PROMPT, data):
            try:
                result = await handler(runtime, *args, **kwargs)
            finally:
                prompt.ended = True
            if draft.validators and not prompt.validated:
                warn(f"The policy {name} skipped the validators. Call execute_validation in it.")
            return result

    carry_out.__name__ = carry_out.__qualname__ = name  # shown in "was never awaited" warnings
    return policy


def _freeze(policy: str) -> PromptRuntime:
    context, invocation = in_agent(policy)
    draft, config = context.draft, invocation.config
    assert draft
    if draft.prompted or context.in_tool:
        raise PromptAgentAlreadyCalledError(
            f"{policy}() was called {'in a tool' if context.in_tool else 'a second time'}, but a "
            "generation prompts once. To prompt again, `return reborn()` or call a sub-agent."
        )
    draft.prompted = True
    messages: list[Message] = []
    if draft.systems:
        messages.append({"role": "system", "content": "\n\n".join(draft.systems)})
    if draft.instructions:
        messages.append({"role": "user", "content": join_content(draft.instructions)})
    # A nested run's trace must be complete by itself, so it can't refer to earlier turns.
    traced = invocation.traced if context.run is invocation.run else {}
    prompt = PromptState(
        context, draft, config.max_turn_steps, config.max_retries, traced, invocation.exchange
    )
    model = context.run.resolve(context.model)
    return PromptRuntime(prompt, History().extend(messages), draft.tools, model)

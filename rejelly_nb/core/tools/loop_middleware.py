"""Middleware around a whole round of tool calls."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rejelly_nb.core.llm.content import Content
from rejelly_nb.core.llm.messages import ToolCall, ToolOutput


@dataclass(frozen=True, slots=True)
class ToolTurn:
    """An earlier round of tool calls."""

    calls: tuple[ToolCall, ...]
    outputs: tuple[ToolOutput, ...]


@dataclass(frozen=True, slots=True)
class LoopContext:
    """What loop middleware sees. `step` counts rounds of tool calls, from 1."""

    step: int
    original_calls: tuple[ToolCall, ...]
    tool_turns: tuple[ToolTurn, ...]
    system: str
    instruction: Content


RunCalls = Callable[[Sequence[ToolCall]], Awaitable[list[ToolOutput]]]
LoopHandler = Callable[[LoopContext, list[ToolCall], RunCalls], Awaitable[Sequence[ToolOutput]]]


@dataclass(frozen=True, slots=True)
class LoopMiddleware:
    handler: LoopHandler
    name: str
    config: dict[str, Any]

    def __call__(self, ctx: LoopContext, calls: Sequence[ToolCall], next: RunCalls) -> Any:
        return self.handler(ctx, list(calls), next)

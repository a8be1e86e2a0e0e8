"""Agents: how they are made, copied and called."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from rejelly_nb.core.agents.call import begin_call
from rejelly_nb.core.agents.sync import run_sync
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.core.middleware import Middleware, checked_middleware
from rejelly_nb.core.runtime.context import AgentConfig
from rejelly_nb.core.values.functions import (
    check_options,
    code_digest,
    innermost,
    name_of,
    signature_of,
)

P = ParamSpec("P")
R = TypeVar("R")


class AgentOptions(TypedDict, total=False):
    id: str
    model: ModelLike | None
    default_model: ModelLike | None
    max_retries: int
    max_turn_steps: int
    max_reborns: int


class Agent(Generic[P, R]):
    """An async function that may use hooks. Await it, or call `run_sync`."""

    def __init__(self, handler: Callable[P, Awaitable[R]], config: AgentConfig) -> None:
        if not callable(handler):
            raise TypeError(
                f"create_agent takes an async function, not {handler!r:.60}. "
                'Options go by name: @create_agent(model="…").'
            )
        if not any(map(inspect.iscoroutinefunction, (handler, innermost(handler)))):
            raise TypeError(f"An agent is an async function: write `async def {config.id}(...)`.")
        functools.update_wrapper(self, handler, updated=())
        self.handler, self.config, self.id = handler, config, config.id
        self.__name__, self.signature = config.id, signature_of(handler)

    @property
    def is_copy(self) -> bool:
        """Whether it was made by `fork` or `augment_agent`."""
        return self.config.is_copy

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        return begin_call(self, args, kwargs)

    def run_sync(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the agent without `await`: in a script, a terminal, a kernel or a sync tool."""
        return run_sync(self(*args, **kwargs))

    def fork(self, **overrides: Unpack[AgentOptions]) -> "Agent[P, R]":
        """Return a copy with other options.

        cheap = triage.fork(model="openai:gpt-5-nano")
        """
        check_options("fork", overrides, AgentOptions)
        return Agent(self.handler, replace(self.config, is_copy=True, **overrides))

    def __repr__(self) -> str:
        return f"<agent {self.id}{self.signature}>".replace("__main__.", "")


@overload
def create_agent(
    handler: Callable[P, Awaitable[R]], /, **options: Unpack[AgentOptions]
) -> Agent[P, R]: ...
@overload
def create_agent(
    **options: Unpack[AgentOptions],
) -> Callable[[Callable[P, Awaitable[R]]], Agent[P, R]]: ...
def create_agent(
    handler: Callable[..., Awaitable[Any]] | None = None, /, **options: Unpack[AgentOptions]
) -> Any:
    """Make an agent of an async function.

    @create_agent(model="openai:gpt-5-mini")
    async def triage(ticket: str) -> Triage:
        equip_instruction(ticket)
        return await prompt_agent(Triage)
    """
    check_options("create_agent", options, AgentOptions)
    if handler is None:
        return functools.partial(create_agent, **options)
    options.setdefault("id", name_of(handler))
    return Agent(handler, AgentConfig(**options, version=code_digest(handler)))


def augment_agent(agent: Agent[P, R], middleware: Sequence[Middleware]) -> Agent[P, R]:
    """Return a copy whose every generation runs inside the middleware, first outermost.

    async def house_style(ctx, next):
        equip_system("Be brief.")
        return await next()

    brief = augment_agent(writer, [house_style])
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"{name_of(agent)} is not an agent. Put @create_agent on it first.")
    layers = (*checked_middleware(middleware), *agent.config.middleware)
    return Agent(agent.handler, replace(agent.config, is_copy=True, middleware=layers))

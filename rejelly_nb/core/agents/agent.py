"""Agents: how they are made, copied and called."""

import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from types import FrameType, MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from rejelly_nb.core.agents.call import begin_call
from rejelly_nb.core.agents.chat import Chat
from rejelly_nb.core.agents.paths import path_parameters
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
from rejelly_nb.errors import MissingAwaitError

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Owner = TypeVar("Owner")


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
        self.path_parameters = path_parameters(self.signature)

    @property
    def is_copy(self) -> bool:
        """Whether it was made by `fork` or `augment_agent`."""
        return self.config.is_copy

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        _refuse_apply(self.id, sys._getframe().f_back)
        return begin_call(self, args, kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Agent[Concatenate[Owner, Q], R]", instance: Owner, owner: type | None = None
    ) -> "Agent[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Bind a method to its object. Any other agent that a class holds stays as it is."""
        if instance is None or next(iter(self.signature.parameters), None) not in ("self", "cls"):
            return self
        return Agent(MethodType(self.handler, instance), self.config)

    def run_sync(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the agent without `await`: in a script, a terminal, a kernel or a sync tool."""
        return run_sync(self(*args, **kwargs))

    def chat(self, /, **arguments: Any) -> Chat[R]:
        """Start a conversation. The first parameter takes each message, and `arguments` the rest.

        chat = support.chat()
        await chat("Where is A-17?")
        """
        return Chat(self, **arguments)

    def fork(self, **overrides: Unpack[AgentOptions]) -> "Agent[P, R]":
        """Return a copy with other options.

        cheap = triage.fork(model="openai:gpt-6-luna")
        """
        check_options("fork", overrides, AgentOptions)
        return Agent(self.handler, replace(self.config, is_copy=True, **overrides))

    def __repr__(self) -> str:
        return f"<agent {self.id}{self.signature}>".replace("__main__.", "")


def typed_signature(agent: Agent[..., Any]) -> inspect.Signature:
    """The agent's signature, with string annotations evaluated if that is possible."""
    try:
        return inspect.signature(agent.handler, eval_str=True)
    except (NameError, AttributeError):
        return agent.signature


def _refuse_apply(name: str, caller: FrameType | None) -> None:
    """A DataFrame library awaits nothing, so it would fill a column with coroutines."""
    if caller is None or caller.f_code.co_name == "pipe":
        return
    if caller.f_globals.get("__name__", "").startswith(("pandas.", "polars.")):
        raise MissingAwaitError(
            f"{name} is an agent, which apply() and map() can't await. To run it on every row, "
            f"write `await map_agent({name}, data)`."
        )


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

    @create_agent(model="openai:gpt-6-luna")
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

"""The current context: which run, agent, generation and tool call the code is in."""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import RLock
from typing import TYPE_CHECKING, Any

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.totals import Tally
from rejelly_nb.core.forks import after_fork
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.core.llm.content import Content
from rejelly_nb.core.middleware import Middleware
from rejelly_nb.core.runtime.models import to_adapter
from rejelly_nb.core.tasks import Children
from rejelly_nb.core.values.json import digest
from rejelly_nb.errors import AfterPromptAgentError, OutsideAgentError, RunEndedError

if TYPE_CHECKING:  # an agent that uses none of these needn't wait for their import
    from rejelly_nb.core.runtime.exchange import Exchange
    from rejelly_nb.core.runtime.resources import Resources
    from rejelly_nb.core.runtime.run_with import OpenRun
    from rejelly_nb.core.runtime.streams import Streams
    from rejelly_nb.core.tools.definition import Tool
    from rejelly_nb.core.tools.loop_middleware import LoopMiddleware


@dataclass(frozen=True, slots=True)
class AgentConfig:
    id: str
    model: ModelLike | None = None
    max_retries: int = 3
    max_turn_steps: int = 10
    max_reborns: int = 100
    middleware: tuple[Middleware, ...] = ()
    is_copy: bool = False
    version: str = ""  # changes with the code of its function
    default_model: ModelLike | None = None

    def __post_init__(self) -> None:
        for name, least in (("max_retries", 0), ("max_turn_steps", 1), ("max_reborns", 0)):
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        if not isinstance(self.model, str | None):
            to_adapter(self.model)


@dataclass(slots=True)
class Invocation:
    """One call of an agent: all that lasts across reborn."""

    config: AgentConfig
    parent: "Invocation | None"
    run: "OpenRun"
    account: Account
    path: str
    depth: int
    arguments: dict[str, Any]
    handler: Callable[..., Any]
    exchange: "Exchange | None"  # if the call is a turn of a conversation
    own: Tally = field(default_factory=Tally)
    memory: dict[str, Any] = field(default_factory=dict)
    # The earlier values of the memory keys that this generation changed.
    memory_before: dict[str, Any] = field(default_factory=dict)
    # When a tool last wrote to memory, and when each value that a job put back had been written.
    memory_written: int = 0
    memory_restored: dict[str, int] = field(default_factory=dict)
    memos: dict[str, Any] = field(default_factory=dict)
    # Maps the digest of a history, or a setup, to the id of the first turn span that recorded it.
    # It also holds the last request that middleware or an adapter changed.
    traced: dict[str | bytes, Any] = field(default_factory=dict)
    resources: "Resources | None" = None
    lock: RLock = field(default_factory=RLock)


def lineage(invocation: Invocation | None) -> list[Invocation]:
    """An invocation and those above it, nearest first."""
    found = []
    while invocation:
        found.append(invocation)
        invocation = invocation.parent
    return found


@dataclass(slots=True)
class Draft:
    """What one generation has equipped. Reborn starts a new one."""

    generation: int
    systems: list[str] = field(default_factory=list)
    instructions: list[Content] = field(default_factory=list)
    tools: dict[str, "Tool"] = field(default_factory=dict)
    loop_middleware: list["LoopMiddleware"] = field(default_factory=list)
    validators: list[Callable[[Any], Any]] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    streams: "Streams | None" = None
    prompted: bool = False
    called_policy: str | None = None  # set even if the call is never awaited
    called_reborn: bool = False


@dataclass(slots=True)
class Context:
    """The state that hooks read. There is one for each run, generation and tool call.

    `scope` is replaced, never changed, so children can share it. `address` names this place in a
    way that is the same every time the program runs, whatever order its calls finish in. It has
    one segment for each enclosing run, and the last doesn't depend on the others. So a run can be
    replayed alone, or as a part of those around it.
    """

    parent: "Context | None"
    run: "OpenRun"
    account: Account
    children: Children
    task: "asyncio.Task[Any] | None"
    model: ModelLike | None
    scope: Mapping[str, Any]
    address: str
    invocation: Invocation | None = None
    draft: Draft | None = None
    in_tool: bool = False
    opens_run: bool = False
    used_hooks: bool = False
    abandoned: bool = False
    occurrences: dict[str, int] = field(default_factory=dict)
    # In a job's row, a preview of its cells before they got their types. It addresses the agent.
    cells: Any = None
    # In the run of a conversation's turn. No context inside inherits it, so sub-agents have none.
    exchange: "Exchange | None" = None

    def inside(self, address: str) -> "Context":
        """A child context with this address, and otherwise the same fields."""
        return Context(
            self,
            self.run,
            self.account,
            self.children,
            self.task,
            self.model,
            self.scope,
            address,
            self.invocation,
            self.draft,
            self.in_tool,
        )

    def address_of(self, call: bytes) -> str:
        """The address of a call made from here: its digest, and a count of identical calls."""
        outer, slash, own = self.address.rpartition("/")
        name = digest(own.encode() + call)
        count = self.occurrences[name] = self.occurrences.get(name, 0) + 1
        if self.opens_run and self.parent:
            outer, slash = self.parent.address_of(name.encode()), "/"
        return f"{outer}{slash}{name}.{count}"

    def adopt(self, task: "asyncio.Task[Any]") -> bool:
        """Have the task cancelled when this context ends. If True, the caller must discard it."""
        owner, tasks = self.task, self.children.tasks
        if owner is None or task is owner or task in tasks:
            return False
        if task.get_loop() is not owner.get_loop():  # in another thread, it can't be awaited
            return False
        tasks.add(task)
        return True

    def has_ended(self) -> bool:
        context: Context | None = self
        while context:
            if context.abandoned or context.children.closing:
                return True
            context = context.parent
        return False

    def is_cancelled(self) -> bool:
        """Whether this run, or one around it, has been told to stop."""
        run: OpenRun | None = self.run
        while run and not run.run.cancelled:
            run = run.outer
        return run is not None

    def check_alive(self) -> None:
        """Stop a thread or task that outlived its owner from starting anything new."""
        if self.has_ended():
            raise RunEndedError(
                "The run, agent or tool call that started this code has ended, so it can't use "
                "agents, models or new resources. Await the work before its owner returns."
            )

    def attributes(self) -> dict[str, Any]:
        """The trace attributes of every enclosing run and agent; inner ones win."""
        merged: dict[str, Any] = {}
        context: Context | None = self
        while context:
            if context.draft and context.draft.attributes:
                merged = context.draft.attributes | merged
            if context.opens_run:
                merged = context.run.span.trace.attributes | merged
            context = context.parent
        return merged


current: ContextVar[Context | None] = ContextVar("rejelly_context", default=None)

# The context of each generation that is running, by its id.
generations: dict[int, Context] = {}
after_fork(generations.clear)

# A tool's fingerprint covers what these give, so they don't make it run again in a replay.
_READING_HOOKS = frozenset({"expect_scope", "expect_resource"})


def in_run(hook: str) -> Context:
    """The context for a hook that works in an agent, and directly under `run_with` too."""
    if (context := current.get()) is None:
        raise _outside(hook)
    context.used_hooks |= hook not in _READING_HOOKS
    return context


def in_agent(hook: str) -> tuple[Context, Invocation]:
    context = in_run(hook)
    if context.invocation is None:
        raise _outside(hook)
    return context, context.invocation


def open_draft(hook: str) -> Draft:
    """The draft, for a hook that shapes the prompt and so must come before it."""
    context = in_run(hook)
    if (draft := context.draft) is None:
        raise _outside(hook)
    if context.in_tool or draft.prompted:
        where = "inside a tool" if context.in_tool else "after the prompt"
        raise AfterPromptAgentError(
            f"{hook}() was called {where}, where it can have no effect. Call it before "
            "prompt_agent(), or `return reborn()` to start a new generation."
        )
    return draft


def _outside(hook: str) -> OutsideAgentError:
    return OutsideAgentError(
        f"{hook}() was called outside an agent. Use it in an %%agent cell, in a function under "
        "@create_agent, or in code that one of them calls."
    )

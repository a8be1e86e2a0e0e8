"""What a tool call did to the agents around it, so that a job can do the same without the tool."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import time_ns
from typing import Any

from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.runtime.context import Invocation
from rejelly_nb.core.runtime.memory import NEW
from rejelly_nb.core.values.json import copy_json


@dataclass(slots=True)
class Effects:
    """`agents` are those that outlive the call, innermost first.

    Each of `memory` is an agent's position among them, a key, its value, and when it was written.
    """

    agents: list[Invocation]
    memory: list[list[Any]] = field(default_factory=list)
    usage: list[UsageRecord] = field(default_factory=list)
    are_whole: bool = True

    @contextmanager
    def collected(self) -> Iterator[None]:
        token = _open.set((*_open.get(), self))
        try:
            yield
        finally:
            _open.reset(token)

    def position_of(self, invocation: Invocation) -> int | None:
        return next((n for n, agent in enumerate(self.agents) if agent is invocation), None)

    def write_again(self, memory: list[list[Any]]) -> None:
        """Concurrent calls may be served in another order than they wrote, so the latest wins."""
        for position, key, value, when in memory:
            invocation = self.agents[position]
            with invocation.lock:
                if when > invocation.memory_restored.get(key, 0):
                    invocation.memory_restored[key] = when
                    write_memory(invocation, key, copy_json(value))


_open: ContextVar[tuple[Effects, ...]] = ContextVar("rejelly_effects", default=())


def write_memory(invocation: Invocation, key: str, value: Any) -> None:
    invocation.memory_before.setdefault(key, invocation.memory.get(key, NEW))
    invocation.memory[key] = value
    for effects in _open.get():
        if (position := effects.position_of(invocation)) is not None:
            when = invocation.memory_written = max(time_ns(), invocation.memory_written + 1)
            effects.memory.append([position, key, value, when])


def note_usage(record: UsageRecord) -> None:
    for effects in _open.get():
        effects.usage.append(record)


def note_unrepeatable(owner: Invocation | None = None) -> None:
    """Only running the tool can do this again, such as a change to a resource of `owner`."""
    for effects in _open.get():
        if owner is None or effects.position_of(owner) is not None:
            effects.are_whole = False

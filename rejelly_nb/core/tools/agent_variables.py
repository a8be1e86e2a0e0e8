"""Noticing that a tool changed a local variable of an agent, which a replay makes anew."""

import inspect
from asyncio import Task
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from rejelly_nb.core.values.contents import Reader
from rejelly_nb.core.values.functions import innermost
from rejelly_nb.core.values.reach import (
    PLAIN,
    attributes_of,
    closure_of,
    globals_of,
    is_installed,
    wrapped_by,
)

_MAX_ITEMS = 1_000  # a larger value is compared by its identity and length


def state_of_locals(
    tool: Callable[..., Any],
    agents: Sequence[Callable[..., Any]],
    tasks: Iterable[Task[Any]],
    provided: Iterable[Any],
) -> list[object]:
    """Something to compare, for each variable of these agents that the tool closes over or holds.

    They are innermost first, and run in `tasks`. Globals and what is `provided` outlive them.
    """
    if isinstance(tool, FunctionType) and not tool.__closure__:
        return []
    functions = [each for each in map(innermost, agents) if isinstance(each, FunctionType)]
    codes = [function.__code__ for function in functions]
    values, bound = _reached_by(tool, codes)
    if bound:
        frames = (frame for frame in _frames_of(tasks) if frame.f_code in codes)
        held = {id(value) for frame in frames for value in frame.f_locals.values()}
        values += [value for value in bound if id(value) in held]
    if not values:
        return []
    lasting = {id(value) for value in provided}
    lasting |= {id(value) for function in functions for _, value in globals_of(function)}
    # An inner agent may close over a variable of an outer one.
    lasting |= {id(value) for function in functions[-1:] for _, value in closure_of(function)}
    return [
        _state_of(value) for value in values if type(value) in PLAIN or id(value) not in lasting
    ]


def _reached_by(tool: Callable[..., Any], agents: list[CodeType]) -> tuple[list[Any], list[Any]]:
    """The agents' variables that the tool or its helpers close over, and their bound values."""
    closed, bound, seen = list[Any](), list[Any](), set[int]()
    for value in (pending := list[Any]([tool])):
        if type(value) in PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            if is_installed(value.__module__):
                continue
            owners = [code for code in agents if value.__code__ in code.co_consts]
            for name, inner in closure_of(value):
                if any(name in code.co_cellvars for code in owners):
                    closed.append(inner)
                if callable(inner):
                    pending.append(inner)
        elif parts := wrapped_by(value):
            pending += parts
        else:
            bound += [value, *attributes_of(value).values()]
    return closed, [value for value in bound if type(value) not in PLAIN]


def _frames_of(tasks: Iterable[Task[Any]]) -> Iterator[FrameType]:
    """Those of the code that is running, and those in which the tasks wait."""
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
    for task in tasks:
        waiting: Any = task.get_coro()
        while frame := getattr(waiting, "cr_frame", None):
            yield frame
            waiting = waiting.cr_await


def _state_of(value: Any) -> object:
    if hasattr(type(value), "shape"):
        return id(value), value.shape
    length = len(value) if isinstance(value, list | dict | set) else None
    return id(value), length, Reader(_MAX_ITEMS).read(value).digest

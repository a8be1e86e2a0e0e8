"""The database connections that code on the event loop uses: agents, and their async tools.

Sync tools take turns on a connection, but async code may touch it after any `await`, where we can't
make it wait. So a sync tool that shares a connection with such code runs on the loop too, and not
in a thread. An agent that starts while a thread still has the connection waits for that thread.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakSet

from rejelly_nb.core.runtime.connection_queue import Lease
from rejelly_nb.core.runtime.connections import Search
from rejelly_nb.core.runtime.context import Context, current, generations
from rejelly_nb.core.tools.definition import Tool
from rejelly_nb.core.values.functions import innermost
from rejelly_nb.core.values.reach import PLAIN, closure_of, globals_of, words_in

MAX_GENERATIONS = 200
MAX_OF_ONE_AGENT = 8  # the rows of a job are alike, so its oldest stand for the rest

_sync_tools: WeakSet[CodeType] = WeakSet()


def is_used_on_the_loop(connections: frozenset[int], tool: Tool) -> bool:
    """Whether a running agent may use one of this sync tool's connections in its own code."""
    _note_sync_tools([tool])
    running = list(islice(generations.values(), MAX_GENERATIONS))
    return not connections.isdisjoint(_connections_in(filter(None, [current.get(), *running])))


async def wait_for_threads(generation: Context) -> None:
    """Let the sync tools finish that have a connection which this agent's own code uses."""
    if connections := _connections_in([generation]):
        await (lease := Lease(frozenset(connections))).acquire()
        lease.release()


def _connections_in(contexts: Iterable[Context]) -> set[int]:
    by_agent = defaultdict[int, list[Context]](list)
    for context in contexts:
        if context.invocation and context.draft:
            alike = by_agent[id(context.invocation.handler)]
            if len(alike) < MAX_OF_ONE_AGENT:
                alike.append(context)
                _note_sync_tools(list(context.draft.tools.values()))
    found: set[int] = set()
    for alike in by_agent.values():
        handler, *given = {id(v): v for context in alike for v in _own_code_of(context)}.values()
        found |= _OwnCode(handler).connections(given, alike)
    return found


def _own_code_of(context: Context) -> Iterator[Any]:
    """A generation's function and arguments, and the other functions that it runs on the loop."""
    assert context.invocation
    assert context.draft
    yield context.invocation.handler
    yield from (each for each in context.invocation.arguments.values() if type(each) not in PLAIN)
    yield from (*context.invocation.config.middleware, *context.draft.validators)
    for each in list(context.draft.tools.values()):
        yield from each.middleware
        if each.interface.is_async:
            yield each.handler


def _note_sync_tools(tools: Iterable[Tool]) -> None:
    for each in tools:
        if not each.interface.is_async and (code := _code_of(each)):
            _sync_tools.add(code)


def _code_of(value: Any) -> CodeType | None:
    if type(value) is Tool:
        value = value.handler
    elif type(value) not in (FunctionType, MethodType, partial):
        return None
    return getattr(innermost(value), "__code__", None)


class _OwnCode(Search):
    """Leaves out the sync tools that an agent only hands to us, and doesn't call itself."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__(handler)
        self._called: set[str] = set()
        self._left_out: list[tuple[CodeType, Any]] = []

    def _is_left_out(self, code: CodeType) -> bool:
        return code in _sync_tools and code.co_name not in self._called

    def _visit(self, value: Any) -> list[Any]:
        if (code := _code_of(value)) and self._is_left_out(code):
            self._seen[id(value)] = value
            self._left_out.append((code, value))
            return []
        return super()._visit(value)

    def _newly_named(self) -> Iterator[Any]:
        yield from super()._newly_named()
        for code, value in list(self._left_out):
            if not self._is_left_out(code):
                yield from self._inside(value)

    def _names_in(self, function: FunctionType) -> frozenset[str]:
        called = words_in(function.__code__).called
        self._called |= called
        for name, value in (*closure_of(function), *globals_of(function)):
            if name in called and (code := _code_of(value)):  # it may go by another name here
                self._called.add(code.co_name)
        return frozenset(self._own_names(function.__code__))

    def _own_names(self, code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in code.co_consts:
            if isinstance(inner, CodeType) and not self._is_left_out(inner):
                yield from self._own_names(inner)

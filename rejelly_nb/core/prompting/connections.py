"""Finding the database connections that a tool can reach, without running any of its code."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.runtime.context import Context
from rejelly_nb.core.tools.definition import Tool
from rejelly_nb.core.values.functions import innermost
from rejelly_nb.core.values.reach import (
    PLAIN,
    attributes_of,
    closure_of,
    defaults_of,
    globals_of,
    is_installed,
    named_attributes,
    words_in,
    wrapped_by,
)

MAX_ITEMS = 100
MAX_OBJECTS = 2_000
_MAX_NESTED = 8
# These methods mark a DB-API connection, a SQLAlchemy connection or session, and a cursor.
_SIGNS = (("cursor", "commit"), ("execute", "commit"), ("execute", "fetchone"))


def connections_of(
    handler: Callable[..., Any], arguments: Iterable[Any], context: Context | None
) -> frozenset[int]:
    """The ids of the connections that this call may use."""
    search = _Search(handler)
    search.explore([handler, *arguments])
    if context and "expect_resource" in search.names:
        resources = _resources_in(context)
        named = [value for key, value in resources.items() if key in search.texts]
        search.explore(named or resources.values())  # the key may be computed
    # DuckDB's functions share a default connection. Code that opens its own has no need of it.
    if search.uses_duckdb and "connect" not in search.names:
        search.found.add(id(sys.modules["duckdb"]))
    return frozenset(search.found)


def _resources_in(context: Context) -> dict[str, Any]:
    exposed: dict[str, Any] = {}
    invocation = context.invocation
    while invocation:
        if invocation.resources:
            held = list(invocation.resources.by_key.values())
            exposed = {each.key: each.value for each in held if each.exposed} | exposed
        invocation = invocation.parent
    return {**context.run.providers, **exposed}


class _Search:
    """Goes from a function to the values that it names, nearest first.

    Only the attributes that the code names are followed. So of the methods of one object, those
    that never touch its connection stay parallel.
    """

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler
        self.found: set[int] = set()
        self.names = {"__call__", "__enter__", "__getitem__"}  # code uses these without naming them
        self.texts: set[str] = set()
        self.uses_duckdb = False
        self._seen: dict[int, object] = {}
        self._owners: list[object] = []

    def explore(self, values: Iterable[Any]) -> None:
        level = list(values)
        while level and (room := MAX_OBJECTS - len(self._seen)) > 0:
            found = [inner for value in level[:room] for inner in self._visit(value)]
            # An object that was met earlier may have attributes that only later code names.
            for owner in self._owners:
                found += [value for _, value in named_attributes(owner, self.names)]
            level = [each for each in found if id(each) not in self._seen]

    def _visit(self, value: Any) -> list[Any]:
        if id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        if type(value) is str:
            self.texts.add(value)
        if type(value) in PLAIN:
            return []
        try:
            return list(self._inside(value))
        except Exception:  # an odd object must not fail the tool
            return []

    def _inside(self, value: Any) -> Iterable[Any]:
        kind: type = type(value)
        if kind is FunctionType:
            return self._read(value)
        if (parts := wrapped_by(value)) is not None:
            return parts
        if is_connection(value):
            self.found.add(id(_connection_behind(value)))
            return ()
        if issubclass(kind, dict):
            return _worth_a_look(dict.values(value))
        if issubclass(kind, list | tuple):
            return _worth_a_look(value)
        if hasattr(kind, "cache_info"):  # `functools.cache`, which holds its function and results
            return gc.get_referents(value)
        if kind is Tool:
            return [value.handler]
        if issubclass(kind, Agent):  # its own tools take their turns when they are called
            return ()
        return self._open(value)

    def _read(self, function: FunctionType) -> Iterator[Any]:
        self.names.add(function.__name__)  # in case it was imported under another name
        yield from (value for _, value in closure_of(function))
        yield vars(function).get("__wrapped__")  # a LangChain tool's own function, for one
        if self._is_library(function.__module__):
            return
        yield from defaults_of(function)
        words = words_in(function.__code__)
        self.names |= words.names
        self.texts |= words.texts
        yield from (value for _, value in globals_of(function))
        if "duckdb" in words.names:  # it may be imported inside the function
            yield sys.modules.get("duckdb")

    def _open(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, ModuleType):
            self.uses_duckdb |= value.__name__ == "duckdb"
            if not self._is_library(value.__name__):
                self._owners.append(value)
            return ()
        self._owners.append(value)
        if issubclass(kind, type) or not self._is_library(kind.__module__):
            return ()
        # A library's code isn't read, so its object may use any connection that it holds.
        held = islice(attributes_of(value).values(), MAX_ITEMS)
        return [each for each in held if is_connection(each)]

    def _is_library(self, module: str | None) -> bool:
        """Whether the module is installed, and is not of the tool's own package."""
        if not module or not is_installed(module):
            return False
        own = getattr(innermost(self._handler), "__module__", None) or ""
        return module.partition(".")[0] != own.partition(".")[0]


def _worth_a_look(items: Iterable[Any]) -> list[Any]:
    """A container's connections and functions, and a few other items: most are only data."""
    objects = [each for each in list(islice(items, MAX_ITEMS)) if type(each) not in PLAIN]
    rest = objects[_MAX_NESTED:]
    return objects[:_MAX_NESTED] + [each for each in rest if callable(each) or is_connection(each)]


def is_connection(value: object) -> bool:
    """Whether it is a database connection, or a cursor of one."""
    kind: type = type(value)
    return _has_the_signs(kind)


@lru_cache(maxsize=1024)
def _has_the_signs(kind: type) -> bool:
    return any(all(hasattr(kind, name) for name in sign) for sign in _SIGNS)


def _connection_behind(value: Any) -> Any:
    """A cursor counts as its connection."""
    return value if hasattr(type(value), "commit") else getattr(value, "connection", value)

"""Finding the database connections that some code can reach, without running any of it."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from rejelly_nb.core.runtime.context import Context, lineage
from rejelly_nb.core.tools.definition import Tool
from rejelly_nb.core.values.contents import is_agent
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


class Search:
    """Goes from a function to the values that it names, nearest first.

    Only the attributes that the code names are followed. So of the methods of one object, those
    that never touch its connection stay parallel.
    """

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler
        self._found: set[int] = set()
        self._names = {"__call__", "__enter__", "__getitem__"}  # code uses these unnamed
        self._texts: set[str] = set()
        self._uses_duckdb = False
        self._seen: dict[int, object] = {}
        self._owners: list[object] = []

    def connections(self, given: Iterable[Any], contexts: Iterable[Context]) -> frozenset[int]:
        """The ids of those that the function may use, if it gets these values in these contexts."""
        self._explore([self._handler, *given])
        if "expect_resource" in self._names:
            for resources in map(_resources_in, contexts):
                named = [value for key, value in resources.items() if key in self._texts]
                self._explore(named or resources.values())  # the key may be computed
        # DuckDB's functions share a default connection. Code that opens its own has no need of it.
        if self._uses_duckdb and "connect" not in self._names:
            self._found.add(id(sys.modules["duckdb"]))
        return frozenset(self._found)

    def _explore(self, values: Iterable[Any]) -> None:
        level = list(values)
        while level and (room := MAX_OBJECTS - len(self._seen)) > 0:
            found = [inner for value in level[:room] for inner in self._visit(value)]
            level = [each for each in (*found, *self._newly_named()) if id(each) not in self._seen]

    def _newly_named(self) -> Iterator[Any]:
        """An object that was met earlier may have attributes that only later code names."""
        for owner in self._owners:
            yield from (value for _, value in named_attributes(owner, self._names))

    def _visit(self, value: Any) -> list[Any]:
        if id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        if type(value) is str:
            self._texts.add(value)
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
            self._found.add(id(_connection_behind(value)))
            return ()
        if issubclass(kind, dict):
            return _worth_a_look(dict.values(value))
        if issubclass(kind, list | tuple):
            return _worth_a_look(value)
        if hasattr(kind, "cache_info"):  # `functools.cache`, which holds its function and results
            return gc.get_referents(value)
        if kind is Tool:
            return [value.handler]
        if is_agent(value):  # it and its tools take their own turns when they are called
            return ()
        return self._open(value)

    def _read(self, function: FunctionType) -> Iterator[Any]:
        self._names.add(function.__name__)  # in case it was imported under another name
        yield from (value for _, value in closure_of(function))
        yield vars(function).get("__wrapped__")  # a LangChain tool's own function, for one
        if self._is_library(function.__module__):
            return
        yield from defaults_of(function)
        names = self._names_in(function)
        self._names |= names
        self._texts |= words_in(function.__code__).texts
        yield from (value for name, value in globals_of(function) if name in names)
        if "duckdb" in names:  # it may be imported inside the function
            yield sys.modules.get("duckdb")

    def _names_in(self, function: FunctionType) -> frozenset[str]:
        return words_in(function.__code__).names

    def _open(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, ModuleType):
            self._uses_duckdb |= value.__name__ == "duckdb"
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


def _resources_in(context: Context) -> dict[str, Any]:
    exposed: dict[str, Any] = {}
    for invocation in lineage(context.invocation):
        if invocation.resources:
            held = list(invocation.resources.by_key.values())
            exposed = {each.key: each.value for each in held if each.exposed} | exposed
    return {**context.run.providers, **exposed}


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

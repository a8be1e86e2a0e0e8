"""A digest of any value's whole content, which is the same in every process."""

import marshal
import math
import pickle
import re
from array import array
from collections import OrderedDict, deque
from collections.abc import Container
from enum import Enum
from functools import cached_property, partial
from io import BytesIO
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel
from xxhash import xxh3_64

from rejelly_nb.core.values.arrays import array_contents
from rejelly_nb.core.values.functions import digest_code
from rejelly_nb.core.values.reach import (
    PLAIN,
    attributes_of,
    is_installed,
    named_attributes,
    wrapped_by,
)

UNREAD = "unread"
"""The digest of a value that is past the reader's limit."""

_BYTES_PER_ITEM = 1_000  # about as many as are hashed in the time that one Python object takes
_LARGE = 100
_MAX_KEPT = 256
_MAX_NESTING = 8
# The classes of these modules are values, and their `repr` is whole.
_SPELLED = frozenset(
    {"datetime", "decimal", "fractions", "uuid", "pathlib", "zoneinfo", "ipaddress", "yarl"}
)


class Content(NamedTuple):
    """`callables` are the functions and agents inside the value.

    The digest has their code, but not what they read, nor an agent's model.
    """

    digest: str
    callables: tuple[Any, ...] = ()


class _TooLargeError(Exception):
    pass


class Reader:
    """Reads values, each large one once. It gives up on one of more than `limit` items."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = self._room = limit
        self._kept: OrderedDict[int, tuple[Any, Content]] = OrderedDict()

    def read(self, value: Any) -> Content:
        if type(value) in PLAIN and (type(value) not in (str, bytes) or len(value) < _LARGE):
            return Content(xxh3_64(marshal.dumps(value, 2)).hexdigest())
        self._room = self._limit
        try:
            return self._read_once(value, ())
        except _TooLargeError:
            return Content(UNREAD)

    def _read_once(self, value: Any, above: tuple[int, ...]) -> Content:
        if id(value) in self._kept:
            self._kept.move_to_end(id(value))
            return self._kept[id(value)][1]
        content = self._walk(value, (*above, id(value)))
        self._kept[id(value)] = value, content
        if len(self._kept) > _MAX_KEPT:
            self._kept.popitem(last=False)
        return content

    def _walk(self, root: Any, above: tuple[int, ...]) -> Content:
        hasher, callables = xxh3_64(), list[Any]()
        seen: dict[int, tuple[int, Any]] = {}  # it holds each value, so that no id is used twice
        stack, may_nest = [root], len(above) < _MAX_NESTING and not hasattr(type(root), "shape")
        while stack:
            value = stack.pop()
            if (kind := type(value)) is memoryview:
                self._spend(value.nbytes / _BYTES_PER_ITEM)
                hasher.update(value if value.c_contiguous else value.tobytes())
            elif kind in PLAIN:
                hasher.update(marshal.dumps(value, 2))  # later versions tell equal objects apart
            elif id(value) in seen:
                hasher.update(b"again %d" % seen[id(value)][0])
            elif value is not root and id(value) in above:
                hasher.update(b"above")
            elif value is not root and may_nest and _is_large(value):
                content = self._read_once(value, above)
                hasher.update(content.digest.encode())
                callables += content.callables
            else:
                items = self._open(value)
                hasher.update(f"{kind.__name__} {len(items)}".encode())
                if kind is FunctionType or is_agent(value):
                    callables.append(value)
                if PLAIN.issuperset(map(type, items)):
                    hasher.update(_encoded(items))
                    continue
                # Whether equal tuples or columns are one object is not the user's choice.
                is_column = hasattr(kind, "shape") and is_installed(kind.__module__)
                if kind is not tuple and not is_column:
                    seen[id(value)] = len(seen), value
                stack += items
        return Content(hasher.hexdigest(), tuple(callables))

    def _open(self, value: Any) -> list[Any]:
        size = len(value) if type(value) in (dict, list, tuple, set) else 0
        self._spend(1 + size)
        try:
            return self._split(value)
        except Exception:  # an odd object must not fail the tool, so it counts by its type
            return []

    def _split(self, value: Any) -> list[Any]:
        """A subclass may add to a value's items, or leave some out."""
        return items_of(value)

    def _spend(self, items: float) -> None:
        self._room -= items
        if self._room < 0:
            raise _TooLargeError


def is_agent(value: Any) -> bool:
    """Its class is in a layer above this one, so it is known by name."""
    kind = type(value)
    return kind.__name__ == "Agent" and kind.__module__ == "rejelly_nb.core.agents.agent"


def _encoded(items: list[Any]) -> bytes:
    """Plain values as bytes. Pickle is slower to start, but quicker for many."""
    if len(items) < _LARGE:
        return marshal.dumps(items, 2)
    pickler = pickle.Pickler(written := BytesIO(), 5)
    pickler.fast = True  # it then has no memo, which would tell equal objects apart
    pickler.dump(items)
    return written.getvalue()


def _is_large(value: Any) -> bool:
    """Whether to keep its digest, as each row may wrap the same table in an object of its own."""
    kind: type = type(value)
    if kind in (dict, list, tuple, set, frozenset):
        return len(value) >= _LARGE
    return hasattr(kind, "shape")


def items_of(value: Any, omit: Container[str] = ()) -> list[Any]:
    """What a value is made of, but for the attributes named in `omit`."""
    kind: type = type(value)
    if kind is dict or kind is MappingProxyType:
        return [*value, *value.values()]
    if kind is list or kind is tuple:
        return list(value)
    if kind is FunctionType:
        is_library = is_installed(value.__globals__.get("__name__"))
        return [value.__qualname__ if is_library else digest_code(value.__code__)]
    if issubclass(kind, type):
        return _members_of(value, omit)
    if issubclass(kind, ModuleType):
        return [value.__name__]
    if (items := _as_data(value)) is not None:
        return items if is_installed(kind.__module__) else [kind, *items, *_state_of(value, omit)]
    if (items := _as_wrapper(value)) is not None:
        return items
    if not is_installed(kind.__module__) or issubclass(kind, BaseModel):
        return [kind, *_state_of(value, omit)]
    return _plain_attributes(value, omit)


def _as_data(value: Any) -> list[Any] | None:
    kind: type = type(value)
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    if issubclass(kind, list | tuple | deque):
        return list(value)
    if issubclass(kind, set | frozenset):
        if set(map(type, value)) in ({str}, {int}):
            return sorted(value)
        return sorted(Reader().read(each).digest for each in value)
    if issubclass(kind, Enum):
        return [value.name, value.value]
    if issubclass(kind, bytes | bytearray | array):
        return [bytes(value)]
    if issubclass(kind, BaseException):
        return list(value.args)
    if kind is re.Pattern:
        return [value.pattern, value.flags]
    if (items := array_contents(value)) is not None:
        return items
    if issubclass(kind, str):
        return [str.__str__(value)]
    is_value = issubclass(kind, int | float | complex | range | slice)
    if is_value or any(base.__module__.partition(".")[0] in _SPELLED for base in kind.__mro__):
        return [repr(value)]
    return None


def _as_wrapper(value: Any) -> list[Any] | None:
    kind: type = type(value)
    if hasattr(kind, "cache_info") or kind in (staticmethod, classmethod):
        return [value.__wrapped__]
    if kind is cached_property:
        return [value.func]
    if (items := wrapped_by(value)) is None:
        return None
    if issubclass(kind, partial):
        return [*items, *value.keywords]
    return [*items, getattr(value, "__name__", None)]


def _members_of(kind: type, omit: Container[str]) -> list[Any]:
    """A class of the user's counts by its methods and constants, and a library's by its name."""
    items: list[Any] = [kind.__name__]
    for base in kind.__mro__:
        if is_installed(base.__module__):
            continue
        for name, member in sorted(vars(base).items()):
            if name not in omit and _is_written_by_user(name, member):
                items += [name, member]
    return items


def _is_written_by_user(name: str, member: Any) -> bool:
    """Python, dataclasses and enums add members of their own, with names like `_x_`."""
    if type(member) is FunctionType and not name.startswith("__annotate"):
        return member.__code__.co_filename != "<string>" or not name.startswith("__")
    return not (name[0] == name[-1] == "_" or name.startswith("_abc_"))


def fields_of(value: Any, omit: Container[str] = ()) -> dict[str, Any]:
    slots = [
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    ]
    fields = {**dict(named_attributes(value, slots)), **attributes_of(value)}
    return {name: fields[name] for name in fields if name not in omit} if omit else fields


def _state_of(value: Any, omit: Container[str]) -> list[Any]:
    return [each for field in sorted(fields_of(value, omit).items()) for each in field]


def _plain_attributes(value: Any, omit: Container[str]) -> list[Any]:
    """A library's object counts by its public attributes, without the objects inside them."""
    if type(value).__module__.startswith("rejelly_nb.") and hasattr(value, "handler"):
        return [value.handler]  # a tool or an agent
    public = [field for field in sorted(fields_of(value, omit).items()) if field[0][0] != "_"]
    name = getattr(value, "__name__", None) if callable(value) else None
    return [name, *(each for field in public if _is_data(field[1]) for each in field)]


def _is_data(value: Any, depth: int = 0) -> bool:
    kind: type = type(value)
    if kind in PLAIN or kind is FunctionType or hasattr(kind, "shape"):
        return True
    if issubclass(kind, dict | list | tuple | set | frozenset):
        items = dict.values(value) if issubclass(kind, dict) else value
        return depth < _MAX_NESTING and all(_is_data(each, depth + 1) for each in items)
    return not is_installed(kind.__module__) or kind.__module__.partition(".")[0] in _SPELLED

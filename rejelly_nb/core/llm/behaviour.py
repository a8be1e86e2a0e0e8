"""A digest of what a model's middleware or a mock's script does: its code and what that reads."""

import dataclasses
import dis
import inspect
import pickle
import re
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import date, time, timedelta
from enum import Enum
from functools import lru_cache, partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from rejelly_nb.core import llm
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.core.llm.content import MAX_FRAME_CELLS
from rejelly_nb.core.values.convert import dataclass_fields
from rejelly_nb.core.values.functions import digest_of_code_alone
from rejelly_nb.core.values.json import digest, dumps, library_of
from rejelly_nb.core.values.recognise import is_secret
from rejelly_nb.errors import InvalidContentError

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(PurePath(__file__).parents[2]),
)
_SPELLED = (str, bytes, Number, Enum, PurePath, date, time, timedelta, range, type(None))
_MUTATORS = re.compile(
    "(append|extend|pop)(left)?|add|update|insert|remove|discard|clear|setdefault|popitem"
)
_MAX_DEPTH = 50
# A mock's function may name the mock, so a nested call must know what has been read.
_reader: ContextVar["_Reader | None"] = ContextVar("rejelly_behaviour_reader", default=None)


def behaviour_of(value: Any) -> str:
    """Secrets are left out, and so is what the code itself writes to, such as a log or a count."""
    token = _reader.set(reader := _reader.get() or _Reader())
    try:
        return digest(dumps(reader.read(value, 0)))[:16]
    finally:
        _reader.reset(token)


class _Reader:
    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def read(self, value: Any, depth: int, written: frozenset[str] = frozenset()) -> Any:
        """`written` has the paths in the value that code changes, such as `stats.calls`."""
        if isinstance(value, _SPELLED):
            return repr(value)
        if depth > _MAX_DEPTH or id(value) in self._seen:
            return None
        if isinstance(value, list | tuple | deque | set | frozenset):
            return self._items(value, depth + 1)
        self._seen[id(value)] = value
        if isinstance(value, ModelAdapter):
            return [value.fingerprint(), value.behaviour_digest()]
        if library_of(value) in ("numpy", "pandas", "polars", "pyarrow"):
            return _table(value)
        written |= _written_by(value)
        parts = [
            [self.read(name, depth + 1), self.read(part, depth + 1, _inside(written, name))]
            for name, part in _parts(value)
            if not (isinstance(name, str) and (name in written or is_secret(name, part)))
        ]
        return [type(value).__name__, parts]

    def _items(self, value: Any, depth: int) -> list[Any]:
        if isinstance(value, list | deque):
            self._seen[id(value)] = value
        items = [self.read(item, depth) for item in value]
        return sorted(items, key=dumps) if isinstance(value, set | frozenset) else items


def _inside(paths: frozenset[str], name: object) -> frozenset[str]:
    return frozenset(path.partition(".")[2] for path in paths if path.startswith(f"{name}."))


def _table(value: Any) -> str:
    """A large table's pickle is quicker to make than its JSON, though equal ones may differ."""
    with suppress(InvalidContentError):
        return digest(llm.data.Encoder(MAX_FRAME_CELLS).json(value).encode())
    with suppress(Exception):  # a cell may hold anything
        return digest(pickle.dumps(value))
    return type(value).__name__


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    """What a value is made of, by name. A library's object, such as a logger, has no parts."""
    if isinstance(value, Mapping):
        yield from list(value.items())
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, partial):
        code = getattr(value.func, "__code__", None)
        names = code.co_varnames[inspect.ismethod(value.func) : code.co_argcount] if code else ()
        yield from [(0, value.func), (1, value.args[len(names) :]), *value.keywords.items()]
        yield from zip(names, value.args, strict=False)
    elif inspect.ismethod(value):
        yield from enumerate([value.__func__, value.__self__])
    elif isinstance(value, type) or inspect.ismodule(value) or inspect.isbuiltin(value):
        yield 0, value.__name__
    elif isinstance(value, re.Pattern):
        yield value.pattern, value.flags
    elif isinstance(value, BaseException):
        yield 0, value.args
    elif isinstance(value, BaseModel):
        yield from value
    elif dataclasses.is_dataclass(value):
        yield from dataclass_fields(value).items()
    elif (methods := _own_methods(value)) or isinstance(value, SimpleNamespace):
        yield from [*enumerate(methods), *getattr(value, "__dict__", {}).items()]
    elif callable(value):  # such as an agent, or a cached function
        yield 0, inspect.getattr_static(value, "__wrapped__", None)
        attributes = getattr(value, "__dict__", {}).items()
        yield from (each for each in attributes if isinstance(each[1], _SPELLED))


def _function_parts(fn: FunctionType) -> Iterator[tuple[Any, Any]]:
    code = fn.__code__
    yield 0, digest_of_code_alone(code) if _is_users(fn) else fn.__qualname__
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(fn.__defaults__ or ()), strict=False)
    yield from (fn.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it has no value yet
            continue
    if _is_users(fn):
        yield from ((name, fn.__globals__.get(name)) for name in _names_in(code)[0])


def _is_users(fn: object) -> bool:
    if not isinstance(fn, FunctionType):
        return False
    file = fn.__code__.co_filename
    return not file.startswith((*_LIBRARIES, "<frozen"))


def _own_methods(value: Any) -> list[FunctionType]:
    members = (each for kind in type(value).__mro__ for each in vars(kind).values())
    return sorted(filter(_is_users, members), key=lambda method: method.__name__)


def _written_by(value: Any) -> frozenset[str]:
    if isinstance(value, partial):
        return _written_by(value.func)
    if inspect.ismethod(value):
        return _written_by(value.__func__)
    if isinstance(value, FunctionType):
        return _names_in(value.__code__)[1]
    # What `__init__` sets is the object's configuration, and not its state.
    methods = [each for each in _own_methods(value) if "init__" not in each.__name__]
    return frozenset().union(*(_inside(_written_by(each), "self") for each in methods))


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that the code reads, and the variables and attributes that it changes."""
    read: dict[str, None] = {}
    written: set[str] = set()
    # For each place where an expression such as `self.counts[key]` starts, the path that it names.
    named: dict[tuple[Any, ...], str] = {}
    last_local = "?"
    for step in dis.get_instructions(code):
        op, name, at = step.opname, step.argval, step.positions
        start = (at.lineno, at.col_offset) if at else ()
        path = named.get(start, last_local)
        if op.startswith("LOAD_FAST") and isinstance(name, tuple):  # from 3.13, two loads in one
            last_local = name[-1]
        is_mutator = op in ("LOAD_ATTR", "LOAD_METHOD") and _MUTATORS.fullmatch(name)
        if is_mutator or op in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            written.add(path)
        elif op == "STORE_ATTR":  # after `+=`, the path already ends in the name
            written.add(f"{path.removesuffix(f'.{name}')}.{name}")
        elif op == "STORE_GLOBAL" or (op == "STORE_DEREF" and name in code.co_freevars):
            written.add(name)
        elif isinstance(name, CodeType):
            read |= dict.fromkeys(_names_in(name)[0])
            written |= _names_in(name)[1]
        elif op.startswith("LOAD_") and op != "LOAD_CONST" and isinstance(name, str):
            named[start] = f"{path}.{name}" if op in ("LOAD_ATTR", "LOAD_METHOD") else name
            if op == "LOAD_GLOBAL":
                read[name] = None
    return tuple(read), frozenset(written)

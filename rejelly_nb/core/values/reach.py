"""What a function can reach, found without running any of its code."""

import dis
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
MUTATORS = re.compile(
    "(append|extend|pop)(left)?|add|update|insert|remove|discard|clear|setdefault|popitem"
    "|put(_nowait)?"
)
_ADDERS = frozenset({"append", "appendleft", "extend", "add"})


class Words(NamedTuple):
    """What some code names: all globals and attributes, and its string constants.

    `globals` are those that it loads. `read` has the outer variables that it does more than add to.
    `written` has the variables and attributes that it changes, as paths such as `self.calls`.
    `called` has the names in what it calls, such as `shop` and `query` in `shop.query()`.
    """

    names: frozenset[str]
    texts: frozenset[str]
    globals: tuple[str, ...]
    read: frozenset[str]
    written: frozenset[str]
    called: frozenset[str]


@lru_cache(maxsize=4096)
def words_in(code: CodeType) -> Words:
    inner = [words_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    texts = frozenset(each for each in code.co_consts if isinstance(each, str))
    loaded, read = set(), set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, following in pairwise(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded.add(step.argval)
        elif not (step.opname.startswith("LOAD") and step.opname.endswith("DEREF")):
            continue
        if following.opname not in ("LOAD_ATTR", "LOAD_METHOD") or following.argval not in _ADDERS:
            read.add(step.argval)
    return Words(
        frozenset(code.co_names).union(*(words.names for words in inner)),
        texts.union(*(words.texts for words in inner)),
        tuple(sorted(loaded.union(*(words.globals for words in inner)))),
        frozenset(read).union(*(words.read for words in inner)),
        frozenset(_written_in(steps, code.co_freevars)).union(*(words.written for words in inner)),
        frozenset(_called_in(steps)).union(*(words.called for words in inner)),
    )


def _start_of(step: dis.Instruction) -> tuple[Any, ...]:
    """Where the step's expression starts in the source."""
    return (step.positions.lineno, step.positions.col_offset) if step.positions else ()


def _called_in(steps: list[dis.Instruction]) -> Iterator[str]:
    calls = {_start_of(step) for step in steps if step.opname.startswith("CALL")}
    for step in steps:
        if _start_of(step) in calls and step.opname.startswith("LOAD"):
            yield str(step.argval)


def _written_in(steps: list[dis.Instruction], outer: tuple[str, ...]) -> Iterator[str]:
    # For each place where an expression such as `self.counts[key]` starts, the path that it names.
    named: dict[tuple[Any, ...], str] = {}
    last_local = "?"
    for step in steps:
        op, name, start = step.opname, step.argval, _start_of(step)
        path = named.get(start, last_local)
        if op.startswith("LOAD_FAST") and isinstance(name, tuple):  # from 3.13, two loads in one
            last_local = name[-1]
        is_attribute = op in ("LOAD_ATTR", "LOAD_METHOD")
        if (is_attribute and MUTATORS.fullmatch(name)) or op in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            yield path
        elif op == "STORE_ATTR":  # after `+=`, the path already ends in the name
            yield f"{path.removesuffix(f'.{name}')}.{name}"
        elif op == "STORE_GLOBAL" or (op == "STORE_DEREF" and name in outer):
            yield name
        elif op.startswith("LOAD_") and op != "LOAD_CONST" and isinstance(name, str):
            named[start] = f"{path}.{name}" if is_attribute else name


def closure_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents


def globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    namespace = function.__globals__
    names = words_in(function.__code__).globals
    return ((name, namespace[name]) for name in names if name in namespace)


def named_defaults_of(function: FunctionType) -> list[tuple[str, Any]]:
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
    return [*zip(names, values, strict=False), *(function.__kwdefaults__ or {}).items()]


def defaults_of(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def wrapped_by(value: Any) -> list[Any] | None:
    """What a partial, a bound method or the like is made of. None for any other value."""
    kind: type = type(value)
    if hasattr(kind, "__wrapped__"):  # a stand-in, such as `instrument` makes
        return [value.__wrapped__]
    if issubclass(kind, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if issubclass(kind, property):
        return [value.fget]
    if hasattr(kind, "__self__"):
        return [value.__self__, getattr(value, "__func__", None)]
    return None


def attributes_of(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def named_attributes(owner: Any, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """The attributes with these names, of an object and its classes. No property is run."""
    classes = owner.__mro__ if issubclass(type(owner), type) else type(owner).__mro__
    for namespace in (attributes_of(owner), *map(vars, classes[:-1])):
        for name, value in [(name, namespace.get(name)) for name in names if name in namespace]:
            if type(value) is not MemberDescriptorType:
                yield name, value
                continue
            with suppress(AttributeError, TypeError):  # the slot is empty, or `owner` is its class
                yield name, value.__get__(owner)


def members_named(
    module: ModuleType, names: list[str], seen: set[object]
) -> Iterator[tuple[ModuleType, str]]:
    """The members with these names, in a module of the user's and in the modules that it has."""
    if module in seen or is_installed(module.__name__):
        return
    seen.add(module)
    for name, value in named_attributes(module, names):
        if type(value) is ModuleType:
            yield from members_named(value, names, seen)
        else:
            yield module, name


@cache
def is_installed(module: str | None) -> bool:
    """Whether the module is a library's, rather than the user's own."""
    if not module or module == "__main__":
        return False
    if module.partition(".")[0] in ("rejelly_nb", *sys.stdlib_module_names):
        return True
    folders = [sysconfig.get_path("purelib"), *site.getsitepackages(), site.getusersitepackages()]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(tuple(each + os.sep for each in folders))

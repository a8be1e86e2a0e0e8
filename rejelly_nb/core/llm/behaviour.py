"""A digest of what a model's middleware or a mock's script does: its code and what that reads."""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import partial
from inspect import ismethod
from logging import Logger
from types import BuiltinMethodType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.core.values.contents import Reader, fields_of, is_agent, items_of
from rejelly_nb.core.values.reach import (
    MUTATORS,
    PLAIN,
    closure_of,
    globals_of,
    is_installed,
    members_named,
    named_defaults_of,
    words_in,
)
from rejelly_nb.core.values.recognise import is_secret

# A mock's function may name the mock, so a nested call must know which models are being read.
_open_models: ContextVar[tuple[int, ...]] = ContextVar("rejelly_open_models", default=())


def behaviour_of(value: Any) -> str:
    """Secrets are left out, and so is what the code itself writes to, such as a log or a count."""
    return _BehaviourReader().read(value).digest


class _BehaviourReader(Reader):
    """Also reads the variables of each function that it meets."""

    def __init__(self) -> None:
        super().__init__()
        # The paths in a value that code changes, such as `stats.calls`. Holding it keeps its id.
        self._written: dict[int, tuple[Any, set[str]]] = {}
        self._written_by_methods: dict[type, set[str]] = {}

    def _split(self, value: Any) -> list[Any]:
        kind: type = type(value)
        if kind is list or kind is tuple:
            return items_of(value)
        if kind in (set, frozenset) and not PLAIN.issuperset(map(type, value)):
            return sorted(value, key=lambda each: Reader().read(each).digest)
        if isinstance(value, ModelAdapter):
            return _identity_of(value)
        if is_agent(value):  # such as a judge that middleware calls
            config = value.config
            return [value.handler, config.model or config.default_model, *config.middleware]
        if _is_log(value):
            return []
        written = self._written_in(value)
        if kind is FunctionType:
            return [*items_of(value), *self._kept_of(_variables_of(value), written)]
        if issubclass(kind, partial):
            return [value.func, *self._kept_of(_arguments_of(value), written)]
        if issubclass(kind, Mapping):
            return self._kept_of(list(value.items()), written)
        self._note(kind, written)  # `self.log` may be an attribute of the class
        fields = _own_members(value) if issubclass(kind, type) else fields_of(value).items()
        if is_dataclass(kind) or kind is SimpleNamespace:  # a library's too, as in a mock's script
            return [kind, *self._kept_of(sorted(fields), written)]
        return items_of(value, {name for name, part in fields if self._omits(name, part, written)})

    def _kept_of(self, parts: Iterable[tuple[Any, Any]], written: set[str]) -> list[Any]:
        return [each for part in parts if not self._omits(*part, written) for each in part]

    def _omits(self, name: Any, part: Any, written: set[str]) -> bool:
        """Whether to leave the part out. It also notes what is written further inside the part."""
        if not isinstance(name, str):
            return False
        if written:
            self._note(part, _inside(written, name))
        return name in written or is_secret(name, part)

    def _note(self, value: Any, paths: set[str]) -> None:
        if paths:
            self._written.setdefault(id(value), (value, set()))[1].update(paths)

    def _written_in(self, value: Any) -> set[str]:
        if (kind := type(value)) not in self._written_by_methods:
            self._written_by_methods[kind] = _state_of(kind)
        _, by_others = self._written.get(id(value), (value, ()))
        return {*by_others, *self._written_by_methods[kind], *_written_by(value)}


def _identity_of(model: ModelAdapter) -> list[Any]:
    if id(model) in (above := _open_models.get()):
        return [model.fingerprint()]
    token = _open_models.set((*above, id(model)))
    try:
        return [model.fingerprint(), model.behaviour_digest()]
    finally:
        _open_models.reset(token)


def _is_log(value: Any) -> bool:
    """Whether it is a logger, or a method such as `lines.append`."""
    if type(value) is BuiltinMethodType:
        return bool(MUTATORS.fullmatch(value.__name__))
    return issubclass(type(value), Logger)


def _variables_of(function: FunctionType) -> list[tuple[str, Any]]:
    is_library = is_installed(function.__globals__.get("__name__"))
    outer = () if is_library else globals_of(function)
    variables = [*named_defaults_of(function), *closure_of(function), *outer]
    names = sorted(words_in(function.__code__).names)
    for alias, value in list(variables):
        if type(value) is ModuleType:
            members = members_named(value, names, set())
            variables += [(f"{alias}.{name}", vars(module).get(name)) for module, name in members]
    return variables


def _arguments_of(call: partial[Any]) -> list[tuple[Any, Any]]:
    """Each under its parameter's name, which tells whether it is a secret or is written to."""
    code = getattr(call.func, "__code__", None)
    names = code.co_varnames[ismethod(call.func) : code.co_argcount] if code else ()
    named = zip(names, call.args, strict=False)
    return [*named, *enumerate(call.args[len(names) :]), *call.keywords.items()]


def _written_by(value: Any) -> frozenset[str]:
    if issubclass(type(value), partial):
        return _written_by(value.func)
    if ismethod(value):
        return _written_by(value.__func__)
    return words_in(value.__code__).written if type(value) is FunctionType else frozenset()


def _own_members(kind: type) -> list[tuple[str, Any]]:
    bases = (base for base in kind.__mro__ if not is_installed(base.__module__))
    return [member for base in bases for member in vars(base).items()]


def _state_of(kind: type) -> set[str]:
    """The paths that the user's methods change. What `__init__` sets is configuration."""
    members = (each for name, each in _own_members(kind) if "init__" not in name)
    return _inside((path for member in members for path in _written_by(member)), "self")


def _inside(paths: Iterable[str], name: str) -> set[str]:
    return {path.partition(".")[2] for path in paths if path.startswith(f"{name}.")}

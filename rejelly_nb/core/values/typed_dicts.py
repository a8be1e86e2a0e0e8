"""Before Python 3.12, pydantic takes only the `TypedDict` of typing_extensions."""

import dataclasses
import operator
import sys
import typing
from contextlib import suppress
from functools import reduce
from types import GenericAlias, UnionType
from typing import Any

import typing_extensions

_HOOK = "__get_pydantic_core_schema__"
_NOT_COPIED = ("__dict__", "__weakref__", "__annotations__", _HOOK)


def with_usable_typed_dicts(annotation: Any) -> Any:
    """The same type, with a twin in place of each `typing.TypedDict` in it."""
    return annotation if sys.version_info >= (3, 12) else _replaced(annotation, {})


def _replaced(annotation: Any, twins: dict[type, type]) -> Any:
    if typing_extensions.is_typeddict(annotation):
        return twins.get(annotation) or _twin(annotation, twins)
    if typing.get_origin(annotation) is None:
        _hook_fields(annotation, set())
        return annotation
    given = getattr(annotation, "__args__", ())
    arguments = tuple(_replaced(argument, twins) for argument in given)
    if all(map(operator.is_, arguments, given)):
        return annotation
    if isinstance(annotation, UnionType):
        return reduce(operator.or_, arguments)
    if isinstance(annotation, GenericAlias):
        return GenericAlias(typing.get_origin(annotation), arguments)
    return annotation.copy_with(arguments)


def _twin(original: Any, twins: dict[type, type]) -> Any:
    try:
        fields = typing.get_type_hints(original, None, {original.__name__: original}, True)
    except NameError:  # pydantic may find the name, and otherwise says which is missing
        return original
    # The twin is made empty and then filled, as a field may refer back to it.
    twin = twins[original] = typing_extensions.TypedDict(original.__name__, {})  # type: ignore[operator]
    for name in vars(original).keys() - _NOT_COPIED:
        setattr(twin, name, vars(original)[name])
    twin.__annotations__ = {name: _replaced(field, twins) for name, field in fields.items()}
    return twin


def _hook_fields(annotation: Any, seen: set[type]) -> None:
    """Lead pydantic to the twin of each `typing.TypedDict` in a dataclass or a named tuple.

    These can't have twins themselves, as the answer must be of the user's own class.
    """
    for argument in typing.get_args(annotation):
        _hook_fields(argument, seen)
    if not isinstance(annotation, type) or annotation in seen:
        return
    seen.add(annotation)
    if typing.is_typeddict(annotation):
        setattr(annotation, _HOOK, staticmethod(_schema_of_twin))
    elif dataclasses.is_dataclass(annotation) or issubclass(annotation, tuple):
        with suppress(NameError):  # pydantic says which name is missing
            for field in typing.get_type_hints(annotation).values():
                _hook_fields(field, seen)


def _schema_of_twin(source: Any, handler: Any) -> Any:
    twin = _replaced(typing.get_origin(source) or source, {})
    arguments = typing.get_args(source)
    return handler.generate_schema(twin[arguments] if arguments else twin)

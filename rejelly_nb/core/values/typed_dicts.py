"""Before Python 3.12, pydantic takes only the `TypedDict` of typing_extensions."""

import operator
import sys
import typing
from functools import reduce
from types import GenericAlias, UnionType
from typing import Any

import typing_extensions

_NOT_COPIED = ("__dict__", "__weakref__", "__annotations__")


def with_usable_typed_dicts(annotation: Any) -> Any:
    """The same type, with a twin in place of each `typing.TypedDict` in it."""
    return annotation if sys.version_info >= (3, 12) else _replaced(annotation, {})


def _replaced(annotation: Any, twins: dict[type, type]) -> Any:
    if typing_extensions.is_typeddict(annotation):
        return twins.get(annotation) or _twin(annotation, twins)
    if typing.get_origin(annotation) is None:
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

"""Holding an `%%agent` cell to the type that its first line promises."""

import reprlib
from collections.abc import Callable, Mapping
from inspect import formatannotation, iscoroutine
from numbers import Integral, Number
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from typing_extensions import is_typeddict

from rejelly_nb.core.values.json import is_numpy_scalar
from rejelly_nb.errors import ReturnTypeError

_PROMISE = "_rejelly_returns"
_WIDER: dict[type, type] = {int: Integral, float: Number, complex: Number}


def promise(handler: Callable[..., Any]) -> None:
    """Have the handler's results checked against its return annotation."""
    setattr(handler, _PROMISE, handler.__annotations__.get("return"))


def check_return(name: str, handler: Callable[..., Any], value: Any) -> None:
    promised = getattr(handler, _PROMISE, None)
    if promised is None or _fits(value, promised):
        return
    spelled = formatannotation(promised).replace("__main__.", "")
    advice = (
        f"To get that type from the model, write `await prompt_agent({spelled})`."
        if isinstance(value, str)
        else "Convert the value, or change the type after `->`."
    )
    raise ReturnTypeError(
        f"{name} should return {spelled}, but returned {reprlib.repr(value)} "
        f"({type(value).__name__}). {advice}"
    )


def _fits(value: Any, annotation: Any) -> bool:
    """False only for a plain mismatch. Unlike pydantic, this runs no validator a second time."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if iscoroutine(value):  # a missing `await` has an error of its own
        return True
    if is_numpy_scalar(value) and (origin is Literal or annotation is bool):
        value = value.item()
    if origin is Annotated:
        return _fits(value, arguments[0])
    if origin in (Union, UnionType):
        return any(_fits(value, each) for each in arguments)
    if origin is Literal:
        return any((value == each) is True for each in arguments)
    if not _is_instance(value, origin or annotation):
        return False
    if isinstance(value, dict) and len(arguments) == 2:
        return _all_fit(value, arguments[0]) and _all_fit(value.values(), arguments[1])
    if isinstance(value, tuple) and origin is tuple and arguments and ... not in arguments:
        return len(value) == len(arguments) and all(map(_fits, value, arguments))
    if isinstance(value, list | tuple | set | frozenset) and arguments:
        return _all_fit(value, arguments[0])
    return True


def _all_fit(values: Any, annotation: Any) -> bool:
    return all(type(value) is annotation or _fits(value, annotation) for value in values)


def _is_instance(value: Any, kind: Any) -> bool:
    if is_typeddict(kind):
        return isinstance(value, Mapping)
    try:
        if isinstance(value, _WIDER.get(kind, kind)):
            return True
    except TypeError:  # it is no class, as with `Any`, a type variable or a quoted name
        return True
    # Running a cell again makes a new class of the same name.
    return any(each.__name__ == kind.__name__ for each in type(value).__mro__)

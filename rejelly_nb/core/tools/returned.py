"""What a function returned or raised, as JSON from which the same can be made again.

An entry has the `value`. Its `typed` is True if that is read as the function's declared return
type, or else may name the class to read it as.
"""

import json
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any, get_type_hints

from pydantic import TypeAdapter
from pydantic_core import from_json, to_jsonable_python

from rejelly_nb.core.values.functions import cached_by_spelling, innermost
from rejelly_nb.core.values.json import copy_json, dumps

_adapter = cached_by_spelling(TypeAdapter)
_NOT_FINITE = "not finite"  # JSON has no NaN or infinity, so an object with this key stands for one
_STAND_IN = re.compile(rb'\{"%b":"(NaN|-?Infinity)"\}' % _NOT_FINITE.encode())


def entry_for(function: Callable[..., Any], value: Any, shown: Any) -> dict[str, Any] | None:
    """The entry, if the value's preview is whole: as it is, or read as the declared type."""
    if _is_same(shown, value):
        return {"value": shown}
    entry = {"value": shown, "typed": True}
    again = restored(function, entry)
    with suppress(Exception):  # `==` may be anything
        if again and type(again[0]) is type(value) and again[0] == value:
            return entry
    return None


def whole_entry_for(function: Callable[..., Any], value: Any) -> dict[str, Any] | None:
    """The entry of a value of any size, if it has a form in JSON. This uses up its iterators."""
    with suppress(Exception):  # a user's serializer, `==` or `repr` may raise anything
        text = json.dumps(to_jsonable_python(value, by_alias=False))
        plain = json.loads(text, parse_constant=lambda name: {_NOT_FINITE: name})
        has_nan = b"NaN" in _STAND_IN.findall(dumps(plain))  # then nothing equals the value
        for typed in (False, True, f"{type(value).__module__}:{type(value).__qualname__}"):
            again = restored(function, entry := {"value": plain, "typed": typed})
            if again and repr(again[0]) == repr(value) and (has_nan or again[0] == value):
                return entry
    return None


def restored(function: Callable[..., Any], entry: dict[str, Any]) -> tuple[Any] | None:
    """The value in a tuple, since it may be None itself."""
    with suppress(Exception):  # the type is gone or was never declared, or the JSON doesn't fit it
        text = _STAND_IN.sub(rb"\1", dumps(entry["value"]))
        if not (typed := entry.get("typed")):
            return (from_json(text),)
        if typed is True:
            kind = get_type_hints(innermost(function))["return"]
        else:
            kind = _loaded_class(*typed.split(":"))
        return (_adapter(kind).validate_json(text, by_name=True),)
    return None


def entry_for_error(error: Exception) -> dict[str, Any] | None:
    """The entry, if the error's class makes the same error from its arguments."""
    kind = type(error)
    with suppress(Exception):  # its arguments may not be JSON
        entry = {"raised": [kind.__module__, kind.__qualname__, copy_json(list(error.args))]}
        again = restored_error(entry)
        if type(again) is kind and (str(again), vars(again)) == (str(error), vars(error)):
            return entry
    return None


def restored_error(entry: dict[str, Any]) -> Exception | None:
    with suppress(Exception):  # nothing was raised, or the class is gone
        module, name, arguments = entry["raised"]
        if issubclass(kind := _loaded_class(module, name), Exception):
            error: Exception = kind(*arguments)
            return error
    return None


def _loaded_class(module: str, name: str) -> Any:
    """Nothing is imported, as a store may come from someone else."""
    return attrgetter(name)(sys.modules[module])


def _is_same(shown: Any, value: Any) -> bool:
    if type(shown) is not type(value):
        return False
    if type(value) is dict:
        return list(shown) == list(value) and all(map(_is_same, shown.values(), value.values()))
    if type(value) is list:
        return len(shown) == len(value) and all(map(_is_same, shown, value))
    return bool(shown == value) and value not in (math.inf, -math.inf)

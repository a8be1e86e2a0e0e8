"""What `call_tool` returned or raised, as JSON from which the same can be made again."""

import math
import sys
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import TypeAdapter

from rejelly_nb.core.tools.definition import Tool
from rejelly_nb.core.values.functions import cached_by_spelling, innermost
from rejelly_nb.core.values.json import copy_json, dumps

_adapter = cached_by_spelling(TypeAdapter)


def entry_for(definition: Tool, value: Any, shown: Any) -> dict[str, Any] | None:
    """The entry, if the value's preview is whole: as it is, or read as the declared type."""
    if _is_same(shown, value):
        return {"value": shown}
    entry = {"value": shown, "typed": True}
    again = restored(definition, entry)
    with suppress(Exception):  # `==` may be anything
        if again and type(again[0]) is type(value) and again[0] == value:
            return entry
    return None


def restored(definition: Tool, entry: dict[str, Any]) -> tuple[Any] | None:
    """The value in a tuple, since it may be None itself."""
    with suppress(Exception):  # no type is declared, or the JSON doesn't fit it
        if not entry.get("typed"):
            return (copy_json(entry["value"]),)
        declared = get_type_hints(innermost(definition.handler))["return"]
        return (_adapter(declared).validate_json(dumps(entry["value"]), by_name=True),)
    return None


def entry_for_error(error: Exception) -> dict[str, Any] | None:
    """The entry, if the error's class makes the same error from its arguments."""
    kind = type(error)
    with suppress(Exception):  # its arguments may not be JSON
        entry = {"raised": [kind.__module__, kind.__name__, copy_json(list(error.args))]}
        again = restored_error(entry)
        if type(again) is kind and (str(again), vars(again)) == (str(error), vars(error)):
            return entry
    return None


def restored_error(entry: dict[str, Any]) -> Exception | None:
    with suppress(Exception):  # nothing was raised, or the class is gone
        module, name, arguments = entry["raised"]
        if issubclass(kind := getattr(sys.modules[module], name), Exception):
            error: Exception = kind(*arguments)
            return error
    return None


def _is_same(shown: Any, value: Any) -> bool:
    if type(shown) is not type(value):
        return False
    if type(value) is dict:
        return list(shown) == list(value) and all(map(_is_same, shown.values(), value.values()))
    if type(value) is list:
        return len(shown) == len(value) and all(map(_is_same, shown, value))
    return bool(shown == value) and value not in (math.inf, -math.inf)

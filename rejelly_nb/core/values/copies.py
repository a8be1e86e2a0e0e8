"""Copies of an agent's arguments, which the agent may go on to change."""

import copy
import math
from collections import deque
from types import SimpleNamespace
from typing import Any, TypeVar

from rejelly_nb.core.values.convert import dataclass_fields, is_dataclass_object
from rejelly_nb.core.values.json import SCALARS, is_pydantic_model, library_of

T = TypeVar("T")

_MAX_DEPTH = 100


def copy_data(value: T, most_values: float = math.inf) -> T:
    """Copy containers and records. Other objects, and all that is past the limit, are shared."""
    try:
        copied: T = _Copier(most_values).copy(value, 0)
    except Exception:  # an object that refuses to be copied must not fail the agent's call
        return value
    return copied


class _Copier:
    def __init__(self, room: float) -> None:
        self._room = room
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int) -> Any:
        if type(value) in SCALARS or depth > _MAX_DEPTH:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, list | deque | dict | set | tuple):
            if len(value) > self._room:
                return value
            self._room -= len(value)
            return self._container(value, depth + 1)
        if library_of(value) == "pandas" and hasattr(value, "iloc"):
            return value.copy(deep=value.size <= self._room)
        if not _is_record(value):
            return value
        record = self._copies[id(value)] = copy.copy(value)
        fields = vars(value) if hasattr(value, "__dict__") else dataclass_fields(value)
        for name, field in fields.items():
            object.__setattr__(record, name, self.copy(field, depth + 1))
        return record

    def _container(self, value: Any, depth: int) -> Any:
        if type(value) is tuple:
            return tuple(self.copy(item, depth) for item in value)
        if type(value).__module__ not in ("builtins", "collections"):  # it may not be plain data
            return value
        copied = self._copies[id(value)] = copy.copy(value)
        if isinstance(value, dict):
            for key, item in value.items():
                copied[key] = self.copy(item, depth)
        elif isinstance(value, list | deque):
            copied.clear()
            copied.extend(self.copy(item, depth) for item in value)
        return copied


def _is_record(value: Any) -> bool:
    if isinstance(value, SimpleNamespace) or is_pydantic_model(value) or is_dataclass_object(value):
        return True
    is_notebooks = all(kind.__module__ == "__main__" for kind in type(value).__mro__[:-1])
    return is_notebooks and hasattr(value, "__dict__") and not hasattr(value, "__del__")

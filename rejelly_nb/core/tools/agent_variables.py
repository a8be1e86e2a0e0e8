"""Noticing that a tool changed a local variable of its agent, which a replay makes anew."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from rejelly_nb.core.values.contents import Reader
from rejelly_nb.core.values.functions import innermost
from rejelly_nb.core.values.reach import closure_of

_MAX_ITEMS = 1_000  # a larger value is compared by its identity and length


def state_of_locals(agent: Callable[..., Any], tool: Callable[..., Any]) -> list[object]:
    """Something to compare, for each of the agent's variables that the tool closes over."""
    if not (isinstance(tool, FunctionType) and tool.__closure__):
        return []
    code = getattr(innermost(agent), "__code__", None)
    if code is None or tool.__code__ not in code.co_consts:
        return []
    return [_state_of(value) for name, value in closure_of(tool) if name in code.co_cellvars]


def _state_of(value: Any) -> object:
    if hasattr(type(value), "shape"):
        return id(value), value.shape
    length = len(value) if isinstance(value, list | dict | set) else None
    return id(value), length, Reader(_MAX_ITEMS).read(value).digest

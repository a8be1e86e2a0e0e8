"""Converting one DataFrame cell into an agent's argument, undoing pandas' type coercions."""

from collections.abc import Hashable
from functools import cache
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from rejelly_nb.core.agents.agent import Agent, typed_signature
from rejelly_nb.errors import JobInputError
from rejelly_nb.jobs.declared import converter_to, options_of
from rejelly_nb.jobs.spellings import read_digits, read_integer, read_whole

OMITTED: Any = object()
"""Stands for a missing cell whose parameter has a default."""

_adapter = cache(TypeAdapter[Any])


class Arguments(NamedTuple):
    """A row's arguments. The agent gets `typed`, and its stored replies are found by `plain`.

    So declaring a type for a parameter costs nothing where the request stays the same.
    """

    plain: dict[str, Any]
    typed: dict[str, Any]


class Reader:
    """Reads the cells of one column for one parameter."""

    def __init__(self, agent: Agent[..., Any], name: str, column: Hashable) -> None:
        self._agent_id, self._column = agent.id, column
        self._parameter = parameter = typed_signature(agent).parameters[name]
        self._options = options_of(parameter.annotation)
        kind, *others = [option for option in self._options if option is not NoneType] or [None]
        self._scalar = kind if not others and kind in (str, int, float, bool) else None
        self._converter = None if self._scalar else converter_to(parameter.annotation)
        self.converts = self._converter is not None

    def plain(self, cell: Any) -> Any:
        value = cell.item() if isinstance(cell, np.number | np.bool_ | np.str_) else cell
        is_blank = isinstance(value, str) and not value.strip()
        if not is_blank and pd.isna(value) is not True:
            return _convert(value, self._scalar, self._column) if self._scalar else value
        if self._parameter.default is not self._parameter.empty:
            return OMITTED
        if NoneType in self._options:
            return None
        raise JobInputError(
            f"{self._column!r} is missing in this row, and {self._agent_id} needs it."
        )

    def declared(self, value: Any) -> Any:
        """A value from `plain`, as the parameter's type."""
        try:
            return self._converter(value) if self._converter else value
        except ValueError as error:
            raise _unfit(self._column, value, error) from None


def _unfit(column: Hashable, value: Any, error: ValueError) -> JobInputError:
    return JobInputError(f"{column!r} is {value!r:.200} in this row, which {error}.")


def _convert(value: Any, kind: type, column: Hashable) -> Any:
    if type(value) is kind:
        return value
    if type(value) is float and value.is_integer() and kind in (str, int):
        try:
            value = read_whole(value)
        except ValueError as error:
            raise _unfit(column, value, error) from None
    if kind is str:
        return str(value) if isinstance(value, int | float) else value
    read = read_integer if kind is int else read_digits
    try:
        return _adapter(kind).validate_python(read(value) if isinstance(value, str) else value)
    except ValueError:
        raise JobInputError(
            f"{column!r} is {value!r:.60} in this row, which is no {kind.__name__}. Mend the "
            "value, or read the file with its decimal= and thousands= marks."
        ) from None

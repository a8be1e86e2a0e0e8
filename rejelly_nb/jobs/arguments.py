"""Converting one DataFrame cell into an agent's argument, undoing pandas' type coercions."""

import inspect
import re
import unicodedata
from collections.abc import Callable, Hashable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.errors import JobInputError

OMITTED: Any = object()
"""Stands for a missing cell whose parameter has a default."""

_EXACT_FLOATS = 2**53
# This doesn't match "1,250", since many countries read that comma as a decimal point.
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})")
_adapter = cache(TypeAdapter[Any])


def typed_signature(agent: Agent[..., Any]) -> inspect.Signature:
    """The agent's signature, with string annotations evaluated if that is possible."""
    try:
        return inspect.signature(agent.handler, eval_str=True)
    except (NameError, AttributeError):
        return agent.signature


def options_of(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def reader_of(agent: Agent[..., Any], name: str, column: Hashable) -> Callable[[Any], Any]:
    parameter = typed_signature(agent).parameters[name]
    options = options_of(parameter.annotation)
    kind, *others = [option for option in options if option is not NoneType] or [None]
    converts = not others and kind in (str, int, float, bool)

    def read(cell: Any) -> Any:
        value = cell.item() if isinstance(cell, np.number | np.bool_ | np.str_) else cell
        is_blank = isinstance(value, str) and not value.strip()
        if not is_blank and pd.isna(value) is not True:
            return _convert(value, kind, column) if converts else value
        if parameter.default is not parameter.empty:
            return OMITTED
        if NoneType in options:
            return None
        raise JobInputError(f"{column!r} is missing in this row, and {agent.id} needs it.")

    return read


def _convert(value: Any, kind: type, column: Hashable) -> Any:
    if type(value) is kind:
        return value
    if type(value) is float and value.is_integer() and kind in (str, int):
        # One blank cell makes floats of a column of whole numbers, and rounds the long ones.
        if abs(value) > _EXACT_FLOATS:
            raise JobInputError(
                f"{column!r} is {value!r}, a float that may have lost digits. "
                "Read the column with dtype=str."
            )
        value = int(value)
    if kind is str:
        return str(value) if isinstance(value, int | float) else value
    try:
        return _adapter(kind).validate_python(
            _plain_digits(value) if isinstance(value, str) else value
        )
    except ValidationError:
        raise JobInputError(
            f"{column!r} is {value!r:.60} in this row, which is no {kind.__name__}. Mend the "
            "value, or read the file with its decimal= and thousands= marks."
        ) from None


def _plain_digits(text: str) -> str:
    wide = (unicodedata.decomposition(char).startswith("<wide>") for char in text)
    text = (unicodedata.normalize("NFKC", text) if all(wide) else text).strip()
    return text.replace(",", "") if _GROUPED_NUMBER.fullmatch(text) else text

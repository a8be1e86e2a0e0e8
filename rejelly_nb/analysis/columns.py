"""Python values as columns that Parquet and CSV can hold."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from rejelly_nb.core.values.convert import to_plain
from rejelly_nb.core.values.json import clean_text, dumps
from rejelly_nb.core.values.wording import NANO_PER_USD

Dollars = TypeVar("Dollars", "pd.Series[float]", pd.DataFrame)

_DTYPES: dict[frozenset[type], Any] = {
    frozenset({bool}): "boolean",
    frozenset({int}): "Int64",
    frozenset({float}): "Float64",
    frozenset({int, float}): "Float64",
    frozenset({timedelta}): "timedelta64[us]",
    frozenset({date}): "datetime64[s]",
}


def text_column(values: Sequence[str | None]) -> Any:
    try:
        "".join(filter(None, values)).encode()  # this check is far quicker than cleaning each
    except UnicodeEncodeError:  # a lone surrogate, which no file can hold
        values = [value and clean_text(value) for value in values]
    return pd.array(values, dtype="string")


def time_column(seconds: Sequence[float | None]) -> Any:
    micros = (pd.Series(np.array(seconds, float)) * 1e6).round().astype("Int64")
    return pd.to_datetime(micros, unit="us", utc=True).dt.as_unit("us").array


def in_nano_usd(dollars: Dollars) -> Dollars:
    """Whole numbers, which add up exactly."""
    return (dollars * NANO_PER_USD).round()


def typed_column(values: Sequence[Any], if_empty: type = str) -> Any:
    """A column of the one type that the values share. Anything else becomes text or JSON."""
    kinds = frozenset(map(type, values)) - {type(None)} or frozenset({if_empty})
    if kinds == {str}:
        return text_column(values)
    try:
        zoned = {bool(value.tzinfo) for value in values if value} if kinds == {datetime} else None
        if zoned is not None and len(zoned) < 2:  # times with and without a zone are never mixed
            return pd.to_datetime(list(values), utc=any(zoned)).array
        if dtype := _DTYPES.get(kinds):
            return pd.array(list(values), dtype=dtype)
    except (OverflowError, TypeError, ValueError):  # a value doesn't fit the dtype, so use text
        pass
    return text_column([_as_text(to_plain(value)) for value in values])


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else dumps(value).decode()


def attribute_keys(attributes: Sequence[Mapping[str, Any]]) -> list[str]:
    return sorted(key for key in set().union(*attributes) if not key.startswith("rejelly."))


def attribute_columns(attributes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One `attr.<key>` column for each of the user's trace attributes."""
    keys = attribute_keys(attributes)
    return {f"attr.{key}": typed_column([each.get(key) for each in attributes]) for key in keys}

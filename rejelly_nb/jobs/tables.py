"""A job's data as pandas, whichever library it came from."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

import pandas as pd

from rejelly_nb.core.llm.tables import load_frame
from rejelly_nb.errors import JobInputError


def as_pandas(data: Iterable[Any]) -> "pd.DataFrame | pd.Series[Any]":
    if isinstance(data, pd.DataFrame | pd.Series):
        return data
    # Looked up on the class, since a lazy frame works out its columns when it is asked for them.
    if hasattr(type(data), "columns") or hasattr(type(data), "read_next_batch"):
        return _from_table(data)
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise JobInputError(
            f"data must be a DataFrame, a Series or a list of rows, not {data!r:.60}."
        )
    if hasattr(data, "columns"):  # iterating over a table would give its columns
        raise _unknown_table(data)
    return pd.Series(data.to_pylist() if hasattr(data, "to_pylist") else list(data), dtype=object)


def _from_table(data: Any) -> pd.DataFrame:
    if (frame := load_frame(data)) is None:
        if not hasattr(data, "__arrow_c_stream__"):
            raise _unknown_table(data)
        frame = import_module("narwhals").from_arrow(data, backend="pyarrow")
    # Python values, since `to_pandas` needs pyarrow, and makes floats of integers beside a null.
    columns = frame.to_dict(as_series=False)
    return pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in columns.items()})


def _unknown_table(data: object) -> JobInputError:
    return JobInputError(f"Convert this {type(data).__name__} to a pandas DataFrame first.")

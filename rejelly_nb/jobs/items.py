"""The items of a list or a Series as the rows of a table."""

import sqlite3
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import pandas as pd

from rejelly_nb.errors import JobInputError
from rejelly_nb.jobs.declared import takes_one_value


def spread(
    agent_id: str, items: "pd.Series[Any]", parameters: Mapping[str, Parameter], first: str
) -> pd.DataFrame | None:
    """Dicts give columns by name, and tuples in order. None if no item is a row of its own."""
    names, annotation = list(parameters), parameters[first].annotation
    required = [name for name, p in parameters.items() if p.default is p.empty]
    must_spread = len(required) > 1 or takes_one_value(annotation)
    may_spread = annotation is Parameter.empty and len(names) > 1
    sequences = (tuple, list) if must_spread else (tuple,) if may_spread else ()
    records: list[dict[Any, Any]] = []
    found = False
    for item in items:
        if (record := _by_name(item, required or [first], bool(sequences))) is not None:
            found = True
        elif isinstance(item, sequences) and len(item) <= len(names):
            record, found = dict(zip(names, item, strict=False)), True
        elif isinstance(item, sequences) and not must_spread:
            return None
        elif isinstance(item, sequences) or (len(required) > 1 and pd.isna(item) is not True):
            raise JobInputError(
                f"{agent_id} takes {', '.join(names)}, and {item!r:.60} doesn't fit that. "
                "Pass a DataFrame, or a list of dicts or tuples with a value for each."
            )
        else:
            record = {} if pd.isna(item) is True else {first: item}
        records.append(record)
    return pd.DataFrame(records, index=items.index, dtype=object) if found else None


def _by_name(item: Any, wanted: list[str], tuples_too: bool) -> dict[Any, Any] | None:
    if isinstance(item, Mapping) or (tuples_too and isinstance(item, sqlite3.Row)):
        return dict(item)
    if tuples_too and set(wanted) <= set(getattr(item, "_fields", ())):
        return dict(zip(item._fields, item, strict=True))
    return None

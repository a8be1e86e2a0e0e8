"""Usage as a frame, with one row per model attempt or recorded tool usage."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from rejelly_nb.analysis.columns import attribute_columns, text_column, time_column
from rejelly_nb.analysis.sources import Source, batches_of
from rejelly_nb.core.budget.usage import (
    LONG_WRITES,
    NANO_PER_UNIT,
    PARTLY_PRICED,
    Costs,
    UsageRecord,
    long_writes_in,
    nano_usd,
    unconfirmed_in,
)
from rejelly_nb.core.values.wording import NANO_PER_USD
from rejelly_nb.store.ledger import row_ids
from rejelly_nb.store.spool import FIELDS, Batch


def usage_frame(source: Source | None = None, history: bool = False) -> pd.DataFrame:
    """Return one row per model attempt or recorded tool usage. An unknown cost is missing.

    `source` is a run, several, a `UsageStats` or a `map_agent` result. Without one, the frame has
    every run of this process, or with `history=True` all that the store has recorded.

        usage_frame().groupby("agent").cost_usd.sum()
    """
    records = _joined(batches_of(source, history))
    prompt, completion = _counts(records["prompt_tokens"]), _counts(records["completion_tokens"])
    cost = _dollars([None if costs is None else nano_usd(costs) for costs in records["costs"]])
    columns = {
        "time": time_column(records["time"]),
        "run_id": text_column(row_ids(records)),
        **{name: text_column(records[name]) for name in ("notebook", "job")},
        "cell": _ordinals(records["cell"]),
        **{name: text_column(records[name]) for name in ("agent", "path", "prompt_version")},
        **{name: _ordinals(records[name]) for name in ("generation", "turn")},
        **{name: text_column(records[name]) for name in ("type", "provider", "model", "tool")},
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        **{
            name: _counts(records[name])
            for name in ("cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
        },
        "quantity": np.array(records["quantity"], float),
        "unit": text_column(records["unit"]),
        "cost_usd": cost,
        "saved_usd": _dollars(records["saved_nano_usd"]),
        "unconfirmed_usd": _unconfirmed(records),
        "priced": np.array(
            [c is not None and PARTLY_PRICED not in c for c in records["costs"]], bool
        ),
        **{name: np.array(records[name], bool) for name in ("estimated", "reused")},
        **{name: text_column(records[name]) for name in ("status", "outcome")},
        **{name: np.array(records[name], float) for name in ("duration_s", "ttft_s")},
        **_long_writes(records),
        **_other_units(records["costs"]),
        **attribute_columns(records["attributes"]),
    }
    return pd.DataFrame(columns, copy=False)


def as_usage_frame(source: Source | None, history: bool = False) -> pd.DataFrame:
    """Return a usage frame as it is, with the user's filters. Build one from any other source."""
    if isinstance(source, pd.DataFrame) and "priced" in source and "run_status" not in source:
        return source
    return usage_frame(source, history)


def _joined(batches: Iterable[Batch]) -> Batch:
    records: dict[str, list[Any]] = {name: [] for name in FIELDS}
    for batch in batches:
        for name, values in records.items():
            values += batch[name]
    return records


def _counts(values: Sequence[int]) -> Any:
    return np.array(values, np.int64)


def _ordinals(values: Sequence[int | None]) -> Any:
    return pd.array(np.array(values, float), dtype="Int64")


def _dollars(nanos: Sequence[int | None]) -> Any:
    return np.array(nanos, float) / NANO_PER_USD


def _unconfirmed(records: Batch) -> Any:
    nanos = np.zeros(len(records["estimated"]))
    for row in np.flatnonzero(np.array(records["estimated"], bool)).tolist():
        record = cast(UsageRecord, {name: values[row] for name, values in records.items()})
        summed = (record["details"] or {}).get("unconfirmed")  # if it came from a `UsageStats`
        nanos[row] = unconfirmed_in(record).nano_usd if summed is None else summed
    return nanos / NANO_PER_USD


def _long_writes(records: Batch) -> dict[str, Any]:
    """A column that a frame has only if some call was cached for long."""
    written, details = records["cache_write_tokens"], records["details"]
    counts = np.zeros(len(written), np.int64)
    for row in np.flatnonzero(written).tolist():
        counts[row] = long_writes_in({"cache_write_tokens": written[row], "details": details[row]})
    return {LONG_WRITES: counts} if counts.any() else {}


def paid_tokens(usage: pd.DataFrame, column: str) -> "pd.Series[Any]":
    """A column of token counts, with 0 for the replies that were reused."""
    return usage[column].mask(usage["reused"].astype(bool), 0)


def _other_units(costs: Sequence[Costs | None]) -> dict[str, Any]:
    units = sorted(set().union(*filter(None, costs)) - {*NANO_PER_UNIT, PARTLY_PRICED})
    return {
        f"cost_{unit}": pd.array([None if c is None else c.get(unit, 0) for c in costs], "Int64")
        for unit in units
    }

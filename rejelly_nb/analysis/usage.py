"""Usage as a frame, with one row per model attempt or recorded tool usage."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, cast

import numpy as np
import pandas as pd

from rejelly_nb.analysis.columns import attribute_keys, text_column, time_column, typed_column
from rejelly_nb.analysis.given import completed, is_usage
from rejelly_nb.analysis.periods import Since, start_of, times_in
from rejelly_nb.analysis.sources import Source, batches_of, reads_stores, stored_batches
from rejelly_nb.analysis.sums import COUNT
from rejelly_nb.core.budget.usage import (
    LONG_WRITES,
    NANO_PER_UNIT,
    PARTLY_PRICED,
    REPEATED,
    RESENT,
    Costs,
    UsageRecord,
    nano_usd,
    unconfirmed_in,
)
from rejelly_nb.core.collector import rare_collections
from rejelly_nb.core.values.wording import NANO_PER_USD
from rejelly_nb.store.others import Stores
from rejelly_nb.store.spool import FIELDS, Batch, row_ids

_ROWS_AT_ONCE = 25_000


def usage_frame(
    source: Source | None = None,
    history: bool = False,
    *,
    since: Since | None = None,
    stores: Stores | None = None,
) -> pd.DataFrame:
    """Return one row per model attempt or recorded tool usage. An unknown cost is missing.

    `source` is a run, several, a `UsageStats`, or the result of `map_agent` or `compare`. Without
    one, the frame has every run of this process. With `history=True` or `since`, such as "7d", it
    reads the store instead, and with `stores`, which are paths or a glob, it reads those.

        usage_frame(since="7d").groupby("agent").cost_usd.sum()
    """
    start = start_of(since)
    if reads_stores(source, history, since, stores):
        return frame_of(stored_batches(start, stores), stores is not None)
    if isinstance(source, pd.DataFrame) and is_usage(source):
        usage = completed(source)
    else:
        usage = frame_of(batches_of(source))
    if since is None:
        return usage
    if (times := times_in(usage)).hasnans:
        raise ValueError("A UsageStats has no times for `since` to go by. Give the run itself.")
    return usage[times >= datetime.fromtimestamp(start, UTC)]


@rare_collections()
def frame_of(batches: Iterable[Batch], names_stores: bool = False) -> pd.DataFrame:
    """Build it in parts, since records take several times the memory of a frame."""
    parts, units, attributes = [], [], _Attributes()
    for records in in_parts(batches):
        parts.append(pd.DataFrame(_columns(records, names_stores), copy=False))
        units.append(pd.DataFrame(_other_units(records["costs"]), parts[-1].index))
        attributes.extend(records["attributes"])
    usage = pd.concat(parts, ignore_index=True)
    other = pd.concat(units, ignore_index=True).sort_index(axis=1)
    for place, (name, amounts) in enumerate(other.items(), list(usage).index("saved_usd")):
        usage.insert(place, name, amounts.fillna(0).mask(usage["cost_usd"].isna()))
    if not usage[LONG_WRITES].any():
        del usage[LONG_WRITES]
    return pd.concat([usage, pd.DataFrame(attributes.columns(), usage.index)], axis=1)


def _columns(records: Batch, names_stores: bool) -> dict[str, Any]:
    def texts(*names: str) -> dict[str, Any]:
        return {name: text_column(records.get(name, ())) for name in names}

    prompt, completion = _counts(records["prompt_tokens"]), _counts(records["completion_tokens"])
    costs = records["costs"]
    pairs = zip(records["type"], records["details"], strict=True)
    details: list[dict[str, Any]] = [
        each if each and type == "model" else {} for type, each in pairs
    ]
    return {
        "time": time_column(records["time"]),
        "run_id": text_column(row_ids(records)),
        **(texts("store") if names_stores else {}),
        **texts("notebook", "job"),
        "cell": _ordinals(records["cell"]),
        **texts("agent", "path", "prompt_version"),
        **{name: _ordinals(records[name]) for name in ("generation", "turn")},
        **texts("type", "provider", "model", "tool"),
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        **{
            name: _counts(records[name])
            for name in ("cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
        },
        "quantity": np.array(records["quantity"], float),
        **texts("unit"),
        "cost_usd": _dollars([None if each is None else nano_usd(each) for each in costs]),
        "saved_usd": _dollars(records["saved_nano_usd"]),
        "unconfirmed_usd": _unconfirmed(records),
        "priced": np.array([c is not None and PARTLY_PRICED not in c for c in costs], bool),
        **{name: np.array(records[name], bool) for name in ("estimated", "reused")},
        **texts("status", "outcome"),
        **{name: np.array(records[name], float) for name in ("duration_s", "ttft_s")},
        "tier": text_column([each.get("tier") for each in details]),
        **texts("request", "rates"),
        **{
            name: _counts([each.get(name, 0) for each in details])
            for name in (REPEATED, RESENT, LONG_WRITES)
        },
        **({COUNT: _counts(records[COUNT])} if COUNT in records else {}),
    }


def in_parts(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Fewer and larger batches. There is always one, if only an empty one."""
    records: dict[str, list[Any]] = {name: [] for name in FIELDS}
    for batch in batches:
        if len(records["time"]) >= _ROWS_AT_ONCE and batch["time"]:
            yield records
            records = {}
        for name, values in batch.items():
            records.setdefault(name, []).extend(values)
    yield records


class _Attributes:
    """A column's type depends on all its values, so these are gathered across the parts."""

    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = {}
        self._rows = 0

    def extend(self, attributes: Sequence[Mapping[str, Any]]) -> None:
        for key in set(attribute_keys(attributes)) - self._values.keys():
            self._values[key] = [None] * self._rows
        for key, values in self._values.items():
            values += [each.get(key) for each in attributes]
        self._rows += len(attributes)

    def columns(self) -> dict[str, Any]:
        return {f"attr.{key}": typed_column(self._values[key]) for key in sorted(self._values)}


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
        summed = (record["details"] or {}).get("unconfirmed")  # if it is a sum of records
        nanos[row] = unconfirmed_in(record).nano_usd if summed is None else summed
    return nanos / NANO_PER_USD


def requests_in(usage: pd.DataFrame) -> "pd.Series[int]":
    """How many requests to a model each row stands for, whether they were sent or reused."""
    return usage["quantity"].fillna(1).where(usage["type"].eq("model"), 0).astype("int64")


def paid_tokens(usage: pd.DataFrame, column: str) -> "pd.Series[Any]":
    """A column of token counts, with 0 for the replies that were reused."""
    return usage[column].mask(usage["reused"].astype(bool), 0)


def _other_units(costs: Sequence[Costs | None]) -> dict[str, Any]:
    units = sorted(set().union(*filter(None, costs)) - {*NANO_PER_UNIT, PARTLY_PRICED})
    return {
        f"cost_{unit}": pd.array([c.get(unit) if c else None for c in costs], "Int64")
        for unit in units
    }

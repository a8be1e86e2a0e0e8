"""Summing a stored ledger in SQL, so that its rows never reach Python."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from rejelly_nb.analysis.periods import PERIODS
from rejelly_nb.core.budget.usage import TOKEN_FIELDS
from rejelly_nb.store.history import History
from rejelly_nb.store.others import Stores, histories
from rejelly_nb.store.spool import FIELDS, Batch

COUNT = "records"  # how many records a row of sums stands for

_KEYS = {
    *("notebook", "job", "cell", "agent", "path", "prompt_version", "generation", "turn", "type"),
    *("provider", "model", "tool", "unit", "estimated", "reused", "status", "outcome", "request"),
}
_NEED_NO_SQL = {"store", "priced"}
# Nearly every cost is one amount of dollars, which is read far faster as text than as JSON.
_IS_PLAIN = """costs BETWEEN '{"nano_usd":' AND '{"nano_usd";' AND NOT instr(costs, ',')"""
_NANO_USD = (
    f"CASE WHEN {_IS_PLAIN} THEN CAST(substr(costs, 13) AS INTEGER)"
    " ELSE coalesce(json_extract(costs, '$.nano_usd'), 0)"
    " + coalesce(json_extract(costs, '$.micro_usd'), 0) * 1000 END"
)
_OTHER_COSTS = (
    f"CASE WHEN {_IS_PLAIN} THEN '{{}}' ELSE json_remove(costs, '$.nano_usd', '$.micro_usd') END"
)
_AT_MOST = "coalesce(json_extract(details, '$.at_most[0]'), 0)"
_SUMS = {
    COUNT: "count(*)",
    "quantity": "sum(coalesce(quantity, 1))",
    **{name: f"sum({name})" for name in (*TOKEN_FIELDS, "saved_nano_usd")},
    "nano_usd": f"sum({_NANO_USD})",
    "unconfirmed": f"sum(CASE WHEN estimated THEN max({_AT_MOST}, {_NANO_USD}) END)",
}


def can_sum_by(key: str) -> bool:
    """SQLite's paths have no way to spell some characters in an attribute's name."""
    if key.startswith("attr."):
        return key.isprintable() and not {'"', "\\"} & set(key)
    return key in _KEYS or key in PERIODS or key in _NEED_NO_SQL


def summed_batches(keys: Sequence[str], since: float, stores: Stores | None) -> Iterator[Batch]:
    """Records that each stand for many, which are alike in these keys and in what we count by."""
    with histories(stores) as found:
        for history in found:
            yield from map(history.named, _sums_of(history, keys, since))


def _sums_of(history: History, keys: Sequence[str], since: float) -> Iterator[Batch]:
    groups = {name: name for name in (*keys, "type", "reused", "estimated") if name in _KEYS}
    groups["costs"] = _OTHER_COSTS
    if PERIODS.keys() & keys:
        groups["time"] = "CAST(time / 86400 AS INTEGER) * 86400"
    names = [key.removeprefix("attr.") for key in keys if key.startswith("attr.")]
    paths = {f"path{n}": f'$."{name}"' for n, name in enumerate(names)}
    for name, path in zip(names, paths, strict=True):
        # With two paths the result is a JSON array, in which true doesn't become 1.
        groups[f"attr.{name}"] = f"json_extract(attributes, :{path}, :{path})"
    columns, places = groups | _SUMS, ", ".join(str(n + 1) for n in range(len(groups)))
    grouped = f"time >= :since GROUP BY {places}"
    for rows in history.select(", ".join(columns.values()), grouped, since=since, **paths):
        records = [_record_of(dict(zip(columns, row, strict=True)), names) for row in rows]
        yield {name: [record.get(name) for record in records] for name in (*FIELDS, COUNT)}


def _record_of(sums: dict[str, Any], attributes: Sequence[str]) -> dict[str, Any]:
    if (costs := from_json(sums["costs"])) is not None:
        costs = {unit: amount * sums[COUNT] for unit, amount in costs.items()}
        costs["nano_usd"] = sums["nano_usd"]
    values = {name: from_json(sums[f"attr.{name}"])[0] for name in attributes}
    return sums | {
        "costs": costs,
        "details": {"unconfirmed": sums["unconfirmed"]},
        "attributes": {name: value for name, value in values.items() if value is not None},
    }

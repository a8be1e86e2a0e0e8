"""Usage totals, grouped by columns of the usage frame."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from rejelly_nb.analysis.columns import in_nano_usd
from rejelly_nb.analysis.given import unit_columns
from rejelly_nb.analysis.periods import PERIODS, Since, period_of, start_of
from rejelly_nb.analysis.sources import Source, reads_stores
from rejelly_nb.analysis.sums import COUNT, can_sum_by, summed_batches
from rejelly_nb.analysis.usage import frame_of, paid_tokens, requests_in, usage_frame
from rejelly_nb.core.values.wording import NANO_PER_USD
from rejelly_nb.store.others import Stores

_TOKENS = ("prompt_tokens", "completion_tokens", "total_tokens")
_PARTS = ("cache_read_tokens", "cache_write_tokens", "reasoning_tokens")


def cost_summary(
    source: Source | None = None,
    by: str | Sequence[str] = "agent",
    history: bool = False,
    *,
    since: Since | None = None,
    stores: Stores | None = None,
) -> pd.DataFrame:
    """Return calls, tokens and cost for each group, the most expensive first.

    It takes what `usage_frame` takes, or a usage frame. `by` names its columns, or "day", "week"
    or "month". Where `partial` is true, `cost_usd` leaves out calls with no known price; if none
    has one, it is missing. Calls and tokens leave out reused replies.

        cost_summary(by=["week", "notebook"], since="30d")
    """
    _refuse_keys_as_source(source)
    keys = [by] if isinstance(by, str) else list(by)
    if reads_stores(source, history, since, stores) and all(map(can_sum_by, map(str, keys))):
        usage = frame_of(summed_batches(keys, start_of(since), stores), stores is not None)
        counts = usage.pop(COUNT) if COUNT in usage else None
    else:
        usage, counts = usage_frame(source, history, since=since, stores=stores), None
    if not keys:
        raise _not_columns(by, usage)
    summary = _totals(_amounts(usage, counts), [_key(usage, key) for key in keys])
    dearest_first = summary.sort_values("cost_usd", ascending=False, kind="stable")
    if keys[0] in PERIODS:
        return dearest_first.iloc[dearest_first.index.get_level_values(0).argsort(kind="stable")]
    return dearest_first


def _refuse_keys_as_source(source: object) -> None:
    first = source[0] if isinstance(source, list | tuple) and source else source
    if isinstance(first, str) and (can_sum_by(first) or first in usage_frame([])):
        raise ValueError(
            f"The first argument says whose usage to sum. To group it, write by={source!r}."
        )


def _key(usage: pd.DataFrame, key: str) -> "pd.Series[Any]":
    if key in usage:
        return usage[key]
    if key in PERIODS:
        return period_of(usage, key)
    if str(key).startswith("attr."):
        if usage.empty:
            return usage["agent"].rename(key)
        raise ValueError(
            f"by must name columns of usage_frame, and none of this usage has {key!r}. Set it "
            "with equip_trace_attr() or %config Rejelly.attributes."
        )
    raise _not_columns(key, usage)


def _not_columns(by: object, usage: pd.DataFrame) -> ValueError:
    names = ", ".join(map(str, [*PERIODS, *usage.columns]))
    return ValueError(f"by={by!r} must name columns of usage_frame, or a period: {names}.")


def _amounts(usage: pd.DataFrame, counts: "pd.Series[int] | None") -> pd.DataFrame:
    requests, reused = requests_in(usage), usage["reused"].astype(bool)
    replies = requests.where(usage["type"].eq("model"), 1 if counts is None else counts)
    dollars = [name for name in ("saved_usd", "unconfirmed_usd") if name in usage]
    return pd.DataFrame(
        {
            "calls": requests.mask(reused, 0),
            "reused": replies.where(reused, 0),
            **{name: paid_tokens(usage, name) for name in (*_TOKENS, *_PARTS)},
            "cost_usd": in_nano_usd(usage["cost_usd"]),
            **{name: usage[name] for name in unit_columns(usage)},
            **{name: in_nano_usd(usage[name]) for name in dollars},
            "partial": ~usage["priced"],
            "estimated": usage["estimated"],
        }
    )


def _totals(amounts: pd.DataFrame, keys: "list[pd.Series[Any]]") -> pd.DataFrame:
    groups = amounts.groupby(keys, dropna=False, observed=True)
    totals = groups.sum(min_count=1).astype({"partial": bool, "estimated": bool})
    totals[totals.columns.intersection(["cost_usd", "saved_usd", "unconfirmed_usd"])] /= (
        NANO_PER_USD
    )
    # If a group has unpriced calls and the rest cost 0, its cost is unknown rather than 0.
    totals["cost_usd"] = totals["cost_usd"].mask(totals["partial"] & totals["cost_usd"].eq(0))
    return totals

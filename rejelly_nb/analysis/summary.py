"""Usage totals, grouped by columns of the usage frame."""

from collections.abc import Sequence

import pandas as pd

from rejelly_nb.analysis.columns import in_nano_usd
from rejelly_nb.analysis.sources import Source
from rejelly_nb.analysis.usage import as_usage_frame, paid_tokens
from rejelly_nb.core.values.wording import NANO_PER_USD


def cost_summary(
    source: Source | None = None, by: str | Sequence[str] = "agent", history: bool = False
) -> pd.DataFrame:
    """Return calls, tokens and cost for each group, the most expensive first.

    `source` is as for `usage_frame`, or a usage frame, and `by` names its columns. Where `partial`
    is true, `cost_usd` leaves out calls with no known price; if none has one, it is missing.
    Calls and tokens leave out reused replies.

        cost_summary(by=["agent", "model"])
    """
    usage = as_usage_frame(source, history)
    keys = [by] if isinstance(by, str) else list(by)
    if not keys or not set(keys) <= set(usage.columns):
        raise ValueError(f"by={by!r} must name columns of usage_frame: {', '.join(usage.columns)}.")
    to_model = usage["type"].eq("model").astype(bool)
    costs = [name for name in usage.columns if name.startswith("cost_")]
    tokens = ("prompt_tokens", "completion_tokens", "total_tokens")
    dollars = [name for name in ("cost_usd", "saved_usd", "unconfirmed_usd") if name in usage]
    amounts = pd.DataFrame(
        {
            "calls": (usage["quantity"].fillna(1) * (to_model & ~usage["reused"])).astype("int64"),
            "reused": usage["reused"],
            **{name: paid_tokens(usage, name) for name in tokens},
            **{name: usage[name] for name in [*costs, *dollars]},
            "partial": ~usage["priced"],
            "estimated": usage["estimated"],
        }
    )
    amounts[dollars] = in_nano_usd(amounts[dollars])
    groups = amounts.groupby([usage[key] for key in keys], dropna=False, observed=True)
    summary = groups.sum(min_count=1).astype({"partial": bool, "estimated": bool})
    summary[dollars] /= NANO_PER_USD
    # If a group has unpriced calls and the rest cost 0, its cost is unknown rather than 0.
    summary["cost_usd"] = summary["cost_usd"].mask(summary["partial"] & summary["cost_usd"].eq(0))
    return summary.sort_values("cost_usd", ascending=False, kind="stable")

"""The cost report: where the money went, and where to save."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from os import PathLike
from typing import Any

import pandas as pd

from rejelly_nb.analysis.columns import in_nano_usd, text_column
from rejelly_nb.analysis.periods import Since, start_of, times_in
from rejelly_nb.analysis.report_view import view_of
from rejelly_nb.analysis.savings import ADVICE, Savings
from rejelly_nb.analysis.sources import Source, reads_stores, stored_batches, with_unstored
from rejelly_nb.analysis.token_costs import paid_rates, tokens_by_kind
from rejelly_nb.analysis.usage import frame_of, in_parts, paid_tokens, requests_in, usage_frame
from rejelly_nb.core.collector import rare_collections
from rejelly_nb.core.values.wording import NANO_PER_USD
from rejelly_nb.render.format import one_line
from rejelly_nb.render.page import render_view, save_page
from rejelly_nb.store.ledger import ledger
from rejelly_nb.store.others import Stores
from rejelly_nb.store.recorder import recorder

_NAMED_AGENTS = 3
_NO_AGENT = "no agent"


class CostReport:
    """Shows itself in a notebook, and as text with `print`.

    `savings` has the `cause`, `usd` and `advice` of each way to save, the dearest first. `spend`
    has a frame for each of "time", "notebook", "agent", "model" and "kind".
    """

    def __init__(self, parts: Iterable[pd.DataFrame], scope: str) -> None:
        sums = _sums_of(parts, savings := Savings())
        self.savings = _ranked(savings.by_agent())
        totals = sums.pop("totals").sum()
        self.cost_usd = float(totals["nano_usd"] / NANO_PER_USD)
        self.spend = {name: _in_dollars(frame, name) for name, frame in sums.items()}
        self._view = view_of(scope, totals, self.spend, self.savings)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the report as one HTML page, which has no script and fetches nothing."""
        save_page(path, "costs.html", self._view)

    def __repr__(self) -> str:
        return render_view("costs.txt", self._view)

    def _repr_html_(self) -> str:
        return render_view("costs.html", self._view)


def cost_report(
    source: Source | None = None, *, since: Since | None = None, stores: Stores | None = None
) -> CostReport:
    """Show spend over time and by notebook, agent, model and kind of token, and where to save.

    It takes what `usage_frame` takes, or a usage frame. With no source, it reads the store.

        cost_report(since="7d", stores="team/*").save("week.html")
    """
    start = start_of(since)
    period = ""
    if since is not None:
        period = f"since {datetime.fromtimestamp(start, UTC):%d %b %Y, %H:%M} UTC"
    if not reads_stores(source, True, since, stores):
        return CostReport([usage_frame(source, since=since)], period)
    batches = stored_batches(start, stores)
    if stores is None and ledger.count and not recorder.stores_every_run:
        batches = with_unstored(batches, start)
    # In parts, so that a ledger of any size fits in memory.
    return CostReport((frame_of([part], stores is not None) for part in in_parts(batches)), period)


@rare_collections()
def _sums_of(parts: Iterable[pd.DataFrame], savings: Savings) -> dict[str, pd.DataFrame]:
    gathered = defaultdict(list)
    for part in parts:
        usage = part.assign(time=times_in(part))
        usage = usage.sort_values("time", ignore_index=True, kind="stable")
        for name, sums in _sums_of_part(usage, savings).items():
            gathered[name].append(sums)
    return {name: pd.concat(sums).groupby(level=0).sum() for name, sums in gathered.items()}


def _sums_of_part(usage: pd.DataFrame, savings: Savings) -> dict[str, pd.DataFrame]:
    tokens = tokens_by_kind(usage).mul(~usage["reused"], axis=0)
    rates, keys = paid_rates(usage, tokens), _keys_of(usage)
    savings.add(usage, tokens, rates, keys["agent"])
    amounts = pd.DataFrame(
        {
            "nano_usd": in_nano_usd(usage["cost_usd"].fillna(0)),
            "tokens": paid_tokens(usage, "total_tokens"),
            "unpriced": ~usage["priced"],
        },
        dtype=float,
    )
    return {
        **{name: amounts.groupby(key).sum() for name, key in keys.items()},
        "kind": _by_kind(usage, tokens, tokens * rates),
        "totals": pd.DataFrame([amounts.assign(**_counts_of(usage)).sum()]),
    }


def _keys_of(usage: pd.DataFrame) -> "dict[str, pd.Series[Any]]":
    names = usage[usage.columns.intersection(["store", "notebook", "agent", "model", "tool"])]
    names = names.astype("string")
    return {
        "time": usage["time"].dt.floor("s"),
        **({"store": names["store"]} if "store" in names else {}),
        "notebook": names["notebook"].fillna("not known"),
        "agent": names["agent"].fillna(_NO_AGENT),
        "model": names["model"].fillna(names["tool"]),
    }


def _counts_of(usage: pd.DataFrame) -> dict[str, Any]:
    requests = requests_in(usage)
    return {
        "calls": requests.mask(usage["reused"], 0),
        "reused": requests.where(usage["reused"], 0),
        "saved_nano_usd": in_nano_usd(usage["saved_usd"]),
        "estimated": usage["estimated"],
        "older": requests.where(usage["outcome"].isna() & usage["time"].notna(), 0),
    }


def _by_kind(usage: pd.DataFrame, tokens: pd.DataFrame, dollars: pd.DataFrame) -> pd.DataFrame:
    """The tokens of a call whose cost can't be split still count under their kinds."""
    whole = usage["cost_usd"].where(dollars.sum(axis=1).eq(0), 0)
    is_tool = usage["type"].isin(["tool"])
    dollars = dollars.assign(**{"tools": whole * is_tool, "not split": whole * ~is_tool})
    kinds = pd.DataFrame({"nano_usd": dollars.sum() * NANO_PER_USD, "tokens": tokens.sum()})
    return kinds.fillna(0).assign(unpriced=0)


def _in_dollars(sums: pd.DataFrame, name: str) -> pd.DataFrame:
    if name == "kind":
        sums = sums[sums.any(axis=1)]
    spend = pd.DataFrame(
        {
            "cost_usd": sums["nano_usd"].round() / NANO_PER_USD,
            "tokens": sums["tokens"].astype("int64"),
            "partial": sums["unpriced"] > 0,
        }
    ).rename_axis(name)
    return spend if name == "time" else spend.sort_values(["cost_usd", "tokens"], ascending=False)


def _ranked(by_agent: pd.DataFrame) -> pd.DataFrame:
    usd = in_nano_usd(by_agent.sum().astype(float)) / NANO_PER_USD
    usd = usd[usd > 0].sort_values(ascending=False)
    advice = [f"{ADVICE[cause]} {_where(by_agent[cause])}" for cause in usd.index]
    return pd.DataFrame(
        {"cause": text_column(list(usd.index)), "usd": usd.array, "advice": text_column(advice)}
    )


def _where(usd: "pd.Series[float]") -> str:
    shares = (usd[usd > 0] / usd.sum()).nlargest(_NAMED_AGENTS)
    # In advice, backticks mark code.
    names = [one_line(name, 60).replace("`", "'") for name in shares.index]
    if shares.iloc[0] >= 0.99:
        return f"Found in {names[0]}."
    parts = (
        f"{name} ({share:.0%})" for name, share in zip(names, shares, strict=True) if share >= 0.01
    )
    return f"Found in {', '.join(parts) or 'many agents'}."

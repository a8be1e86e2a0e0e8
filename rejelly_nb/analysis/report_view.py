"""A cost report's figures as the words and bars that its templates lay out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from rejelly_nb.core.budget.usage import usd_to_nano
from rejelly_nb.core.values.wording import NANO_PER_USD, counted, format_usd
from rejelly_nb.render.format import one_line

_MOST_LINES = 8
_MOST_COLUMNS = 60
_HEADINGS = {
    "store": "Store",
    "notebook": "Notebook",
    "agent": "Agent",
    "model": "Model or tool",
    "kind": "Kind of token",
}
# Each step of the time axis: its name, its rule in pandas, its seconds and how to write its start.
_STEPS = (
    ("second", "s", 1, "%d %b, %H:%M:%S"),
    ("10 seconds", "10s", 10, "%d %b, %H:%M:%S"),
    ("minute", "min", 60, "%d %b, %H:%M"),
    ("10 minutes", "10min", 600, "%d %b, %H:%M"),
    ("hour", "h", 3_600, "%d %b, %H:%M"),
    ("day", "D", 86_400, "%d %b %Y"),
    ("week", "W-MON", 604_800, "%d %b %Y"),
    ("month", "MS", math.inf, "%b %Y"),
)


class Bar(NamedTuple):
    name: str
    percent: float  # of the largest bar beside it
    cost: str
    tokens: str


class Chart(NamedTuple):
    heading: str
    bars: list[Bar]
    highest: str = ""


class Saving(NamedTuple):
    cause: str
    cost: str
    share: str
    advice: str


@dataclass(slots=True)
class ReportView:
    scope: str
    cost: str
    counts: str
    over_time: Chart | None
    charts: list[Chart]
    savings: list[Saving]
    could_save: str
    notes: list[str]
    title: str = "Cost report"


def view_of(
    scope: str, totals: "pd.Series[float]", spend: Mapping[str, pd.DataFrame], savings: pd.DataFrame
) -> ReportView:
    usd = totals["nano_usd"] / NANO_PER_USD
    measure = "cost_usd" if usd else "tokens"  # free models are still worth comparing
    shown = [name for name in _HEADINGS if name in spend and len(spend[name])]
    if "store" in shown and len(spend["store"]) == 1:
        shown.remove("store")
    could_save = savings["usd"].sum()
    return ReportView(
        scope=scope.strip(),
        cost=_cost(usd, totals["unpriced"] > 0),
        counts=f"{counted(int(totals['calls']), 'call')} · {totals['tokens']:,.0f} tokens",
        over_time=_over_time(spend["time"], measure) if len(spend["time"]) else None,
        charts=[Chart(_HEADINGS[name], _bars(_top(spend[name]), measure)) for name in shown],
        savings=[
            Saving(cause.capitalize(), _cost(amount), _share(amount / usd), advice)
            for cause, amount, advice in savings.itertuples(index=False)
        ],
        could_save=f"up to {_cost(could_save)}, {_share(could_save / usd)}" if could_save else "",
        notes=list(_notes(totals)),
    )


def _cost(usd: float, partial: bool = False) -> str:
    amount = format_usd(usd_to_nano(usd))
    return (f"≥ {amount}" if usd else "unknown") if partial else amount


def _share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "<1%"


def _top(spend: pd.DataFrame) -> pd.DataFrame:
    if len(spend) <= _MOST_LINES:
        return spend
    top, rest = spend[: _MOST_LINES - 1], spend[_MOST_LINES - 1 :]
    return pd.concat([top, pd.DataFrame([rest.sum()], [f"{len(rest):,} others"])])


def _bars(spend: pd.DataFrame, measure: str) -> list[Bar]:
    percents = spend[measure] / (spend[measure].max() or 1) * 100
    columns = spend.index, percents, spend["cost_usd"], spend["tokens"], spend["partial"]
    return [
        Bar(one_line(name, 200), round(percent, 1), _cost(usd, partial), _short(tokens))
        for name, percent, usd, tokens, partial in zip(*columns, strict=True)
    ]


def _short(tokens: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if tokens >= size * 0.9995:
            return f"{tokens / size:.3g}{suffix}" if tokens < size * 999.5 else f"{tokens:,.0f}"
    return f"{tokens:.0f}" if tokens else ""


def _over_time(spend: pd.DataFrame, measure: str) -> Chart:
    span = (spend.index.max() - spend.index.min()).total_seconds()
    name, rule, _, spelling = next(step for step in _STEPS if span < step[2] * _MOST_COLUMNS)
    steps = spend.resample(rule, label="left", closed="left").sum()
    bars = _bars(steps.set_axis(pd.DatetimeIndex(steps.index).strftime(spelling)), measure)
    highest = max(bars, key=lambda bar: bar.percent)
    most = highest.cost if measure == "cost_usd" else f"{highest.tokens or 0} tokens"
    return Chart(f"Each {name}, in UTC", bars, most)


def _notes(totals: "pd.Series[float]") -> Iterator[str]:
    if unpriced := int(totals["unpriced"]):
        yield f"{counted(unpriced, 'call')} with no known price"
    if estimated := int(totals["estimated"]):
        yield f"{counted(estimated, 'call')} estimated"
    if reused := int(totals["reused"]):
        saved = int(totals["saved_nano_usd"])
        yield f"{counted(reused, 'call')} reused" + (
            f", saving {format_usd(saved)}" if saved else ""
        )
    if older := int(totals["older"]):
        yield f"{counted(older, 'call')} from an older version, in which few savings can be found"

"""Cost by agent and model, and over time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rejelly_nb.analysis.periods import Since, times_in
from rejelly_nb.analysis.plots.canvas import (
    COLORS,
    dollar_tick,
    footnote,
    label,
    new_figure,
    plotting,
    tidy,
)
from rejelly_nb.analysis.sources import Source
from rejelly_nb.analysis.usage import paid_tokens, usage_frame
from rejelly_nb.core.values.wording import counted
from rejelly_nb.store.others import Stores

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Tick = Callable[..., str]

_MAX_AGENTS = 12
_TIME_STEPS = 400
_LONGEST_IN_SECONDS = 120


def plot_costs(
    source: Source | None = None,
    history: bool = False,
    *,
    since: Since | None = None,
    stores: Stores | None = None,
) -> "Figure":
    """Draw cost by agent and model, and over time. If nothing cost dollars, draw tokens.

    It takes what `usage_frame` takes, or a usage frame.

        plot_costs().savefig("costs.png")
    """
    usage = usage_frame(source, history, since=since, stores=stores).reset_index(drop=True)
    if usage.empty:
        raise ValueError("There is no usage to plot. Run an agent, or try history=True.")
    in_dollars = bool(usage["cost_usd"].sum() > 0)
    amount = usage["cost_usd"].fillna(0) if in_dollars else paid_tokens(usage, "total_tokens")
    spender = usage["model"].astype("string").fillna(usage["tool"].astype("string"))
    spender = spender.where(amount > 0) if amount.any() else spender
    spend = pd.DataFrame(
        {
            "time": times_in(usage),
            "agent": _top(usage["agent"].astype("string").fillna("no agent"), amount, _MAX_AGENTS),
            "spender": _top(spender, amount, len(COLORS)),
            "amount": amount,
            "left_out": ~usage["priced"] & in_dollars,
        }
    )
    figure = new_figure(10, max(3.2, 1.7 + 0.3 * spend["agent"].nunique()))
    timed = bool(spend["time"].notna().all())
    panels = figure.subplots(1, 1 + timed, squeeze=False)[0]
    noun, tick = ("Cost", dollar_tick) if in_dollars else ("Tokens", _count_tick)
    _by_agent(panels[0], spend, noun, tick)
    if timed:
        _over_time(panels[1], spend, noun, tick)
    if unknown := int((~usage["priced"]).sum()):
        left_out = "Left out: " if in_dollars else "Shown in tokens, as there is no cost for "
        footnote(figure, f"{left_out}{counted(unknown, 'call')} with no known price.")
    return figure


def _top(names: "pd.Series[str]", amount: "pd.Series[float]", count: int) -> pd.Categorical:
    """The names ordered by amount, highest first. Any beyond `count` are merged as "N others"."""
    ranked = list(amount.groupby(names).sum().sort_values(ascending=False).index)
    if len(ranked) > count:
        ranked = [*ranked[: count - 1], rest := f"{len(ranked) - count + 1:,} others"]
        names = names.where(names.isin(ranked) | names.isna(), rest)
    return pd.Categorical(names, ranked)


def _count_tick(count: float, _: object = None) -> str:
    return f"{count:,.0f}"


def _by_agent(axes: "Axes", spend: pd.DataFrame, noun: str, tick: Tick) -> None:
    table = spend.pivot_table("amount", "agent", "spender", "sum", fill_value=0, observed=False)
    places, ends = np.arange(len(table)), np.zeros(len(table))
    stacks: list[Any] = []
    for (_, amounts), color in zip(table.items(), COLORS, strict=False):
        stacks.append(axes.barh(places, amounts, 0.62, left=ends, color=color))
        ends = ends + amounts.to_numpy()
    partial = spend.groupby("agent", observed=False)["left_out"].any()
    totals = [
        (f"≥ {tick(end)}" if end else "unknown") if gaps else tick(end)
        for end, gaps in zip(ends, partial, strict=True)
    ]
    axes.bar_label(stacks[-1], totals, padding=4, fontsize=9)
    axes.set_yticks(places, map(label, table.index))
    axes.set(xlim=(0, ends.max() * 1.25 or 1), ylim=(max(len(table), 3) - 0.4, -0.6))
    tidy(axes, f"{noun} by agent and model", "x")
    axes.set_xticks([])  # each bar is labelled with its total
    axes.spines["bottom"].set_visible(False)
    axes.tick_params("y", length=0)
    names = list(map(label, table.columns))
    axes.figure.legend(stacks, names, loc="outside right upper", frameon=False, fontsize=9)


def _over_time(axes: "Axes", spend: pd.DataFrame, noun: str, tick: Tick) -> None:
    start, span = spend["time"].min(), spend["time"].max() - spend["time"].min()
    seconds = (spend["time"] - start).dt.total_seconds()
    length = span.total_seconds() or 1
    edges = np.linspace(0, length * 1.03, _TIME_STEPS + 1)
    layers = [
        np.histogram(seconds[mine], edges, weights=spend["amount"][mine])[0].cumsum()
        for mine in (spend["spender"] == name for name in spend["spender"].cat.categories)
    ]
    if length <= _LONGEST_IN_SECONDS:
        axes.stackplot(edges[:-1], layers, colors=COLORS, linewidth=0)
        axes.set_xlabel("seconds", fontsize=9)
    else:
        dates, times = plotting("dates"), start + pd.to_timedelta(edges[:-1], "s")
        axes.stackplot(times, layers, colors=COLORS, linewidth=0)
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=6))
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, show_offset=False))
        axes.set_xlabel(f"from {start:%d %b %Y, %H:%M} UTC", fontsize=9)
    axes.margins(x=0)
    axes.yaxis.set_major_formatter(tick)
    axes.locator_params("y", nbins=5, steps=[1, 2, 5], integer=tick is _count_tick)
    tidy(axes, f"{noun} over time, cumulative", "y")

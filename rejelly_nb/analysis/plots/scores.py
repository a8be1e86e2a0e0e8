"""Score against cost."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rejelly_nb.analysis.plots.canvas import (
    COLORS,
    QUIET,
    dollar_tick,
    footnote,
    label,
    new_figure,
    plotting,
    png_of,
    tidy,
)
from rejelly_nb.render.names import fitted_names, short_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "osD^v"
_RATIO_FOR_LOG_SCALE = 20
_INCHES_APART = 0.07
_MOST_TICKS = 7


def plot_scores(table: pd.DataFrame) -> "Figure":
    names = pd.Index(fitted_names(short_names(list(table.index))))
    known = plottable(table)
    if not known.any():
        raise ValueError("There is nothing to plot: it takes a score=, and a model with a price.")
    figure = new_figure(7, 3.4)
    axes = figure.subplots()
    points = [_point(axes, table[known], number) for number in range(known.sum())]
    scale = _cost_scale(axes, table["cost_per_1k_usd"][known])
    axes.set_xlabel(f"cost per 1,000 rows{scale}", fontsize=9)
    tidy(axes, "Score against cost, with 95% intervals", "both")
    shown = [label(name, 60) for name in names[known]]
    figure.legend(points, shown, loc="outside right upper", frameon=False, fontsize=9)
    if not known.all():
        footnote(figure, f"Left out, with no score or no known price: {', '.join(names[~known])}.")
    return figure


def plottable(table: pd.DataFrame) -> Any:
    return table[["score", "cost_per_1k_usd"]].notna().all(axis=1).to_numpy()


def scores_png(table: pd.DataFrame) -> bytes:
    """The plot in grey on no background, so that it suits light and dark pages alike."""
    figure = plot_scores(table)
    figure.axes[0].tick_params(labelcolor=QUIET)
    for text in figure.findobj(plotting("text").Text):
        text.set(color=QUIET)
    return png_of(figure, transparent=True)


def _point(axes: "Axes", table: pd.DataFrame, number: int) -> Any:
    """Arms of much the same cost, as two prompts often are, stand side by side."""
    row, costs = table.iloc[number], table["cost_per_1k_usd"].to_numpy()
    cost, alike = costs[number], np.isclose(costs, costs[number], rtol=0.01, atol=0)
    shift = (alike[:number].sum() - (alike.sum() - 1) / 2) * _INCHES_APART
    aside = plotting("transforms").offset_copy(axes.transData, axes.figure, shift, units="inches")
    style: dict[str, Any] = {"color": COLORS[number % len(COLORS)], "transform": aside}
    axes.update_datalim([(cost, row.score_low), (cost, row.score_high)])
    axes.plot([cost, cost], [row.score_low, row.score_high], linewidth=2, alpha=0.45, **style)
    return axes.plot(cost, row.score, _MARKERS[number % len(_MARKERS)], markersize=7, **style)[0]


def _cost_scale(axes: "Axes", costs: "pd.Series[float]") -> str:
    """Set ticks that span the costs, and return what the axis must say about its scale."""
    least, most = costs[costs > 0].min(), costs.max()
    if is_log := most > least * _RATIO_FOR_LOG_SCALE:
        ticks = _log_ticks(least, most)
        # "symlog" is linear below its threshold, so that a cost of 0 still fits.
        axes.set_xscale(
            "symlog", linthresh=ticks[0] / (1 if costs.min() == 0 else 10), linscale=0.6
        )
        axes.set_xlim(-ticks[0] / 4 if costs.min() == 0 else ticks[0] / 1.15, ticks[-1] * 1.15)
        axes.set_xticks([0, *ticks] if costs.min() == 0 else ticks)
        axes.minorticks_off()
    elif most == 0:
        axes.set(xticks=[0], xlim=(-1, 1))
    else:
        ticks = plotting("ticker").MaxNLocator(5, steps=[1, 2, 5]).tick_values(0, most)
        axes.set_xticks(ticks)
        axes.set_xlim(-0.04 * ticks[-1], 1.04 * ticks[-1])
    axes.xaxis.set_major_formatter(dollar_tick)
    return " (log scale)" if is_log else ""


def _log_ticks(least: float, most: float) -> list[float]:
    """Round amounts, from the last that is at most `least` to the first that is at least `most`."""
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    for steps in ((1, 2, 5), (1, 3), (1,)):
        amounts = [step * 10.0**power for power in powers for step in steps]
        first = max((each for each in amounts if each <= least), default=amounts[0])
        last = min((each for each in amounts if each >= most), default=amounts[-1])
        if len(ticks := [each for each in amounts if first <= each <= last]) <= _MOST_TICKS:
            break
    return ticks

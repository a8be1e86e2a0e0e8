"""Score against cost."""

import math
from typing import TYPE_CHECKING, Any

import pandas as pd

from rejelly_nb.analysis.plots.canvas import COLORS, dollar_tick, footnote, label, new_figure, tidy

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "osD^v"
_RATIO_FOR_LOG_SCALE = 20


def plot_scores(table: pd.DataFrame) -> "Figure":
    names = _names(table)
    known = table[["score", "cost_per_1k_usd"]].notna().all(axis=1).to_numpy()
    if not known.any():
        raise ValueError("There is nothing to plot: it takes a score=, and a model with a price.")
    figure = new_figure(7, 3.4)
    axes = figure.subplots()
    points = [_point(axes, number, row) for number, row in enumerate(table[known].itertuples())]
    _cost_scale(axes, table["cost_per_1k_usd"][known])
    axes.set_xlabel("cost per 1,000 rows", fontsize=9)
    tidy(axes, "Score against cost, with 95% intervals", "both")
    shown = list(map(label, names[known]))
    figure.legend(points, shown, loc="outside right upper", frameon=False, fontsize=9)
    if not known.all():
        footnote(figure, f"Left out, with no score or no known price: {', '.join(names[~known])}.")
    return figure


def _names(table: pd.DataFrame) -> "pd.Index[str]":
    """Label each point by its agent, its model or both, whichever differ between points."""
    agents, models = (table.index.get_level_values(level) for level in ("agent", "model"))
    if agents.nunique() == 1:
        return models
    return agents if models.nunique() == 1 else agents + " · " + models


def _point(axes: "Axes", number: int, row: Any) -> Any:
    color, marker = COLORS[number % len(COLORS)], _MARKERS[number % len(_MARKERS)]
    axes.vlines(row.cost_per_1k_usd, row.score_low, row.score_high, color, linewidth=2, alpha=0.45)
    return axes.plot(row.cost_per_1k_usd, row.score, marker, color=color, markersize=7)[0]


def _cost_scale(axes: "Axes", costs: "pd.Series[float]") -> None:
    """Use a log scale if costs differ widely. It is "symlog", so that a cost of 0 still fits."""
    least, most = costs[costs > 0].min(), costs.max()
    if most > least * _RATIO_FOR_LOG_SCALE:
        threshold = 10.0 ** math.floor(math.log10(least))
        axes.set_xscale("symlog", linthresh=threshold, linscale=0.6)
        axes.set_xlim(-threshold / 4 if costs.min() == 0 else threshold * 0.8, most * 2)
    else:
        axes.set_xlim(-0.04 * (most or 1), (most or 1) * 1.12)
        axes.locator_params("x", nbins=5, steps=[1, 2, 5])
    axes.xaxis.set_major_formatter(dollar_tick)

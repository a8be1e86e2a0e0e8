"""The result of `compare`, and how it shows itself."""

import base64
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec
from math import isnan
from typing import TYPE_CHECKING, Any

import pandas as pd
from jinja2 import Template

from rejelly_nb.analysis.plots.canvas import dollars, png_of
from rejelly_nb.analysis.plots.scores import plot_scores
from rejelly_nb.render.format import duration, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOTHING = "–"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Comparison:
    """`table` has one row for each agent and model. `rows` has all their answers and scores."""

    table: pd.DataFrame
    rows: pd.DataFrame

    def plot(self) -> "Figure":
        """Draw each score, with its interval, against its cost."""
        return plot_scores(self.table)

    def __repr__(self) -> str:
        return printable(_formatted(self.table).to_string(index=False))

    def _repr_html_(self) -> str:
        plottable = self.table[["score", "cost_per_1k_usd"]].notna().all(axis=1).any()
        png = png_of(self.plot()) if plottable and find_spec("matplotlib") else b""
        source = files(__package__).joinpath("comparison.html").read_text("utf-8")
        page: Template = Template(source, autoescape=True)
        return page.render(table=_formatted(self.table), plot=base64.b64encode(png).decode())


def _formatted(table: pd.DataFrame) -> pd.DataFrame:
    """The table as text for display, without the columns that are empty."""
    formatted = pd.DataFrame(map(_formatted_row, table.reset_index().itertuples()))
    return formatted.loc[:, formatted.ne(_NOTHING).any()]


def _formatted_row(row: Any) -> dict[str, str]:
    score = f"{row.score:.2f} ({row.score_low:.2f} to {row.score_high:.2f})"
    return {
        "agent": row.agent,
        "model": row.model or _NOTHING,
        "score (95% interval)": _NOTHING if isnan(row.score) else score,
        "per 1,000 rows": "unknown" if isnan(row.cost_per_1k_usd) else dollars(row.cost_per_1k_usd),
        "median latency": _NOTHING if isnan(row.latency_p50_s) else duration(row.latency_p50_s),
        "rows": f"{row.rows:,}",
        "failed": f"{row.failed:,}",
        "not run": f"{row.not_run:,}" if row.not_run else _NOTHING,
        "models that ran": _NOTHING if row.models in ("", row.model) else row.models,
    }

"""The result of `compare`, and how it shows itself."""

import base64
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from os import PathLike
from typing import TYPE_CHECKING

import pandas as pd

from rejelly_nb.analysis.plots.scores import plot_scores, plottable, scores_png
from rejelly_nb.analysis.rows import index_texts, texts_of
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.core.values.wording import counted
from rejelly_nb.evaluation.arms import ArmName, Key, find_arm
from rejelly_nb.evaluation.mistakes import Confusion, confusion_in, mistakes_in
from rejelly_nb.evaluation.paired import differences
from rejelly_nb.render.comparison import ArmDetails, ComparisonView, Grid, comparison_view
from rejelly_nb.render.confusion import heat_map
from rejelly_nb.render.format import one_line, printable
from rejelly_nb.render.names import fitted_names, short_names
from rejelly_nb.render.page import render_view, save_page
from rejelly_nb.store.redact import privacy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SAVED_MISTAKES = 200
_SAVED_CHARS = 1_000


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Comparison:
    """`table` has one row for each arm, and `rows` all their answers and scores.

    An arm is named by its label in the table, or by its agent or model alone if only it has that.
    `id` is for `%trace ID --explore`. `run_ids` are those of all the rows and of their judges.
    """

    table: pd.DataFrame
    rows: pd.DataFrame
    caveats: Sequence[str]
    id: str
    run_ids: Sequence[str]
    _data: pd.DataFrame
    _private: Sequence[Hashable]  # the columns that no agent took, which a saved page leaves out

    def mistakes(self, arm: ArmName = None) -> pd.DataFrame:
        """The rows that an arm got wrong, worst first, with the data beside each answer."""
        self._need_scores("mistakes")
        return mistakes_in(self._rows_of(arm), self._data)

    def confusion(self, arm: ArmName = None, score: str | None = None) -> Confusion:
        """Count an arm's rows by label and answer. `score` picks one of several by its name."""
        labels = [name for name in self.rows.columns if name.startswith("run_label")]
        suffixes = [name.removeprefix("run_label") for name in labels]
        if not suffixes:
            raise ValueError(
                'A confusion takes a column of labels. Compare again with score="label", or with '
                'score={"mine": function, "field": "label"}. Stored replies cost nothing.'
            )
        if score is not None and f".{score}" not in suffixes:
            names = ", ".join(repr(suffix[1:]) for suffix in suffixes if suffix) or "none"
            raise ValueError(f"No column was given the name {score!r} in score. Named: {names}.")
        return confusion_in(self._rows_of(arm), suffixes[0] if score is None else f".{score}")

    def cheapest(self, within: float = 0.02, than: ArmName = None) -> Key:
        """The cheapest arm that is shown to score at most `within` below the first, or `than`.

        If no cheaper arm is shown to, it is that arm itself. More rows can show more.
        """
        if isinstance(within, bool) or not isinstance(within, Real) or not within >= 0:
            raise ValueError(f"within is a loss of score, 0 or more, such as 0.02, not {within!r}.")
        self._need_scores("cheapest")
        keys, costs = list(self.table.index), self.table["cost_per_1k_usd"].tolist()
        base = 0 if than is None else find_arm(keys, than)
        scores = self.rows["run_score"].to_numpy().reshape(len(keys), -1)
        others = [place for place in range(len(keys)) if place != base]
        found = zip(others, differences(scores[base], list(scores[others])), strict=True)
        good = [base, *(place for place, each in found if each.diff_low >= -within)]
        if len(good) > 1 and (unpriced := [keys[p] for p in good if pd.isna(costs[p])]):
            raise ValueError(
                f"The cost of {unpriced[0]!r} is unknown, so none can be called the cheapest. "
                "Give its model a price=, and compare again. Stored replies cost nothing."
            )
        key: Key = keys[min(good, key=costs.__getitem__)]
        return key

    def plot(self) -> "Figure":
        """Draw each score, with its interval, against its cost."""
        return plot_scores(self.table)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one `.html` page with no script: the view, and each arm's mistakes."""
        view = self._view()
        if self._is_scored:
            keys = list(self.table.index)
            view.arms = list(map(self._details, keys, fitted_names(short_names(keys))))
        save_page(path, "comparison.html", view)

    def __repr__(self) -> str:
        view = comparison_view(self.table, self.caveats)
        grid = pd.DataFrame(view.grid.lines, columns=view.grid.headings).to_string(index=False)
        verdicts = [f"{verdict.claim} {verdict.evidence}" for verdict in view.verdicts]
        return printable("\n".join([*verdicts, *self.caveats, grid]))

    def _repr_html_(self) -> str:
        view = self._view()
        which = self.id[:8] if privacy.keep_text else "RESULT"
        view.footnote = f"To look through the rows: %trace {which} --explore"
        return render_view("comparison.html", view)

    @property
    def _is_scored(self) -> bool:
        return bool(self.rows["run_score"].notna().any())

    def _need_scores(self, method: str) -> None:
        if not self._is_scored:
            raise ValueError(f'{method} needs scores, and no row has one. Give score="label".')

    def _rows_of(self, arm: ArmName) -> pd.DataFrame:
        place, size = find_arm(list(self.table.index), arm), len(self._data)
        return self.rows.iloc[place * size : (place + 1) * size]

    def _view(self) -> ComparisonView:
        view = comparison_view(self.table, self.caveats)
        if plottable(self.table).any() and find_spec("matplotlib"):
            view.plot = base64.b64encode(scores_png(self.table)).decode()
        return view

    def _details(self, key: Key, name: str) -> ArmDetails:
        rows, confusion = self._rows_of(key), None
        data = self._data.drop(columns=list(self._private))
        if "run_label" in rows:
            data = data.assign(run_label=rows["run_label"].array)
        mistakes = mistakes_in(rows, data).drop(columns="run_id")
        with suppress(ValueError):  # there are no labels, or too many
            confusion = heat_map(self.confusion(key))
        return ArmDetails(
            f"{name}: {counted(len(mistakes), 'mistake')}",
            confusion,
            _grid_of(mistakes.head(_SAVED_MISTAKES)),
            f"The first {_SAVED_MISTAKES} are shown." if len(mistakes) > _SAVED_MISTAKES else "",
        )


def _grid_of(frame: pd.DataFrame) -> Grid:
    columns = [("row", index_texts(frame.index))]
    columns += [(str(name).removeprefix("run_"), texts_of(each)) for name, each in frame.items()]
    filled = [(name, texts) for name, texts in columns if any(texts)]
    cells = ([_shown(name, text) for text in texts] for name, texts in filled)
    return Grid([name for name, _ in filled], list(map(list, zip(*cells, strict=True))), 0)


def _shown(column: str, text: str) -> str:
    """Without secrets, of which some are known only by the name of their column."""
    [masked] = scrub(preview({column: text})).values()
    return one_line(masked, _SAVED_CHARS)

"""A confusion as a heat map."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rejelly_nb.core.values.wording import counted
from rejelly_nb.render.names import fitted_names

if TYPE_CHECKING:
    import pandas as pd

_MOST_LABELS = 24
_LEVEL_CHARS = 70  # if the answers' names are longer than this in all, they stand upright
_RIGHT, _WRONG = "46,160,67", "229,72,77"


class Cell(NamedTuple):
    text: str
    colour: str


class Line(NamedTuple):
    label: str
    cells: list[Cell]
    share_right: str


@dataclass(frozen=True, slots=True)
class HeatMap:
    answers: list[str]
    lines: list[Line]
    upright: bool
    footnote: str


def heat_map(counts: "pd.DataFrame") -> HeatMap:
    """Right answers are green by their share of the label, and mistakes red by their number."""
    cells = {
        (label, answer): int(count)
        for label, row in zip(counts.index, counts.to_numpy(), strict=True)
        for answer, count in zip(counts.columns[row != 0], row[row != 0], strict=True)
    }
    wrong = {pair: count for pair, count in cells.items() if pair[0] != pair[1]}
    is_part = len(counts) > _MOST_LABELS
    shown = _most_confused(wrong) if is_part else {*counts.index, *counts}
    shown = shown or set(counts.index[:_MOST_LABELS])
    totals = counts.sum(axis=1)
    labels = [label for label in counts.index if label in shown and totals[label]]
    answers = [answer for answer in counts.columns if answer in shown]
    names = dict(zip(shown, fitted_names(map(str, shown)), strict=True))
    most_wrong = max(wrong.values(), default=1)

    def cell(label: Any, answer: Any) -> Cell:
        if not (count := cells.get((label, answer), 0)):
            return Cell("", "")
        hue, share = _WRONG, count / most_wrong
        if label == answer:
            hue, share = _RIGHT, count / totals[label] / 2
        return Cell(f"{count:,}", f"rgba({hue},{0.12 + 0.5 * share:.2f})")

    def line(label: Any) -> Line:
        right = cells.get((label, label), 0) / totals[label]
        return Line(names[label], [cell(label, answer) for answer in answers], f"{right:.0%}")

    headings = [names[answer] for answer in answers]
    footnote = f"The most confused of {counted(len(counts), 'label')}." if is_part else ""
    upright = sum(map(len, headings)) > _LEVEL_CHARS
    return HeatMap(headings, list(map(line, labels)), upright, footnote)


def _most_confused(wrong: dict[tuple[Any, Any], int]) -> set[Any]:
    shown: set[Any] = set()
    for pair in sorted(wrong, key=lambda pair: -wrong[pair]):
        if len(shown.union(pair)) <= _MOST_LABELS:
            shown.update(pair)
    return shown

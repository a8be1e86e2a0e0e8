"""A page of a job's rows, as text for its cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rejelly_nb.core.budget.usage import usd_to_nano
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.core.values.wording import counted, format_usd
from rejelly_nb.render.comparison import Grid
from rejelly_nb.render.format import one_line, printable
from rejelly_nb.render.jobs import why_never_ran
from rejelly_nb.render.page import render_view
from rejelly_nb.store.redact import privacy

_CELL_CHARS = 160
_USERS_TEXT = ("row", "input", "answer", "label")
_STATUSES = {"ok": "ok", "error": "failed", "over_budget": "over cap", "cancelled": "not run"}


class Cell(NamedTuple):
    column: str
    text: str
    tone: str = ""


class Entry(NamedTuple):
    place: int
    cells: list[Cell]


class Option(NamedTuple):
    id: str
    text: str
    is_chosen: bool


@dataclass(slots=True)
class RowsView:
    """`key` changes with the rows on show. `opened` is the place of the one whose trace shows."""

    headings: list[Option]
    descending: bool
    entries: list[Entry]
    filters: list[Option]
    arms: list[Option]
    position: str
    has_earlier: bool
    has_later: bool
    key: str
    opened: int | None
    instead_of_trace: str


def entries_of(lines: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> list[Entry]:
    return [Entry(line["place"], [_cell(line, name) for name in columns]) for line in lines]


def rows_still(
    lines: Sequence[Mapping[str, Any]], columns: Sequence[str], total: int
) -> dict[str, str]:
    columns = [name for name in columns if privacy.keep_text or name not in _USERS_TEXT]
    cells = [[cell.text for cell in entry.cells] for entry in entries_of(lines, columns)]
    footnote = f"{len(lines):,} of {counted(total, 'row')}. In a live notebook, this is a widget."
    view = {"grid": Grid(columns, cells, 0), "footnote": footnote}
    text = [" | ".join(one_line(cell, 40) for cell in line) for line in (columns, *cells)]
    return {
        "text/html": render_view("rows_still.html", view),
        "text/plain": printable("\n".join([*text, footnote])),
    }


def _cell(line: Mapping[str, Any], column: str) -> Cell:
    value, status = line[column], line["status"]
    match column:
        case "answer" if line["error"] and status == "error":
            return Cell(column, _text(line["error"]), "error")
        case "answer" | "score" if line["is_mistake"]:
            return Cell(column, _text(value), "error")
        case "status":
            tone = status if status in _STATUSES and status != "ok" else "quiet"
            return Cell(column, _STATUSES.get(status) or _text(status), tone)
        case "cost":
            return Cell(column, "unknown" if value is None else format_usd(usd_to_nano(value)))
    return Cell(column, _text(value))


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.4g}" if abs(value) < 1_000 else f"{value:,.0f}"
    return "" if value is None else one_line(scrub(str(value)), _CELL_CHARS)


def why_no_trace(line: Mapping[str, Any]) -> str:
    if line["run_id"]:
        return (
            "This row's trace is not in the store. Only the newest traces are kept, and those of "
            "a job with reuse=False end with their kernel."
        )
    return f"This row never ran. {why_never_ran(line['status'], line['error'])}"

"""The rows of a job or a comparison, as a widget."""

from contextlib import suppress
from threading import RLock, Thread
from typing import Any

import pandas as pd
import traitlets

from rejelly_nb.analysis.row_table import Choice, Places, RowTable
from rejelly_nb.core.values.wording import counted
from rejelly_nb.errors import RunNotFoundError
from rejelly_nb.render.bundles import live_html
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.page import render_live
from rejelly_nb.render.rows import Option, RowsView, entries_of, why_no_trace
from rejelly_nb.render.trace.view import RunGroup
from rejelly_nb.tracing.load import load_run
from rejelly_nb.widgets.base import HtmlWidget
from rejelly_nb.widgets.ticker import Ticker

_PAGE_ROWS = 50
_TRACE_ROWS = 300
_TRACE_CHARS = 50_000
_LARGEST_FIRST = ("cost",)


class RowsWidget(HtmlWidget):
    """A table of a result's rows to search, filter and sort, which opens each row's trace.

    RowsWidget(out)
    RowsWidget(comparison.rows)
    """

    query = traitlets.Unicode().tag(sync=True)

    def __init__(self, rows: pd.DataFrame, **kwargs: Any) -> None:
        self._lock, self._table = RLock(), RowTable(rows)
        self._choice, self._first = Choice(), 0
        self._selection: tuple[object, Places] | None = None
        self._opened: int | None = None
        self._trace: RunGroup | None = None
        self._unfolded: frozenset[str] = frozenset()
        self._is_closed = False
        self._table.read_more()
        super().__init__(self._act, **kwargs)
        self._draw()
        if self._table.unread:
            Thread(target=self._read_all, name="rejelly-rows", daemon=True).start()
            Ticker(self._follow_reading)

    def still(self) -> dict[str, str]:
        return self._table.still()

    def close(self) -> None:
        self._is_closed = True
        super().close()

    def _read_all(self) -> None:
        while self._table.unread and not self._is_closed:
            self._table.read_more()

    def _follow_reading(self) -> int | None:
        is_last = not self._table.unread
        sent = self._draw() if self._choice.needs_texts and not self._is_closed else 0
        return None if is_last or self._is_closed else sent

    @traitlets.observe("query")
    def _search(self, _change: object) -> None:
        with self._lock:
            self._choose(query=self.query)
            self._draw()

    def _act(self, message: dict[str, Any]) -> None:
        with self._lock:
            match message.get("action"), message.get("id"):
                case "only" | "arm" as option, str(name):
                    self._choose(**{option: name})
                case "sort", str(column) if column == self._choice.sort:
                    self._choose(descending=not self._choice.descending)
                case "sort", str(column):
                    self._choose(sort=column, descending=column in _LARGEST_FIRST)
                case "page", side:
                    self._first += _PAGE_ROWS if side == "later" else -_PAGE_ROWS
                case "row", str(place):
                    self._open(int(place) if place else None)
                case "open", str(key):
                    self._unfolded |= {key}
                case "close", str(key):
                    self._unfolded -= {key}
            self._draw()

    def _choose(self, **changes: Any) -> None:
        self._choice, self._first = self._choice._replace(**changes), 0

    def _open(self, place: int | None) -> None:
        self._opened, self._trace, self._unfolded = place, None, frozenset()
        if place is not None and (run_id := self._table.lines([place])[0]["run_id"]):
            with suppress(RunNotFoundError):
                self._trace = RunGroup([load_run(run_id)])

    def _draw(self) -> int:
        with self._lock:
            limits = Limits(_TRACE_ROWS, _TRACE_CHARS, 480, self._unfolded)
            trace = live_html(self._trace, limits) if self._trace else ""
            return self.show(render_live("rows.html", self._view(), trace))

    def _selected(self, unread: int) -> Places:
        """They are kept, so that turning a page or opening a row doesn't search and sort again."""
        state = self._choice, unread
        if not self._selection or self._selection[0] != state:
            self._selection = state, self._table.select(self._choice)
        return self._selection[1]

    def _view(self) -> RowsView:
        table, choice = self._table, self._choice
        unread = table.unread if choice.needs_texts else 0
        places = self._selected(unread)
        last_page = max(len(places) - 1, 0) // _PAGE_ROWS * _PAGE_ROWS
        self._first = first = min(max(self._first, 0), last_page)
        page = places[first : first + _PAGE_ROWS].tolist()
        position = f"{first + 1:,} to {first + len(page):,} of {counted(len(places), 'row')}"
        position = position if page else "No row matches"
        filters = {name: f"{name.title()} {rows.sum():,}" for name, rows in table.filters.items()}
        opened = [] if self._opened is None else table.lines([self._opened])
        return RowsView(
            headings=_options({name: name.title() for name in table.columns}, choice.sort),
            descending=choice.descending,
            entries=entries_of(table.lines(page), table.columns),
            filters=_options({"": "All"} | filters, choice.only),
            arms=_options({"": "All arms"} | {a: a for a in table.arms}, choice.arm)
            if len(table.arms) > 1
            else [],
            position=f"{position} so far, with {unread:,} still to read" if unread else position,
            has_earlier=first > 0,
            has_later=first < last_page,
            key=str(hash((choice, first))),
            opened=self._opened,
            instead_of_trace="".join(map(why_no_trace, opened)),
        )


def _options(texts: dict[str, str], chosen: str) -> list[Option]:
    return [Option(id, text, id == chosen) for id, text in texts.items()]

"""The kernel's side of the JupyterLab panel. labextension/src/protocol.ts gives the messages.

The comm has a fixed id and is never announced with `comm_open`, which a front end without the
extension would answer with an error; messages of an unknown comm, it ignores. Each message holds
the whole state but for the texts to search, and is repeated while a cell runs, so a page may begin
to listen at any time.
"""

from collections.abc import Callable
from contextlib import ExitStack
from threading import RLock
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import comm

from rejelly_nb.core.events.bus import Event, get_event_bus
from rejelly_nb.core.events.types import RUN, RunStart
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.json import dumps
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.core.values.wording import format_usd
from rejelly_nb.notebook.kernel.cell import Cell
from rejelly_nb.notebook.panel.runs import RunList, pause_row
from rejelly_nb.notebook.panel.search import TextSender
from rejelly_nb.notebook.session import NotebookSession
from rejelly_nb.render.budget import Line, account_gauges, budget_table
from rejelly_nb.render.columns import Columns
from rejelly_nb.render.format import (
    cost_text,
    dollars_text,
    literal,
    one_line,
    printable,
    tokens_text,
    usage_notes,
)
from rejelly_nb.store.ledger import ledger
from rejelly_nb.widgets import keeper
from rejelly_nb.widgets.ticker import Ticker

COMM_ID = "rejelly_nb.panel.2"  # the number changes when the messages do
_SECONDS_BETWEEN_UPDATES = 0.3
_SECONDS_BETWEEN_REPEATS = 2.0
_SCOPE_KEYS = 30

_run_lists: WeakKeyDictionary[NotebookSession, RunList] = WeakKeyDictionary()  # kept on reload


def attach(session: NotebookSession) -> Callable[[], None]:
    """Keep the panel up to date, and return the function that stops."""
    undo = ExitStack()
    if session.in_kernel:
        feed = _Feed(session, _run_lists.setdefault(session, RunList()))
        undo.callback(feed.close)
        undo.callback(get_event_bus().subscribe(RUN.start.name, feed.note_start))
        undo.callback(get_event_bus().subscribe(RUN.end.name, feed.runs.note_end))
        for name in ("pre_run_cell", "post_run_cell"):
            session.shell.events.register(name, feed.note_cell)
            undo.callback(session.shell.events.unregister, name, feed.note_cell)
        feed.note_cell()
    return undo.close


class _Feed:
    """Sends the state from a thread that lasts only while a cell or a run does."""

    def __init__(self, session: NotebookSession, runs: RunList) -> None:
        self.session, self.runs = session, runs
        self._attended = False  # nbconvert, nbval and papermill are sent nothing
        self._ticker: Ticker | None = None
        self._lock = RLock()
        self._sent_at = 0.0
        self._texts = TextSender()
        self._going: list[int] = []  # the numbers of the cells that could be stopped
        self._comm = keeper.unopened_comm(COMM_ID)
        runs.catch_up()
        self._comm.on_msg(self._receive)
        comm.get_comm_manager().register_comm(self._comm)

    def close(self) -> None:
        attended, self._attended = self._attended, False
        if ticker := self._ticker:
            ticker.stop()
        if attended:
            self._comm.send({"panel": None})
        self._comm.on_msg(None)
        comm.get_comm_manager().comms.pop(COMM_ID, None)

    def note_cell(self, _: object = None) -> None:
        self._attended |= any(cell.attended for cell in self.session.cells)
        self._wake()

    def note_start(self, event: Event[RunStart]) -> None:
        self.runs.note_start(self.session, event)
        self._wake()

    def _receive(self, message: dict[str, Any]) -> None:
        match message["content"]["data"]:
            case {"action": "stop", "run": str(run_id), "cell": number}:
                cells = [cell for cell in self.session.going if cell.root.number == number]
                _stop(cells, [run for run in self.runs.running if run.id == run_id])
            case {"action": "stop_all"}:
                _stop(self.session.going, self.runs.running)
            case {"action": "refresh"}:
                self._texts = TextSender()
                keeper.repeat()
        self._attended = True
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            self.runs.changed = True
            if self._attended and not self._ticker:
                self._ticker = Ticker(self._tick)

    def _tick(self) -> int | None:
        with self._lock:
            going = [cell.number for cell in self.session.going]
            unsent = self.runs.changed or self._texts.is_behind or going != self._going
            moving = unsent or self.session.active
            if not (moving or going or self.session.cells):
                self._ticker = None
                return None
            pause = _SECONDS_BETWEEN_UPDATES if moving else _SECONDS_BETWEEN_REPEATS
            if monotonic() - self._sent_at < pause:
                return 0
            self.runs.changed, self._going, self._sent_at = False, going, monotonic()
        state = _describe(self.session, self.runs.describe(self._texts))
        self._comm.send({"panel": state})
        return len(dumps(state))


def _stop(cells: list[Cell], runs: list[Run]) -> None:
    for cell in cells:
        cell.stop()
    for run in runs:  # one that a thread started between cells has no cell to stop it
        if not run.cancelled:
            run.cancel()


def _describe(session: NotebookSession, runs: dict[str, Any]) -> dict[str, Any]:
    """All that the panel shows, worded as the cell views word it."""
    gauges = account_gauges(session.account)
    table = budget_table(ledger.totals(), gauges, ranked=True)
    cap = format_usd(int(session.account.cap.nano_usd)) if gauges else None
    return {
        "spend": {
            "cost": dollars_text(table.total) or "unknown",
            "tokens": tokens_text(table.total),
            "notes": [printable(one_line(note)) for note in usage_notes(table.total)[-5:]],
            "cap": cap and {"limit": cap, "percent": gauges[0].percent},
        },
        "agents": _shares(table.agents, table.total.nano_usd),
        "sources": _shares(table.sources, table.total.nano_usd),
        "linesLeftOut": table.left_out,
        **_scope(session),
        **runs,
        "pauses": _pauses(session, runs["runs"]),
        "blockingCell": _blocking_cell(session),
    }


def _shares(lines: list[Line], total_nano_usd: int) -> list[dict[str, Any]]:
    columns = Columns(line.total for line in lines)
    return [
        {
            "name": printable(line.name),
            "depth": line.depth,
            "tokens": tokens_text(line.total),
            "cost": columns.aligned(cost_text(line.total)),
            "share": line.total.nano_usd / total_nano_usd if total_nano_usd else 0,
        }
        for line in lines
    ]


def _scope(session: NotebookSession) -> dict[str, Any]:
    scope = session.scope
    shown = scrub(preview({key: scope[key] for key in list(scope)[:_SCOPE_KEYS]}))
    pairs = [[printable(one_line(key)), printable(literal(value))] for key, value in shown.items()]
    return {"scope": pairs, "scopeSize": len(scope)}


def _pauses(session: NotebookSession, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Go by the rows, and not by the cells' own runs, which may have changed since."""
    busy = {row["cell"] for row in rows if row["status"] == "running"}
    cells = {cell.root.number: cell.root for cell in session.going}
    return [pause_row(cell) for number, cell in cells.items() if number not in busy]


def _blocking_cell(session: NotebookSession) -> int | None:
    """The executing cell, if it has started runs and no message can reach it before it ends."""
    cell = session.current
    if cell and not cell.clickable and any(each.root is cell.root for each in session.going):
        return cell.root.number
    return None

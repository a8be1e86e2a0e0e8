"""The list of runs in the JupyterLab panel, which keeps only the latest of each status."""

from collections import Counter, defaultdict, deque
from itertools import count, islice
from threading import RLock
from time import time
from typing import Any, NamedTuple

from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.spans import error_line
from rejelly_nb.core.events.types import AGENT, EMBED, EMBED_PROGRESS, RUN, RunStart, ValueEnd
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.wording import counted
from rejelly_nb.notebook.kernel.cell import Cell
from rejelly_nb.notebook.panel.search import TextSender, search_text
from rejelly_nb.notebook.session import NotebookSession
from rejelly_nb.render.embeds import progress_text
from rejelly_nb.render.format import cost_text, duration, keywords, one_line, printable

_OF_EACH_STATUS = 50  # so that a few failures are not pushed out by many successes


class _Running(NamedTuple):
    order: int
    run: Run
    cell_id: str | None


class _Listed(NamedTuple):
    """All that is kept of an ended run, so that its events can be freed."""

    row: dict[str, Any]
    text: str


def _listed(running: _Running, end: Event[ValueEnd] | None = None) -> _Listed:
    order, run, cell_id = running
    failed = end and end.data["status"] in ("error", "over_budget")
    error = error_line(end.data["error"]) if end and failed else ""
    row = {
        "id": run.id,
        "order": order,
        "name": printable(one_line(run.name, 60)),
        "detail": printable(one_line(error) or _detail(run)),
        "status": end.data["status"] if end else "running",
        "cell": run.cell,
        "cellId": cell_id,
        "time": duration((end.timestamp if end else time()) - run.events[0].timestamp),
        "cost": cost_text(run.usage),
    }
    return _Listed(row, search_text(run, error))


def pause_row(cell: Cell) -> dict[str, Any]:
    """What is listed for a cell that goes on with no run in progress, so that it can be stopped."""
    blank = {"id": "", "order": 0, "time": "", "cost": "", "status": "running"}
    return blank | {
        "name": "Cell",
        "detail": "Between runs",
        "cell": cell.number,
        "cellId": cell.id,
    }


def _detail(run: Run) -> str:
    """How far a job has got, or what the run's first agent was given."""
    if job := run.progress:
        failed = f", {job['failed']:,} failed" if job["failed"] else ""
        return f"{job['done']:,} of {counted(job['total'], 'row')}{failed}"
    is_embedding = EMBED.start.data_in(run.events[:2])
    if is_embedding and (texts := EMBED_PROGRESS.latest_in(run.events)):
        return progress_text(texts)
    for call in AGENT.start.data_in(run.events[:2]):
        arguments = keywords(call["arguments"])
        return arguments if call["name"] == run.name else one_line(f"{call['name']}({arguments})")
    return ""


class RunList:
    """Outermost runs, from their `runWith` events. A job's rows are inside one such run."""

    def __init__(self) -> None:
        self.changed = False
        self._running: dict[str, _Running] = {}  # by span id
        self._ended = defaultdict[str, deque[_Listed]](lambda: deque(maxlen=_OF_EACH_STATUS))
        self._counts: Counter[str] = Counter()
        self._order = count()
        self._lock = RLock()

    @property
    def running(self) -> list[Run]:
        with self._lock:
            return [entry.run for entry in self._running.values()]

    def note_start(self, session: NotebookSession, event: Event[RunStart]) -> None:
        if not event.data["depth"] and (run := _find_running(session, event.data["run_id"])):
            cell_id = cell.root.id if (cell := session.owner) else None
            with self._lock:
                self._running[event.trace.span_id] = _Running(next(self._order), run, cell_id)
            self.changed = True

    def note_end(self, event: Event[ValueEnd]) -> None:
        with self._lock:
            if running := self._running.pop(event.trace.span_id, None):
                self._ended[event.data["status"]].append(_listed(running, event))
                self._counts[event.data["status"]] += 1
                self.changed = True

    def catch_up(self) -> None:
        """Note the runs that ended while the extension was unloaded."""
        for run in self.running:
            if RUN.end.matches(run.events[-1]):
                self.note_end(run.events[-1])

    def describe(self, texts: TextSender) -> dict[str, Any]:
        """Running runs come first, and of each kind the newest."""
        with self._lock:
            running = list(islice(reversed(self._running.values()), _OF_EACH_STATUS))
            ended = [entry for entries in self._ended.values() for entry in entries]
            counts = {**self._counts, "running": len(self._running)}
        ended.sort(key=lambda entry: entry.row["order"], reverse=True)
        listed = [*map(_listed, running), *ended]
        return {
            "runs": [entry.row for entry in listed],
            "counts": counts,
            "texts": texts.take((entry.row["id"], entry.text) for entry in listed),
        }


def _find_running(session: NotebookSession, run_id: str) -> Run | None:
    if cell := session.active.get(run_id):
        return cell.runs.get(run_id)
    return next((run for run in list(session.recent) if run.id == run_id), None)

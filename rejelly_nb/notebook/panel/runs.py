"""The list of runs in the JupyterLab panel, which keeps only the latest of each status."""

from collections import Counter, defaultdict, deque
from itertools import count, islice
from threading import RLock
from time import time
from typing import Any, NamedTuple

from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.spans import error_line
from rejelly_nb.core.events.types import AGENT, EMBED, RUN, RunStart, ValueEnd
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.wording import counted
from rejelly_nb.notebook.session import NotebookSession
from rejelly_nb.render.embeds import latest_progress, progress_text
from rejelly_nb.render.format import cost_text, duration, keywords, one_line, printable

_LISTED_OF_EACH_STATUS = 50  # so that a few failures are not pushed out by many successes


def _row(run: Run, cell_id: str | None, end: Event[ValueEnd] | None) -> dict[str, Any]:
    return {
        "id": run.id,
        "name": printable(one_line(run.name, 60)),
        "detail": printable(_detail(run, end)),
        "status": end.data["status"] if end else "running",
        "cell": run.cell,
        "cellId": cell_id,
        "time": duration((end.timestamp if end else time()) - run.events[0].timestamp),
        "cost": cost_text(run.usage),
    }


def _detail(run: Run, end: Event[ValueEnd] | None) -> str:
    """Why the run failed, or how far its job has got, or what its first agent was given."""
    if end and end.data["status"] in ("error", "over_budget"):
        return one_line(error_line(end.data["error"]))
    if job := run.progress:
        failed = f", {job['failed']:,} failed" if job["failed"] else ""
        return f"{job['done']:,} of {counted(job['total'], 'row')}{failed}"
    if any(map(EMBED.start.matches, run.events[:2])) and (texts := latest_progress(run.events)):
        return progress_text(texts)
    for call in AGENT.start.data_in(run.events[:2]):
        arguments = keywords(call["arguments"])
        return arguments if call["name"] == run.name else one_line(f"{call['name']}({arguments})")
    return ""


class _Running(NamedTuple):
    order: int
    run: Run
    cell_id: str | None


class _Ended(NamedTuple):
    """Only the row is kept, so that the run's events can be freed."""

    order: int
    row: dict[str, Any]


class RunList:
    """Outermost runs, from their `runWith` events. A job's rows are inside one such run."""

    def __init__(self) -> None:
        self.changed = False
        self._running: dict[str, _Running] = {}  # by span id
        self._ended = defaultdict[str, deque[_Ended]](lambda: deque(maxlen=_LISTED_OF_EACH_STATUS))
        self._counts: Counter[str] = Counter()
        self._order = count()
        self._lock = RLock()

    def note_start(self, session: NotebookSession, event: Event[RunStart]) -> None:
        if not event.data["depth"] and (run := _find_running(session, event.data["run_id"])):
            cell_id = cell.root.id if (cell := session.owner) else None
            with self._lock:
                self._running[event.trace.span_id] = _Running(next(self._order), run, cell_id)
            self.changed = True

    def note_end(self, event: Event[ValueEnd]) -> None:
        with self._lock:
            if event.trace.span_id in self._running:
                order, run, cell_id = self._running.pop(event.trace.span_id)
                self._ended[event.data["status"]].append(_Ended(order, _row(run, cell_id, event)))
                self._counts[event.data["status"]] += 1
                self.changed = True

    def catch_up(self) -> None:
        """Note the runs that ended while the extension was unloaded."""
        for _, run, _ in list(self._running.values()):
            if RUN.end.matches(run.events[-1]):
                self.note_end(run.events[-1])

    def cancel(self, run_id: str) -> None:
        for _, run, _ in list(self._running.values()):
            if run.id == run_id:
                run.cancel()

    def describe(self) -> dict[str, Any]:
        """Running runs come first, and then the newest."""
        with self._lock:
            running = list(islice(self._running.values(), _LISTED_OF_EACH_STATUS))
            ended = [entry for entries in self._ended.values() for entry in entries]
            counts = {**self._counts, "running": len(self._running)}
        ended.sort(key=lambda entry: entry.order, reverse=True)
        rows = [_row(run, cell_id, None) for _, run, cell_id in running]
        return {"runs": rows + [entry.row for entry in ended], "counts": counts}


def _find_running(session: NotebookSession, run_id: str) -> Run | None:
    if cell := session.active.get(run_id):
        return cell.runs.get(run_id)
    return next((run for run in list(session.recent) if run.id == run_id), None)

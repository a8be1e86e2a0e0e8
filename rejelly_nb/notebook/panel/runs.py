"""The runs that the JupyterLab panel lists. Its size does not grow with their number."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from itertools import count, islice
from threading import RLock
from time import time
from typing import Any

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.wording import counted
from rejelly_nb.notebook.session import NotebookSession
from rejelly_nb.render.format import Spend, duration, keywords, one_line, printable

_LISTED_OF_EACH_STATUS = 50  # so that a few failures are not pushed out by many successes


@dataclass(slots=True)
class _Entry:
    """Once its run has ended, an entry keeps only the first two events and the last two."""

    order: int
    cell_id: str | None
    account: Account
    events: list[Event]
    end: Event | None = None
    _final_row: dict[str, Any] | None = None

    def row(self) -> dict[str, Any]:
        if self._final_row:
            return self._final_row
        start, end = self.events[0], self.end
        row = {
            "id": start.data["run_id"],
            "name": printable(one_line(start.data["name"], 60)),
            "detail": printable(self._detail()),
            "status": end.data["status"] if end else "running",
            "cell": start.data["cell"],
            "cellId": self.cell_id,
            "time": duration((end.timestamp if end else time()) - start.timestamp),
            "cost": Spend.of(self.account.usage().items).cost,
        }
        self._final_row = row if end else None
        return row

    def _detail(self) -> str:
        """Why the run failed, or how far its job has got, or what its first agent was given."""
        if self.end and self.end.data["status"] in ("error", "over_budget"):
            return one_line(": ".join(filter(None, self.end.data["error"].values())))
        if reports := [event.data for event in self.events[-2:] if event.type == "job:progress"]:
            job = reports[-1]
            failed = f", {job['failed']:,} failed" * bool(job["failed"])
            return f"{job['done']:,} of {counted(job['total'], 'row')}{failed}"
        call = self.events[:2][-1]
        if call.type != "agent:start":
            return ""
        arguments, agent = keywords(call.data["arguments"]), call.data["name"]
        named = agent == self.events[0].data["name"]
        return arguments if named else one_line(f"{agent}({arguments})")


class RunList:
    """Outermost runs, from their `runWith` events. A job's rows are inside one such run."""

    def __init__(self) -> None:
        self.changed = False
        self._running: dict[str, tuple[Run, _Entry]] = {}  # by span id
        self._ended = defaultdict[str, deque[_Entry]](lambda: deque(maxlen=_LISTED_OF_EACH_STATUS))
        self._counts: Counter[str] = Counter()
        self._order = count()
        self._lock = RLock()

    def note_start(self, session: NotebookSession, event: Event) -> None:
        if not event.data["depth"] and (run := _find_running(session, event.data["run_id"])):
            cell_id = next((cell.id for cell in session.cells), None)
            with self._lock:
                entry = _Entry(next(self._order), cell_id, run.account, run.events)
                self._running[event.trace.span_id] = run, entry
            self.changed = True

    def note_end(self, event: Event) -> None:
        with self._lock:
            if event.trace.span_id in self._running:
                _, entry = self._running.pop(event.trace.span_id)
                entry.events, entry.end = entry.events[:2] + entry.events[-2:], event
                self._ended[event.data["status"]].append(entry)
                self._counts[event.data["status"]] += 1
                self.changed = True

    def catch_up(self) -> None:
        """Note the runs that ended while the extension was unloaded."""
        for run, _ in list(self._running.values()):
            if run.events[-1].type == "runWith:end":
                self.note_end(run.events[-1])

    def cancel(self, run_id: str) -> None:
        for run, _ in list(self._running.values()):
            if run.id == run_id:
                run.cancel()

    def describe(self) -> dict[str, Any]:
        """Running runs come first, and then the newest."""
        with self._lock:
            running = [entry for _, entry in islice(self._running.values(), _LISTED_OF_EACH_STATUS)]
            ended = [entry for entries in self._ended.values() for entry in entries]
            counts = {**self._counts, "running": len(self._running)}
        ended.sort(key=lambda entry: entry.order, reverse=True)
        return {"runs": [entry.row() for entry in running + ended], "counts": counts}


def _find_running(session: NotebookSession, run_id: str) -> Run | None:
    if cell := session.active.get(run_id):
        return cell.runs.get(run_id)
    return next((run for run in list(session.recent) if run.id == run_id), None)

"""What one view shows: a run, or all the runs of a cell."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import RLock
from time import time

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.totals import Tally
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.tree import Span, SpanTree
from rejelly_nb.core.events.types import Status
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.wording import counted
from rejelly_nb.render.budget import BudgetTable, Gauge, account_gauges, budget_table, cap_gauges
from rejelly_nb.render.columns import Columns
from rejelly_nb.render.embeds import embedding_gauge
from rejelly_nb.render.format import duration, one_line
from rejelly_nb.render.jobs import JobView, job_views, reports_in
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.trace.details import Block
from rejelly_nb.render.trace.headline import (
    STATUS_WORDS,
    alerts_of,
    answer_of,
    chat_turn,
    streams_in,
    waits_in,
)
from rejelly_nb.render.trace.outline import outline
from rejelly_nb.render.trace.rows import Clock, Row, rows_of
from rejelly_nb.store.ledger import ledger
from rejelly_nb.store.redact import without_text

_KEPT_OF_EACH_STATUS = 10
_SHOWN_RUNNING = 10
_WORST_FIRST = ("running", "cancelled", "over_budget", "error", "ok")


@dataclass(slots=True)
class View:
    """All that a template needs."""

    status: str
    word: str
    title: str
    time: str
    budget: BudgetTable
    rows: list[Row]
    alerts: list[str] = field(default_factory=list)
    answer: list[Block] = field(default_factory=list)
    jobs: list[JobView] = field(default_factory=list)
    progress: Gauge | None = None
    footnote: str = ""
    run_id: str = ""
    folded: bool = False  # for a turn of a conversation, whose answer matters more than its trace

    @property
    def columns(self) -> Columns:
        """The trace and the budget table share them, so that they line up."""
        of_rows = [row.usage for top in self.rows for row in top.walk()]
        return Columns(of_rows + self.budget.usages)


class RunGroup:
    """Keeps the runs that are going on and a few that ended; the totals cover them all.

    `status` is that of the cell that owns them, which may go on or be stopped between two runs.
    `raised` is the error that the cell's traceback shows.
    """

    def __init__(self, runs: Iterable[Run] = (), kernel: Account | None = None) -> None:
        self.kernel = kernel
        self.status: Status = "ok"
        self.raised: str | None = None
        self._usage: defaultdict[str, Tally] = defaultdict(Tally)
        self._runs: dict[str, Run] = {}
        self._trees: dict[bool, dict[str, SpanTree]] = {True: {}, False: {}}  # with text, or not
        self._dropped: Counter[str] = Counter()
        self._ended: dict[str, list[Run]] = {}
        self._thumbnails: dict[tuple[str, int], str | None] = {}
        self._lock = RLock()  # runs come and go on the loop while a thread draws
        for run in runs:
            self.add(run)

    @property
    def runs(self) -> list[Run]:
        with self._lock:
            return [run for run in self._runs.values() if run.events]

    def add(self, run: Run) -> None:
        with self._lock:
            self._runs[run.id] = run

    def note_usage(self, record: UsageRecord) -> None:
        """Add to totals that outlast retired runs. If never called, the runs' events are used."""
        with self._lock:
            self._usage[record["path"]].add(record)

    def retire(self, run: Run) -> None:
        """Note that a run ended. Of each status, the latest few are kept."""
        with self._lock:
            ended = self._ended.setdefault(run.status, [])
            ended.append(run)
            if len(ended) > _KEPT_OF_EACH_STATUS:
                old = ended.pop(0)
                self._dropped[old.status] += 1
                del self._runs[old.id]

    def roots(self, runs: list[Run], text: bool = True) -> list[Span]:
        """The root spans of the runs that are shown, brought up to date."""
        running = [run.id for run in runs if run.status == "running"]
        hidden = set(running[_SHOWN_RUNNING:])
        shown = [run for run in runs if run.id not in hidden]
        known = self._trees[text]
        trees = self._trees[text] = {run.id: known.get(run.id) or SpanTree() for run in shown}
        for run, tree in zip(shown, trees.values(), strict=True):
            new = run.events[tree.fed :]
            for event in new if text else without_text(new):
                tree.feed(event)
        return [tree.roots[0] for tree in trees.values()]

    def view(self, limits: Limits, text: bool = True) -> View:
        with self._lock:
            runs = self.runs
            statuses = self._dropped + Counter(run.status for run in runs)
            usage = {path: tally.read() for path, tally in self._usage.items()}
        roots, count = self.roots(runs, text), statuses.total()
        limits.one_run, limits.thumbnails = count == 1, self._thumbnails
        limits.told = frozenset(filter(None, [self.raised, roots[0].error if count == 1 else None]))
        status = next(each for each in _WORST_FIRST if statuses[each] or each == self.status)
        end = time() if self.status == "running" else max(map(_end_of, runs))
        clock, reports = Clock(roots[0].start, end), reports_in(roots)
        noun = "job" if count == len(runs) and all(run.kind == "job" for run in runs) else "run"
        view = View(
            status,
            STATUS_WORDS[status],
            one_line(roots[0].name, 60) if count == 1 else counted(count, noun),
            duration(clock.end - clock.start),
            budget_table(usage or ledger.totals(runs), self._gauges(runs, roots)),
            rows_of(outline([root for root in roots if root.children], limits), clock, limits),
            alerts_of(roots, reports, statuses),
        )
        if count > len(roots):
            view.rows.insert(0, Row("", "gap", counted(count - len(roots), "other run"), 0))
            limits.left_out = True
        view.jobs, view.progress = job_views(reports, limits), embedding_gauge(roots)
        if count == 1 and roots[0].end is not None:
            view.answer = answer_of(roots[0], runs[0].kind == "job", self.raised, limits)
        else:
            view.answer = ([] if limits.frozen else waits_in(roots)) + streams_in(roots)
        view.run_id = runs[0].id if count == 1 else ""
        if count == 1 and (turn := chat_turn(roots[0])):
            view.title, view.folded = f"{view.title} · turn {turn}", status == "ok"
        return view

    def _gauges(self, runs: list[Run], roots: list[Span]) -> list[Gauge]:
        gauges = account_gauges(self.kernel) if self.kernel else []
        if len(runs) > 1:
            return gauges
        own = account_gauges(runs[0].account) or _span_gauges(roots[0], "this run", roots[0])
        for agent in roots[0].children[:3]:
            latest = [child for child in agent.children if child.kind == "generation"][-2:]
            capped = [span for span in latest if span.data.get("cap")]
            own += _span_gauges(capped[-1], agent.name, agent) if capped else []
        return own + gauges


def _end_of(run: Run) -> float:
    return time() if run.status == "running" and run.on_cancel else run.events[-1].timestamp


def _span_gauges(holder: Span, label: str, spender: Span) -> list[Gauge]:
    return cap_gauges(label, holder.data.get("cap") or {}, spender.usage)

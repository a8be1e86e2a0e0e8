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
from rejelly_nb.render.format import duration, one_line, waiting_text
from rejelly_nb.render.jobs import JobView, Report, job_views, reports_in
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.trace.details import Block, answer_block, streamed
from rejelly_nb.render.trace.outline import outline
from rejelly_nb.render.trace.rows import Clock, Row, rows_of
from rejelly_nb.store.ledger import ledger
from rejelly_nb.store.redact import without_text

_KEPT_OF_EACH_STATUS = 10
_SHOWN_RUNNING = 10
_SHOWN_STREAMS = 3
_LONGER_TEXT = 6  # a text answer is what people read, so it gets this many times the usual room
_STREAM_CHARS = 1_200
_MAX_FIELDS = 20
_WORST_FIRST = ("running", "cancelled", "over_budget", "error", "ok")
_WORDS = {
    "running": "Running",
    "ok": "Done",
    "error": "Failed",
    "cancelled": "Stopped",
    "over_budget": "Over budget",
}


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
        waiting = {run.id for run in [r for r in runs if r.status == "running"][_SHOWN_RUNNING:]}
        shown = [run for run in runs if run.id not in waiting]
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
            _WORDS[status],
            one_line(roots[0].name, 60) if count == 1 else counted(count, noun),
            duration(clock.end - clock.start),
            budget_table(usage or ledger.totals(runs), self._gauges(runs, roots)),
            rows_of(outline([root for root in roots if root.children], limits), clock, limits),
            _alerts(roots, reports, statuses),
        )
        if count > len(roots):
            view.rows.insert(0, Row("", "gap", counted(count - len(roots), "other run"), 0))
            limits.left_out = True
        view.jobs, view.progress = job_views(reports, limits), embedding_gauge(roots)
        if count == 1 and roots[0].end is not None:
            view.answer = _answer(roots[0], runs[0].kind == "job", self.raised, limits)
        else:
            view.answer = ([] if limits.frozen else _waits(roots)) + _streams(roots)
        view.run_id = runs[0].id if count == 1 else ""
        if count == 1 and (turn := _chat_turn(roots[0])):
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


def _chat_turn(root: Span) -> int | None:
    calls = root.children
    return calls[0].data["chat"]["turn"] if len(calls) == 1 and "chat" in calls[0].data else None


def _end_of(run: Run) -> float:
    return time() if run.status == "running" and run.on_cancel else run.events[-1].timestamp


def _span_gauges(holder: Span, label: str, spender: Span) -> list[Gauge]:
    return cap_gauges(label, holder.data.get("cap") or {}, spender.usage)


def _alerts(roots: list[Span], reports: list[Report], statuses: Counter[str]) -> list[str]:
    alerts = []
    if statuses.total() > 1:
        troubled = ("error", "over_budget", "cancelled")
        alerts += [f"{statuses[s]:,} {_WORDS[s].lower()}" for s in troubled if statuses[s]]
    in_rows = sum(report["failed_tools"] for span, report in reports if not span.parent)
    if failed := in_rows + sum(len(root.tree.failed_tools) for root in roots):
        alerts.append(f"{counted(failed, 'tool call')} failed")
    if any(map(_missed_its_snapshot, roots)):
        alerts.append("Nothing could be replayed, so every request was sent")
    return alerts


def _missed_its_snapshot(root: Span) -> bool:
    if not root.data.get("snapshot"):
        return False
    answered = [r for r in root.records if r["type"] == "model" and r["status"] == "ok"]
    return bool(answered) and not any(record["reused"] for record in answered)


def _answer(root: Span, is_job: bool, raised: str | None, limits: Limits) -> list[Block]:
    chars = max(limits.chars, 400)
    if root.failed:
        # A job's summary names the cap that stopped it, so that error isn't shown again either.
        is_told = root.error == raised or (is_job and root.status == "over_budget")
        return [] if is_told else [Block("", limits.clip(root.error or "", chars), "error")]
    if is_job or (value := root.data.get("value")) is None:
        return []
    if isinstance(value, dict) and 0 < len(value) <= _MAX_FIELDS:
        room = max(chars // len(value), 200)
        return [answer_block(one_line(k, 40), v, limits, room) for k, v in value.items()]
    if isinstance(value, str) and (limits.blocks or _chat_turn(root)):
        chars = max(chars, limits.chars * _LONGER_TEXT)
    return [answer_block("", value, limits, chars)]


def _waits(roots: list[Span]) -> list[Block]:
    """What requests are waiting for, and how much longer."""
    now, blocks = time(), []
    for event in (event for root in roots for event in root.tree.waits.values()):
        if (left := event.timestamp + event.data["seconds"] - now) > 0:
            text = f"Waiting {waiting_text(left, event.data['reason'])}"
            blocks.append(Block(one_line(event.agent_id or "", 40), text, "warning"))
    return blocks[:_SHOWN_STREAMS]


def _streams(roots: list[Span]) -> list[Block]:
    """The end of each reply that is arriving now."""
    calls = [call for root in roots for call in root.tree.streaming.values()]
    begun = [(call, live) for call in calls if (live := call.live) and live.chars]
    blocks = []
    for call, reply in begun[:_SHOWN_STREAMS]:
        message = streamed(reply)
        asked = (f"{made['name']}({made['arguments']})" for made in message.get("tool_calls", ()))
        said = message["content"] or "\n".join(asked)
        text = said or message.get("reasoning", "")
        label, tone = one_line(call.agent_id or "", 40), "streaming" if said else "streaming quiet"
        blocks.append(Block(label, _tail(text), tone, is_markdown=bool(message["content"])))
    return blocks


def _tail(text: str) -> str:
    """The end of a text. If that begins inside a block of code, the block is opened again."""
    if len(text) <= _STREAM_CHARS:
        return text
    fence = "```\n" if text.count("```", 0, -_STREAM_CHARS) % 2 else ""
    return f"{fence}…{text[-_STREAM_CHARS:]}"

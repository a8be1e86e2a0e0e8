"""A job: one outer run, with an inner run for each row."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pandas as pd

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.collector import rare_collections
from rejelly_nb.core.events.bus import EventBus
from rejelly_nb.core.events.types import (
    JOB_PROGRESS,
    JOB_ROWS,
    MODEL_CALL,
    USAGE,
    WAIT,
    JobProgress,
)
from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.runtime.run import ROW, Run, RunOptions, TraceOptions
from rejelly_nb.core.runtime.run_with import OpenRun, enclosing_model
from rejelly_nb.core.tasks import cancel_and_wait, first_in_group
from rejelly_nb.core.tools.fingerprint import watching_job
from rejelly_nb.errors import JobInputError, ResumeError
from rejelly_nb.jobs.budget import JobBudget
from rejelly_nb.jobs.inputs import Rows
from rejelly_nb.jobs.kept import Kept, KeptAnswers, note_tools_in_outer_row
from rejelly_nb.jobs.options import JobOptions, model_of
from rejelly_nb.jobs.pool import run_pool
from rejelly_nb.jobs.progress import Bar, RowCounts, models_of
from rejelly_nb.jobs.rehearsal import Rehearsal, stop_outer_rehearsal
from rejelly_nb.jobs.results import result_frame
from rejelly_nb.jobs.row import Outcome, RowCall, as_columns, call_agent
from rejelly_nb.jobs.scheduler import Scheduler
from rejelly_nb.jobs.throttle import Throttle
from rejelly_nb.store.journal import Journal
from rejelly_nb.store.recorder import recorder
from rejelly_nb.store.redact import privacy
from rejelly_nb.store.row_replies import RowReplies

if TYPE_CHECKING:
    from rejelly_nb.batches.waves import Waves

_TICK_SECONDS = 0.25


class Job:
    """Runs the rows at these positions, once. `outcomes` then has each of them.

    `complete` says that every row ran to an end, and `finished` that none is left to try again.
    `on_row` gets each row's position and run as it ends, since the job keeps no row's events.
    """

    def __init__(
        self,
        agent: Agent[..., Any],
        rows: Rows,
        positions: Sequence[int],
        journal: Journal,
        options: JobOptions,
        arm: str = "",
        on_row: Callable[[int, Run], None] | None = None,
    ) -> None:
        self.agent, self.rows, self.positions, self.options = agent, rows, positions, options
        self.outcomes: dict[int, Outcome] = {}
        self.complete = self.finished = False
        self._question: ResumeError | None = None
        self._journal, self._arm, self._on_row = journal, arm, on_row
        self._counts = RowCounts(len(positions))
        # Rows with tool results go first, as they show whether the tools have changed. Of those,
        # the finished ones lead, since they show it without spending.
        salts, finished = journal.begun_rows(arm), journal.finished_rows(arm)
        usable = [p for p in positions if p not in rows.faults]
        self._begun = {p for p in usable if rows.salts[p] in salts}
        self._done = {p for p in self._begun if rows.salts[p] in finished}
        self._usable, self._scheduler = usable, Scheduler()
        self._stopped: list[int] = []  # the rows whose rehearsal came to something new
        self._throttle, self._answers = Throttle(), KeptAnswers(agent)
        self._bar: Bar | None = None
        self.budget = JobBudget(journal, options.cap, self._throttle)
        self._waves: Waves | None = None
        if options.batch:
            self._waves = import_module("rejelly_nb.batches.waves").Waves(
                journal,
                self.budget.account,
                {position: rows.salts[position] for position in usable},
                model_of(agent),
                cancels=options.batch == "cancel",
            )

    async def run(self, name: str) -> pd.DataFrame:
        """Return the frame of the rows, which is also the run's value however the run ends."""
        stop_outer_rehearsal()
        bus = EventBus()
        bus.subscribe(USAGE.name, self.budget.note_usage)
        bus.subscribe(MODEL_CALL.end.name, self._throttle.call_ended)
        bus.subscribe(WAIT.name, self._counts.note_wait)
        if self._waves:
            bus.subscribe("*", self._waves.note_event)
        options = RunOptions(
            event_bus=bus, trace={"name": name}, account=self.budget.account, kind="job"
        )
        self._opened = opened = OpenRun(options)
        stores_itself = current.get() is None and not recorder.stores_every_run
        try:
            with recorder.through(self._journal):
                async with opened as run:
                    # A notebook or an outer job already shows progress.
                    if not (opened.interactive or opened.in_row):
                        self._bar = Bar(name, len(self.positions))
                    try:
                        with rare_collections(), watching_job():
                            await self._work()
                    finally:
                        run.value = frame = self._conclude()
                    self._scheduler.raise_setup_fault()
        finally:
            if stores_itself:
                self._journal.note_run(opened.run.events, is_row=False)
            self._journal.flush()
        return frame

    def followed_by(self, agent: Agent[..., Any], rows: Rows, name: str) -> "Job":
        """A job under the same cap, in this process. `name` sets its tool results apart."""
        options, arm = replace(self.options, client=None), f"{self._arm}/{name}"
        return Job(agent, rows, range(len(rows)), self._journal, options, arm)

    def skip_the_rest(self) -> None:
        """Start no more rows."""
        self._scheduler.pending.clear()

    async def _work(self) -> None:
        for position in self.positions:
            if fault := self.rows.faults.get(position):
                self._record(position, Outcome("error", fault))
        ticker = asyncio.create_task(self._keep_reporting())
        try:
            async with self._row_call() as call, self._waves or nullcontext():
                await self._answer(call)
        finally:
            await cancel_and_wait([ticker])

    async def _answer(self, call: RowCall) -> None:
        await self._ask(call, self._usable)

    async def _ask(self, call: RowCall, positions: Sequence[int]) -> None:
        """Run these rows. A job with `agree=` does so once for each of its rounds."""
        scheduler, done, begun = self._scheduler, self._done, self._begun
        scheduler.pending += sorted(positions, key=lambda p: (p not in done, p not in begun))
        run_row, size = partial(self._run_row, call), self.options.concurrency
        if len(begun) > 1 and not self._journal.resuming.keeps:
            await self._rehearse(call)
        if self._waves:  # the begun rows can't go first here, as each wave may take hours
            pool, run_row = self._waves.run_pool, partial(self._run_row_or_ask, call)
        else:
            pool = run_pool
            await pool(self._take_begun, run_row, size)
        if self._question:
            raise self._question
        await pool(scheduler.take, run_row, size)
        if self.budget.refusal:  # rows with stored replies can still be answered for free
            salts, stored = self.rows.salts, self._journal.has_replies
            paid = (p for p in list(scheduler.pending) if stored(salts[p]))
            await pool(lambda: next(paid, None), run_row, size)

    async def _rehearse(self, call: RowCall) -> None:
        """Check the tools of every begun row before any row spends."""
        rehearse = partial(self._run_row, call, rehearses=True)
        await run_pool(self._take_begun, rehearse, self.options.concurrency)
        self._scheduler.give_back(self._stopped)
        self._stopped.clear()

    def _take_begun(self) -> int | None:
        pending = self._scheduler.pending
        is_next = pending and pending[0] in self._begun
        return self._scheduler.take() if is_next and not self._question else None

    @asynccontextmanager
    async def _row_call(self) -> AsyncIterator[RowCall]:
        if (client := self.options.client) is None:
            yield lambda arguments, _: call_agent(self.agent, arguments)
        else:
            dask = import_module("rejelly_nb.jobs.dask.cluster")
            model = self.agent.config.model or enclosing_model()
            async with dask.Cluster(client, self.agent, model) as cluster:
                yield cluster.call

    async def _run_row(self, call: RowCall, position: int, rehearses: bool = False) -> None:
        rows_left = self._counts.to_run - len(self.outcomes)
        self.budget.look_ahead(rows_left, self._counts.paid, self.options.concurrency)
        salt, kept = self.rows.salts[position], None
        rehearsal = Rehearsal(self._opened) if rehearses else None
        account = rehearsal.account if rehearsal else Account("this run", self.budget.account)
        replies = RowReplies(self._journal, salt, self._arm, account, rehearses)
        trace = TraceOptions(name=self._title(position))
        opened = OpenRun(RunOptions(trace=trace, source=replies, account=account, kind="row"))
        try:
            with suppress(Exception, SystemExit):  # the row's run has the error
                async with opened as run:
                    if not self._opened.in_row:
                        opened.span.merge({ROW: run.id})
                    arguments = self.rows.arguments(position)
                    if kept := self._answers.serve(replies, arguments):
                        run.value = kept.value
                    else:
                        run.value = await call(arguments, replies)
        finally:
            run = opened.run
            if rehearsal and not rehearsal.report(run, replies):
                self._stopped.append(position)
                has_outcome = False
            else:
                has_outcome = self._note_outcome(position, run, replies, kept)
        if has_outcome:
            self._end_row(run, replies, position)
            if self._on_row:
                self._on_row(position, run)

    def _note_outcome(
        self, position: int, run: Run, replies: RowReplies, kept: Kept | None
    ) -> bool:
        """Return False if the row has none, as it ended in a question for the user."""
        self._journal.note_run(run.events, is_row=True)
        if isinstance(cause := first_in_group(run.error), ResumeError):
            self._question = cause
            return False
        outcome = Outcome.of(run, replies.seconds)
        if kept:
            outcome.tool_errors, outcome.reused = kept.tool_errors, True
        self._record(position, outcome)
        return True

    def _title(self, position: int) -> str:
        """A run's name is stored even without text, and an index label is the user's data."""
        if not privacy.keep_text:
            return f"row at position {position}"
        label = self.rows.index[position]
        return "row " + ", ".join(map(str, label if isinstance(label, tuple) else [label]))

    async def _run_row_or_ask(self, call: RowCall, position: int) -> None:
        await self._run_row(call, position)
        if self._question:
            raise self._question

    def _end_row(self, run: Run, replies: RowReplies, position: int) -> None:
        if run.status == "ok" and replies.would_repeat and self._journal.reuse:
            tool_errors = self.outcomes[position].tool_errors
            self._answers.keep(replies, run, self.rows.arguments(position), tool_errors)
        if self._opened.in_row:
            note_tools_in_outer_row(run)
        if run.status in ("ok", "error"):
            replies.note_end(failed=run.status == "error")
        self._scheduler.report(run.error, self.budget.check_refusal(run.error))

    def _record(self, position: int, outcome: Outcome) -> None:
        self.outcomes[position] = outcome
        self._counts.add(outcome)

    async def _keep_reporting(self) -> None:
        while True:
            if not self._waves or self._waves.has_news():
                self._report()
            await asyncio.sleep(_TICK_SECONDS)

    def _report(self, summary: str | None = None, notes: str = "") -> None:
        budget, counts = self.budget, self._counts
        self._journal.flush()
        progress = JobProgress(
            total=counts.total,
            done=counts.statuses["ok"] + counts.statuses["error"],
            failed=counts.statuses["error"],
            failed_tools=counts.tool_errors,
            reused=counts.reused,
            seconds_left=counts.seconds_left(),
            held_back=budget.is_holding_back(),
            spent_nano_usd=budget.spent_nano_usd,
            unconfirmed_nano_usd=budget.unconfirmed_nano_usd,
            saved_nano_usd=budget.account.usage().saved_nano_usd,
            cap_nano_usd=budget.cap_nano_usd,
            concurrency=int(min(self.options.concurrency, self._throttle.limit)),
        )
        if self._waves:
            progress["batches"], progress["seconds_left"] = self._waves.progress(), None
        if summary:
            progress.update({"summary": summary, "outcomes": counts.outcomes(), "notes": notes})
        elif wait := counts.wait():
            progress["wait"] = wait
        self._opened.span.emit(JOB_PROGRESS, progress)
        if self._bar:
            self._bar.show(progress)

    def _conclude(self) -> pd.DataFrame:
        budget, usage = self.budget, self.budget.account.usage()
        never_run = Outcome("over_budget" if budget.refusal else "cancelled")
        for position in self.positions:
            if position not in self.outcomes:
                self._record(position, never_run)
        self.complete = not (budget.refusal or self._counts.statuses["cancelled"])
        self.finished = self.complete and not any(
            outcome.status == "error" and outcome.run_id for outcome in self.outcomes.values()
        )
        if cause := budget.refusal or self._scheduler.stopped_by or self._why_all_failed():
            self._opened.span.fail(cause)
        notes = [*self._remarks(usage), *self._why_unfinished()]
        summary = " ".join([self._counts.describe_outcomes(), *notes])
        outcomes = [self.outcomes[position] for position in self.positions]
        self._opened.span.emit(JOB_ROWS, as_columns(self.positions, outcomes), is_clean=True)
        self._report(summary, " ".join(notes))
        index = self.rows.index_of(self.positions)
        frame = result_frame(self.agent, outcomes, index, self._more_columns())
        frame.attrs = {"summary": summary, "models": models_of(usage)}
        return frame

    def _remarks(self, usage: UsageStats) -> list[str]:
        return [*self._counts.remarks(usage), *self.budget.remarks(self.complete)]

    def _more_columns(self) -> dict[str, Any]:
        return {}

    def _why_all_failed(self) -> BaseException | None:
        if not 0 < self._counts.statuses["error"] == self._counts.total:
            return None
        return self._scheduler.last_error or JobInputError("No row fits the agent's parameters.")

    def _why_unfinished(self) -> Iterator[str]:
        if self._waves:
            yield from self._waves.remarks()
        if self.finished or self.budget.refusal or self._question:
            return
        if self.complete:
            if self._journal.reuse and not self._journal.resuming.is_pilot:
                yield "Run it again to retry the rows that failed."
            return
        if fault := self._scheduler.stopped_by:
            yield f"Stopped early: row after row failed with {type(fault).__name__}."
        yield "last_run().value has the rows so far."
        if self._journal.reuse and not (self._waves and self._waves.has_said_what_next):
            yield "Mend that, and run it again to resume." if fault else "Run it again to resume."

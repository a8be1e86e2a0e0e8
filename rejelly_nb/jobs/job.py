"""A job: one outer run, with an inner run for each row."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, cast

import pandas as pd

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.collector import bulk_work
from rejelly_nb.core.events.types import JOB_PROGRESS, JobProgress
from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.run_with import OpenRun, RunOptions
from rejelly_nb.core.tasks import cancel_and_wait
from rejelly_nb.jobs.budget import Books
from rejelly_nb.jobs.inputs import Rows
from rejelly_nb.jobs.options import JobOptions, model_of
from rejelly_nb.jobs.progress import Bar, Tally, models_of
from rejelly_nb.jobs.results import result_frame
from rejelly_nb.jobs.row import Outcome, RowCall, call_agent
from rejelly_nb.jobs.scheduler import Schedule, run_pool
from rejelly_nb.store.journal import Journal, RowReplies
from rejelly_nb.store.ledger import ROW

_TICK_SECONDS = 0.25


class Job:
    """Runs the rows at these positions, once. `outcomes` then has each of them.

    `complete` says that nothing is left to resume.
    """

    def __init__(
        self,
        agent: Agent[..., Any],
        rows: Rows,
        positions: Sequence[int],
        journal: Journal,
        options: JobOptions,
        variant: str = "",
    ) -> None:
        self.agent, self.rows, self.positions, self.options = agent, rows, positions, options
        self.outcomes: dict[int, Outcome] = {}
        self.complete = False
        self._journal, self._variant = journal, variant
        self._tally = Tally(len(positions))
        self._schedule = Schedule(p for p in positions if p not in rows.faults)
        outer = current.get()
        self._inside_job = outer is not None and ROW in outer.attributes()
        # A notebook, or a job around this one, shows the progress and writes the ledger.
        self._alone = host.session is None and not self._inside_job
        self.books = Books(journal, options.cap, writes_ledger=self._alone)

    async def run(self, name: str) -> pd.DataFrame:
        """Return the frame of the rows, which is also the run's value however the run ends."""
        account, bus = self.books.account, self.books.bus
        options = RunOptions(event_bus=bus, trace={"name": name}, account=account, keep_inner=False)
        self._opened = opened = OpenRun(options)
        self._bar = Bar(name, len(self.positions)) if self._alone else None
        saves_itself = self._alone and current.get() is None
        try:
            async with opened as run:
                try:
                    with bulk_work:
                        await self._work()
                finally:
                    run.value = frame = self._conclude()
                self._schedule.raise_setup_fault()
        finally:
            if saves_itself:
                self._journal.note_run(opened.run.events, is_row=False)
                self._journal.flush()
        return frame

    async def _work(self) -> None:
        for position in self.positions:
            if fault := self.rows.faults.get(position):
                self._record(position, Outcome("error", fault))
        schedule, ticker = self._schedule, asyncio.create_task(self._keep_reporting())
        try:
            async with self._row_call() as call:
                run_row, size = partial(self._run_row, call), self.options.concurrency
                await run_pool(schedule.take, run_row, size)
                if self.books.refusal:  # what is paid for already belongs in the result
                    salts, stored = self.rows.salts, self._journal.has_replies
                    paid = (p for p in list(schedule.pending) if stored(salts[p]))
                    await run_pool(lambda: next(paid, None), run_row, size)
        finally:
            await cancel_and_wait([ticker])

    @asynccontextmanager
    async def _row_call(self) -> AsyncIterator[RowCall]:
        if (client := self.options.client) is None:
            yield lambda arguments, _: call_agent(self.agent, arguments)
        else:
            dask = import_module("rejelly_nb.jobs.dask.cluster")
            async with dask.Cluster(client, self.agent, model_of(self.agent)) as cluster:
                yield cluster.call

    async def _run_row(self, call: RowCall, position: int) -> None:
        replies = RowReplies(self._journal, self.rows.salts[position], self._variant)
        opened = OpenRun(RunOptions(trace={"name": f"row {position}"}, source=replies))
        try:
            with suppress(Exception, SystemExit):  # the row's run keeps it
                async with opened as run:
                    if not self._inside_job:
                        opened.span.merge({ROW: run.id})
                    run.value = await call(self.rows.arguments(position), replies)
        finally:
            run = opened.run
            self._record(position, Outcome.of(run, replies.seconds))
            self._journal.note_run(run.events, is_row=True)
        self._schedule.report(run.error, self.books.check_refusal(run.error))

    def _record(self, position: int, outcome: Outcome) -> None:
        self.outcomes[position] = outcome
        self._tally.add(outcome)

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(_TICK_SECONDS)

    def _report(self, **more: str) -> None:
        self.books.flush()
        concurrency = int(min(self.options.concurrency, self.books.gate.limit))
        progress = self._tally.figures() | self.books.figures() | {"concurrency": concurrency}
        self._opened.span.emit(JOB_PROGRESS, cast(JobProgress, progress | more))
        if self._bar:
            self._bar.show(progress | more)

    def _conclude(self) -> pd.DataFrame:
        books, usage = self.books, self.books.account.usage()
        never_run = Outcome("over_budget" if books.refusal else "cancelled")
        for position in self.positions:
            if position not in self.outcomes:
                self._record(position, never_run)
        self.complete = not (books.refusal or self._tally.statuses["cancelled"])
        if cause := books.refusal or self._schedule.stopped_by:
            self._opened.span.fail(cause)
        tally = self._tally.describe(usage, books.reused_tools)
        summary = " ".join([tally, *books.remarks(), *self._why_unfinished()])
        self._report(summary=summary)
        outcomes = [self.outcomes[position] for position in self.positions]
        frame = result_frame(self.agent, outcomes, self.rows.index_of(self.positions))
        frame.attrs = {"summary": summary, "models": models_of(usage)}
        return frame

    def _why_unfinished(self) -> Iterator[str]:
        if self.complete or self.books.refusal:
            return
        if fault := self._schedule.stopped_by:
            yield f"Stopped early: row after row failed with {type(fault).__name__}."
        yield "last_run().value has the rows so far."
        if self._journal.reuse:
            yield "Run it again to resume."

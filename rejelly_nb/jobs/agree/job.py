"""The job that asks its agent round by round, and has the student answer the rest."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from statistics import fmean
from threading import Event
from time import monotonic
from typing import Any

import numpy as np
import pandas as pd

from rejelly_nb.analysis.columns import text_column
from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.events.types import (
    JOB_AGREEMENT,
    AgreementRound,
    JobAgreement,
    LabelAudit,
    Stage,
)
from rejelly_nb.embeddings.embed import embed
from rejelly_nb.jobs.agree.failures import Failures
from rejelly_nb.jobs.agree.labels import Labels
from rejelly_nb.jobs.agree.texts import inputs_of, texts_of
from rejelly_nb.jobs.job import Job
from rejelly_nb.jobs.row import Outcome, RowCall
from rejelly_nb.render.agreement import conclusion
from rejelly_nb.student.audit import Audit
from rejelly_nb.student.course import Answer, Course, Round, is_worth_teaching, mistakes_allowed
from rejelly_nb.student.features import Features, Ints

_EMBEDDED_CHARS = 1_000  # the model reads little more
_SHARE_FOR_OLD_FAILURES = 0.25  # of the mistakes allowed


class AgreeingJob(Job):
    """All its rounds are one run, under one cap. The student's work is done in a thread."""

    def __init__(self, *job: Any, agree: float, labels: Labels) -> None:
        super().__init__(*job)
        self._agree, self._labels = agree, labels
        # The course numbers the rows by their content, so their order makes no difference.
        self._usable.sort(key=self.rows.salts.__getitem__)
        allowed = mistakes_allowed(len(self._usable), agree)
        self._failures = Failures(self._journal, int(_SHARE_FOR_OLD_FAILURES * allowed))
        self._examples: dict[Answer, Any] = {}
        self._confidences: dict[int, float] = {}  # by position, for the student's rows
        self._inputs: dict[int, str] = {}  # likewise, since they have no trace to show their input
        self._typical: list[int] = []  # a uniform sample, which shows what a row costs
        self._state = JobAgreement(
            agree=agree,
            rows=len(self._usable),
            stage="reading",
            rounds=[],
            student_rows=0,
            saved_usd=None,
            bound=None,
        )

    async def _work(self) -> None:
        self._tell("reading")
        await super()._work()

    async def _answer(self, call: RowCall) -> None:
        if self.options.batch == "cancel":  # nothing new is sent, so no round could end
            await super()._answer(call)
            return
        if not is_worth_teaching(len(self._usable), self._agree):
            if await self._ask_round(call, Round("rest", np.arange(len(self._usable)))):
                self._finish(0)
            return
        stop = Event()
        try:
            await self._follow(call, await self._start_course(stop))
        finally:
            stop.set()

    async def _start_course(self, stop: Event) -> Course:
        texts = await asyncio.to_thread(texts_of, self.rows, self._usable)
        numbers: dict[str, int] = {}
        text_of = np.array([numbers.setdefault(text, len(numbers)) for text in texts])
        starts = [text[:_EMBEDDED_CHARS] for text in numbers]
        vectors = await embed(starts, "local", reuse=self._journal.reuse)
        features = await asyncio.to_thread(Features, list(numbers), vectors, stop)
        self._counts.began = monotonic()  # the time left goes by the pace of rows alone
        return Course(features, text_of, [self.rows.salts[p] for p in self._usable], self._agree)

    async def _follow(self, call: RowCall, course: Course) -> None:
        while chosen := await asyncio.to_thread(course.next_round):
            self._expect(course.could_answer)
            if not await self._ask_round(call, chosen):
                return
            self._hand_in(course, chosen)
            self._tell("fitting")
        await self._ask_for(call, [], awaited=self._usable)  # an edit may have left a batch out
        if course.audit and len(course.unasked):
            positions = self._positions(course.unasked)
            self._inputs = await asyncio.to_thread(inputs_of, self.rows, positions)
            self._let_student_answer(course, course.audit)
        else:
            self._finish(0)

    async def _ask_round(self, call: RowCall, chosen: Round) -> bool:
        """Whether the whole round ran. A part of one proves nothing, and is never used."""
        self._state["rounds"].append(AgreementRound(kind=chosen.kind, rows=len(chosen.rows)))
        self._tell("asking")
        positions = self._positions(chosen.rows)
        await self._ask_for(call, positions, awaited=positions)
        was_cancelled = self._waves and self._counts.statuses["cancelled"]
        return not (self.budget.refusal or self._scheduler.pending or was_cancelled)

    async def _ask_for(self, call: RowCall, positions: list[int], awaited: list[int]) -> None:
        """A batch that is out is awaited only for these rows, as it may be a later round's."""
        if self._waves:
            self._waves.salts = {self.rows.salts[position] for position in awaited}
        await self._ask(call, positions)

    def _positions(self, rows: Ints) -> list[int]:
        return [self._usable[row] for row in rows.tolist()]

    def _hand_in(self, course: Course, chosen: Round) -> None:
        positions = self._positions(chosen.rows)
        salts, answers = [self.rows.salts[p] for p in positions], list(map(self._read, positions))
        course.take(chosen.rows, self._failures.as_at_first(salts, answers))
        self._typical = self._positions(course.sample)
        if audit := course.audit:
            self._typical = self._positions(audit.even_sample) or self._typical
            wrong = audit.are_wrong(chosen.rows, course.answers)
            self._state["rounds"][-1]["mistakes"] = int(wrong.sum())
            self._state["bound"] = self._bound(audit.most_mistakes)

    def _read(self, position: int) -> Answer | None:
        if (outcome := self.outcomes[position]).status != "ok":
            return None
        self._examples.setdefault(answer := self._labels.identify(outcome.value), outcome.value)
        return answer

    def _expect(self, student_rows: int) -> None:
        self._counts.to_run = self._counts.total - student_rows
        costs = [self.outcomes[position].full_usd for position in self._typical]
        known = [cost for cost in costs if cost is not None]
        is_priced = known and len(known) == len(costs)
        self._state["student_rows"] = student_rows
        self._state["saved_usd"] = fmean(known) * student_rows if is_priced else None

    def _bound(self, most_mistakes: int) -> float:
        failed = self._counts.statuses.total() - len(self.rows.faults) - self._counts.statuses["ok"]
        return 1 - (failed + most_mistakes) / max(len(self._usable), 1)

    def _let_student_answer(self, course: Course, audit: Audit) -> None:
        values, rows = [self._examples[answer] for answer in course.known], course.unasked
        guesses, confidences = audit.guesses[rows], 1 - course.doubts()[rows]
        outcomes = [Outcome("ok", value=value) for value in values]
        for position, guess in zip(positions := self._positions(rows), guesses, strict=True):
            self._record(position, outcomes[guess])
        self._confidences = dict(zip(positions, confidences.tolist(), strict=True))
        self._state["labels"] = self._audit_by_label(course, audit, values)
        self._finish(audit.most_mistakes)

    def _audit_by_label(self, course: Course, audit: Audit, values: Sequence[Any]) -> LabelAudit:
        names, guesses = list(map(self._labels.describe, values)), audit.guesses
        audited, agreed = Counter[str](), Counter[str]()
        for row in audit.even_sample[course.answers[audit.even_sample] >= 0]:
            audited.update(said := names[course.answers[row]])
            agreed.update(set(said) & set(names[guesses[row]]))
        given = Counter(name for guess in guesses[course.unasked] for name in names[guess])
        labels = sorted({name for answer in names for name in answer})
        return LabelAudit(
            label=labels,
            audited=[audited[label] for label in labels],
            agreed=[agreed[label] for label in labels],
            student_rows=[given[label] for label in labels],
        )

    def _finish(self, most_mistakes: int) -> None:
        self._expect(len(self._confidences))
        self._state["bound"] = self._bound(most_mistakes)
        self._tell("done")

    def _tell(self, stage: Stage) -> None:
        self._state["stage"] = stage
        self._opened.span.emit(JOB_AGREEMENT, deepcopy(self._state))

    def _conclude(self) -> pd.DataFrame:
        if self._state["stage"] != "done":
            self._expect(0)
            self._state["bound"] = None
            self._tell("stopped")
        frame = super()._conclude()
        frame.attrs["agreement"] = self._state
        return frame

    def _remarks(self, usage: UsageStats) -> list[str]:
        own = [conclusion(self._state, bool(self.rows.faults))] if self._usable else []
        return [*own, *super()._remarks(usage)]

    def _more_columns(self) -> dict[str, Any]:
        sources = list(map(self._source_of, self.positions))
        confidences = [self._confidences.get(p, np.nan) for p in self.positions]
        return {
            "run_source": text_column(sources),
            "run_confidence": np.array(confidences, float),
            "run_input": text_column(list(map(self._inputs.get, self.positions))),
        }

    def _source_of(self, position: int) -> str | None:
        if position in self._confidences:
            return "student"
        outcome = self.outcomes[position]
        return "agent" if outcome.run_id and outcome.status in ("ok", "error") else None

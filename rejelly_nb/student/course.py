"""Choosing the rows of each round, from nothing but the seed and the answers so far."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from rejelly_nb.core.events.types import RoundKind
from rejelly_nb.student.audit import FAILED, UNASKED, Audit, risk_of
from rejelly_nb.student.classifier import MOST_LESSONS, Choices, Classifier, Guesses, doubts_of
from rejelly_nb.student.features import Features, Floats, Ints
from rejelly_nb.student.forecast import forecast, rows_to_find

Answer = tuple[str, ...]
"""A label for each field."""

_FIRST_SHARE, _FIRST_LEAST, _FIRST_MOST = 0.02, 100, 1_000
_GROWTH = 0.5  # a round adds at most this much to the rows so far
_SMALLEST_GROWTH = 0.125  # with less left to teach, it is time for the audit
_SMALLEST_ROUND = 20
_RANDOM_SHARE = 0.1  # these rows find the mistakes that the student is sure of
_MARKUP_OF_A_NEW_AUDIT = 1.5  # its price is a forecast, where the last one's result is known
_FEWEST_MISTAKES_TO_PROVE = 4  # to prove fewer, an audit must take nearly every row


class Round(NamedTuple):
    kind: RoundKind
    rows: Ints


def mistakes_allowed(rows: int, agree: float) -> int:
    return math.floor(rows * (1 - Fraction(str(agree))))


def is_worth_teaching(rows: int, agree: float) -> bool:
    return rows > _FIRST_LEAST and mistakes_allowed(rows, agree) >= _FEWEST_MISTAKES_TO_PROVE


class Course:
    """Call `next_round` and `take` in turn, until there is no round. Rows are numbered from 0.

    `names` identifies each row, and `text_of` gives its text in `features`. `answers` has each
    row's place in `known`. The rows that are `unasked` at the end take the guesses of `audit`.
    """

    def __init__(
        self, features: Features, text_of: Ints, names: Sequence[str], agree: float, seed: int = 0
    ) -> None:
        self._text_of, self._names, self._seed = text_of, names, seed
        self._classifier = Classifier(features, text_of)
        self._allowed = mistakes_allowed(len(names), agree)
        self._lessons: list[int] = []
        self._drawn = np.zeros(len(names), bool)
        self._guesses: Guesses | None = None
        self._audits = self._corrections = 0
        self.known: dict[Answer, int] = {}
        self.answers: Ints = np.full(len(names), UNASKED)
        self.audit: Audit | None = None
        self.could_answer = 0  # how many rows the student is expected to take, as it is now

    @property
    def unasked(self) -> Ints:
        return np.flatnonzero(self.answers == UNASKED)

    def take(self, rows: Ints, answers: Sequence[Answer | None]) -> None:
        """Note the agent's answers to a whole round. None stands for a row that it failed."""
        for row, answer in zip(rows.tolist(), answers, strict=True):
            if answer is None:
                self.answers[row] = FAILED
                continue
            self.answers[row] = self.known.setdefault(answer, len(self.known))
            if len(self._lessons) < MOST_LESSONS:
                self._lessons.append(row)

    def next_round(self) -> Round | None:
        unasked = self.unasked
        allowed = self._allowed - int(np.count_nonzero(self.answers == FAILED))
        excess = self.audit.most_mistakes_left(self.answers) - allowed if self.audit else math.inf
        if excess <= 0 or not len(unasked):
            return None
        if len(unasked) == len(self.answers):
            size = np.clip(_FIRST_SHARE * len(unasked), _FIRST_LEAST, _FIRST_MOST)
            return Round("sample", self._draw(unasked, int(size), "sample"))
        if allowed < _FEWEST_MISTAKES_TO_PROVE or not self._lessons:
            return self._give_up()
        return self._cheapest_round(unasked, allowed, excess)

    def _cheapest_round(self, unasked: Ints, allowed: int, excess: float) -> Round:
        """Go on with the last audit if that is cheaper than a new one, or else teach, or audit."""
        guesses, doubts = self._guess()
        queue = unasked[np.argsort(guesses.margins[unasked], kind="stable")]
        ahead = forecast(doubts[queue], allowed, risk_of(self._audits))
        if self.audit:
            suspects = self._suspects(self.audit, queue, guesses, doubts, excess)
            if len(suspects) <= _MARKUP_OF_A_NEW_AUDIT * ahead.rows:
                self._corrections += 1
                self.could_answer = len(queue) - len(suspects)
                return Round("correct", suspects)
        self.could_answer = len(queue) - ahead.rows
        asked = len(self.answers) - len(queue)
        if self.could_answer < _SMALLEST_ROUND and len(queue) <= asked:
            return self._give_up()
        # Rows that would be corrections are better sent now, when they also teach. That makes each
        # worth about two. And an audit far larger than all the teaching is better put off.
        size = min(max(ahead.corrections, ahead.audit - asked) // 2, int(_GROWTH * asked))
        if size >= max(_SMALLEST_ROUND, _SMALLEST_GROWTH * asked):
            return Round("teach", self._next_lessons(queue, size))
        sample = self._draw(unasked, ahead.audit, f"audit {self._audits}")
        self.audit = Audit(unasked, sample, guesses, risk_of(self._audits))
        self._audits, self._corrections = self._audits + 1, 0
        return Round("audit", sample)

    def _give_up(self) -> Round:
        self.could_answer = 0
        return Round("rest", self.unasked)

    def _guess(self) -> tuple[Guesses, Floats]:
        if self._guesses is None or self._classifier.lessons < len(self._lessons):
            lessons, choices = np.array(self._lessons), Choices(list(self.known))
            self._guesses = self._classifier.guess(lessons, self.answers[lessons], choices)
        # Rows that were chosen for being hard would make the student seem worse than it is.
        guesses, drawn = self._guesses, np.flatnonzero(self._drawn)
        wrong = (guesses.answers[drawn] != self.answers[drawn]).astype(float)
        return guesses, doubts_of(guesses.margins, drawn, wrong)

    def _suspects(
        self, audit: Audit, queue: Ints, guesses: Guesses, doubts: Floats, excess: float
    ) -> Ints:
        """The rows where the audited guesses are most likely wrong, by all that is known now."""
        has_changed = guesses.answers[queue] != audit.guesses.answers[queue]
        chances = np.where(has_changed, 1 - doubts[queue] / 2, doubts[queue])
        order = np.argsort(-chances, kind="stable")
        # Each try aims further past the mark, so that rounds stay few.
        wanted = (excess + math.sqrt(excess) + 1) * 1.5**self._corrections
        return queue[order[: rows_to_find(wanted, chances[order])]]

    def _next_lessons(self, queue: Ints, size: int) -> Ints:
        """A few random rows, and then those first in the queue. Repeats of a text go last."""
        random = self._draw(queue, int(_RANDOM_SHARE * size), "sample")
        queue = queue[~np.isin(queue, random)]
        is_first = np.zeros(len(queue), bool)
        is_first[np.unique(self._text_of[queue], return_index=True)[1]] = True
        return np.concatenate([random, queue[is_first], queue[~is_first]])[:size]

    def _draw(self, rows: Ints, size: int, purpose: str) -> Ints:
        """A uniform sample. A row's lot goes by its name, so other rows don't change it."""
        prefix = f"{self._seed} {purpose} "
        lots = [xxh3_64_intdigest((prefix + self._names[row]).encode()) for row in rows.tolist()]
        sample = rows[np.argsort(np.array(lots, np.uint64))[:size]]
        self._drawn[sample] = True
        return sample

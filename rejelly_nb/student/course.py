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
from rejelly_nb.student.forecast import Goal, forecast
from rejelly_nb.student.lessons import Neighbourhoods

Answer = tuple[str, ...]
"""A label for each field."""

_FIRST_SHARE, _FIRST_LEAST, _FIRST_MOST = 0.02, 100, 1_000
_GROWTHS = (0.25, 0.5)  # what a round of lessons may add to the rows so far
_SMALLEST_ROUND = 20
# The share of its neighbours' doubt that a lesson settles. A hard row says little about them.
_FIRST_REACH, _LATER_REACH = 0.9, 0.15
_TILT = 0.125  # doubts fall by about this share for each round's worth of rows in the queue
_WORTH_OF_A_LESSON = 0.5  # a mistake that the student learns from mends about this many others
_HOPE = 0.7  # doubts are scaled by this until an audit tests them, as it can make up a shortfall
_LARGEST_AUDIT = 4  # times the rows so far. A larger one is put off, as the student may catch on
_STEPS, _SMALLEST_STEP = 4, 100  # an audit is spread over rounds, so that it can stop early
_CAUTION = 0.5  # each round past those aims this many standard deviations further
_MARKUP_OF_A_NEW_AUDIT = 1.5  # its price is all forecast, and it takes more rounds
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
        self._names, self._seed = names, seed
        self._neighbourhoods = Neighbourhoods(features.neighbours, text_of)
        self._classifier = Classifier(features, text_of)
        self._allowed = mistakes_allowed(len(names), agree)
        self._lessons: list[int] = []
        self._guesses: Guesses | None = None
        self._margins: Floats = np.zeros(len(names))  # of the guesses, as the round was chosen
        self._checks: list[tuple[Floats, Floats]] = []  # for each round: margins, and mistakes
        self._audits = self._bets = 0
        self.known: dict[Answer, int] = {}
        self.answers: Ints = np.full(len(names), UNASKED)
        self.sample: Ints = np.arange(0)  # the rows of the first round that were drawn at random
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
        if self.audit:
            self.audit.settle(self.answers)
        if self._guesses:
            guesses = self.audit.guesses if self.audit else self._guesses.answers
            self._checks.append((self._margins[rows], guesses[rows] != self.answers[rows]))

    def next_round(self) -> Round | None:
        # The coins of a small bet may draw no row, and it counts all the same.
        while (chosen := self._choose()) and not len(chosen.rows):
            self.take(chosen.rows, [])
        return chosen

    def doubts(self) -> Floats:
        """Each guess's chance of being wrong. It is an estimate, and no part of the proof."""
        guesses, sample = self._guesses or self._guess(), self.sample
        # A hard lesson would make the student seem worse than it is, even if it were left out. So
        # it counts as it was guessed before it was asked, and only while that is recent.
        checks = [(guesses.margins[sample], guesses.answers[sample] != self.answers[sample])]
        checks += self._checks[-1 - self._bets :]
        return doubts_of(self._margins, *map(np.concatenate, zip(*checks, strict=True)))

    def _choose(self) -> Round | None:
        unasked = self.unasked
        allowed = self._allowed - int(np.count_nonzero(self.answers == FAILED))
        if not len(unasked) or (self.audit and self.audit.most_mistakes <= allowed):
            return None
        if len(unasked) == len(self.answers):
            return self._first_round()
        if allowed < _FEWEST_MISTAKES_TO_PROVE or not self._lessons:
            return self._give_up()
        return self._cheapest_round(unasked, allowed)

    def _first_round(self) -> Round:
        """Random rows, which show how often the student errs, and then typical ones."""
        size = int(np.clip(_FIRST_SHARE * len(self.answers), _FIRST_LEAST, _FIRST_MOST))
        shuffled = np.argsort(self._lots(self.unasked, "sample"))
        self.sample, rest = np.split(shuffled, [max(size // 2, _FIRST_LEAST)])
        size -= len(self.sample)
        typical = self._neighbourhoods.cover(rest, np.ones(len(rest)), size, _FIRST_REACH)
        return Round("sample", np.concatenate([self.sample, typical]))

    def _cheapest_round(self, unasked: Ints, allowed: int) -> Round:
        """Go on with the audit if that is cheaper than a new one, or else teach, or start one."""
        guesses, risk = self._guess(), risk_of(self._audits)
        self._margins = guesses.margins
        doubts = self.doubts()[unasked] * (1 if self._audits else _HOPE)
        lessons, rows = self._plan_lessons(doubts, Goal(allowed, -math.log(risk)))
        if audit := self.audit:
            # Where the student has changed its mind, its frozen guess trails by at least as much.
            self._margins = np.where(guesses.answers == audit.guesses, 1, -1) * guesses.margins
            suspicions, goal = self.doubts()[unasked], Goal(allowed, audit.owed, audit.staked)
            if forecast(suspicions, goal).rows <= _MARKUP_OF_A_NEW_AUDIT * rows:
                return self._bet(audit, suspicions, allowed)
            self.audit, self._margins, self._bets = None, guesses.margins, 0
        self.could_answer = max(len(unasked) - round(rows), 0)
        if self.could_answer < _SMALLEST_ROUND and 2 * len(unasked) <= len(self.answers):
            return self._give_up()
        if lessons:
            return self._teach(unasked, doubts, lessons)
        self.audit, self._audits = Audit(guesses.answers, unasked, risk), self._audits + 1
        return self._bet(self.audit, doubts, allowed)

    def _plan_lessons(self, doubts: Floats, goal: Goal) -> tuple[int, float]:
        """How many lessons to give before an audit, and the rows that both would take."""
        doubts, asked = np.sort(doubts)[::-1], len(self.answers) - len(doubts)
        # Mistakes in rows that are no more doubtful than most are noise, which teaches nothing.
        mended = _WORTH_OF_A_LESSON * np.maximum(doubts - np.median(doubts), 0)
        sizes = [int(growth * asked) for growth in _GROWTHS]
        sizes = [size for size in sizes if _SMALLEST_ROUND <= size < len(doubts)]
        rows = {}
        for size in (0, *sizes):
            share_left = max(1 - mended[:size].sum() / doubts[size:].sum(), 0.1)
            rows[size] = size + forecast(share_left * doubts[size:], goal).rows
        best = min(rows, key=rows.__getitem__)
        return max(rows) if rows[best] > _LARGEST_AUDIT * asked else best, rows[best]

    def _teach(self, unasked: Ints, doubts: Floats, size: int) -> Round:
        """Doubts come in coarse steps, so they are tilted towards the rows of least margin."""
        queue = np.argsort(self._margins[unasked], kind="stable")
        doubts = doubts[queue] * np.exp(-_TILT * np.arange(len(queue)) / size)
        rows = self._neighbourhoods.cover(unasked[queue], doubts, size, _LATER_REACH)
        return Round("teach", rows)

    def _bet(self, audit: Audit, doubts: Floats, allowed: int) -> Round:
        goal = Goal(allowed, audit.owed, audit.staked)
        steps_left = _STEPS - self._bets
        ahead = forecast(doubts, goal, _CAUTION * max(1 - steps_left, 0))
        steps = np.clip(ahead.rows / _SMALLEST_STEP, 1, max(steps_left, 1))
        bet = ahead.bet(doubts, goal, 1 / steps)
        rows = audit.draw(bet, self._lots(self.unasked, f"audit {self._audits} {self._bets}"))
        self._bets += 1
        self.could_answer = len(doubts) - max(len(rows), round(ahead.rows))
        return Round("audit", rows)

    def _give_up(self) -> Round:
        self.audit, self.could_answer = None, 0
        return Round("rest", self.unasked)

    def _guess(self) -> Guesses:
        if self._guesses is None or self._classifier.lessons < len(self._lessons):
            lessons = np.array(self._lessons)
            choices = Choices(list(self.known), self.answers[lessons])
            self._guesses = self._classifier.guess(lessons, choices)
        return self._guesses

    def _lots(self, rows: Ints, purpose: str) -> Floats:
        """Uniform from 0 to 1. A row's lot goes by its name, so other rows don't change it."""
        prefix = f"{self._seed} {purpose} "
        lots = [xxh3_64_intdigest((prefix + self._names[row]).encode()) for row in rows.tolist()]
        return (np.array(lots, np.uint64) >> 11) / 2**53

"""The proof: a bound on the mistakes of a frozen student, which may be read after any round.

Freeze a guess for each row. Which of them are wrong is now a fixed fact, though we don't know it.
A row that the agent would fail counts as wrong.

A round of the audit has a `stake`, s >= 0, and gives each unasked row a chance p of being drawn,
which is above 1 - exp(-s). Each row then tosses its own coin. The stake and the chances may depend
on anything that is known before the round, so doubtful rows can be drawn more often.

Now imagine a gambler who knows the mistakes, and starts with a wealth of 1. In each round, for each
mistake not yet found, the wealth is multiplied by

    exp(s)                        if the row is not drawn, and
    (1 - (1 - p) * exp(s)) / p    if it is.

That factor is positive, its mean is exactly 1, and the coins are independent. So the game is fair,
and by Ville's inequality the chance that the wealth ever reaches 1 / risk is at most `risk`.

We can work the wealth out, but for one number. Each mistake that was found has contributed factors
that we know, whose product is F. Each of the L that are left has contributed exp(S), where S is the
sum of the stakes. So, except with a chance of `risk`, it is true after every round at once that

    F * exp(S * L) < 1 / risk,   that is,   L < (log(1 / risk) - log(F)) / S.

Nothing is approximated, and nothing is assumed of the data or of the student. A mistake found in a
row that was sure to be drawn lowers the bound by one. One found in a row with little chance raises
it, as it stands for many others.

A job may need several audits. Their risks add up to less than `RISK`, so with that chance at most,
any of their bounds is false. Nothing else in this package bears on the promise, only on the price.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rejelly_nb.student.features import Floats, Ints

RISK = 0.05
_SHARE_OF_RISK = 0.9  # each audit takes this much of what is left, as a second is rare
UNASKED, FAILED = -1, -2
"""In an array of answers, these stand where the agent has given none."""


class Bet(NamedTuple):
    """A round of an audit, before its coins are tossed. `chances` has one for each unasked row."""

    stake: float
    chances: Floats


def risk_of(earlier_audits: int) -> float:
    return RISK * _SHARE_OF_RISK * (1 - _SHARE_OF_RISK) ** earlier_audits


def log_factors(stake: "float | Floats", chances: Floats) -> Floats:
    """What finding a mistake does to the logarithm of the wealth."""
    logs: Floats = np.log1p(-np.expm1(stake) * (1 - chances) / chances)
    return logs


class Audit:
    """Call `draw` and `settle` in turn. `guesses` has an answer for each row, and never changes."""

    def __init__(self, guesses: Ints, unasked: Ints, risk: float) -> None:
        self.guesses = guesses
        self.staked = 0.0  # S
        self.owed = -math.log(risk)  # log(1 / risk) - log(F)
        self.most_mistakes = len(unasked)  # among the rows that are still unasked
        self.even_sample: Ints = unasked[:0]  # rows that were drawn whatever their doubts
        self._left, self._drawn = unasked, unasked[:0]
        self._bet = Bet(0, np.zeros(0))  # the latest, with the chances of the rows that it drew

    def draw(self, bet: Bet, lots: Floats) -> Ints:
        """The rows to ask. Each unasked row has a lot, which is uniform from 0 to 1."""
        is_drawn = lots < bet.chances
        self._drawn, self._bet = self._left[is_drawn], Bet(bet.stake, bet.chances[is_drawn])
        self.even_sample = np.append(self.even_sample, self._left[lots < bet.chances.min()])
        self._left = self._left[~is_drawn]
        return self._drawn

    def settle(self, answers: Ints) -> None:
        """Tighten the bound, once `answers` has every row that was drawn."""
        found = self._bet.chances[self.are_wrong(self._drawn, answers)]
        self.owed -= float((self.staked + log_factors(self._bet.stake, found)).sum())
        self.staked += self._bet.stake
        # The bounds of all rounds hold together, so an earlier one still serves if it is better.
        bounds = [self.most_mistakes - len(found), len(self._left), self.owed // self.staked]
        self.most_mistakes = max(0, int(min(bounds)))

    def are_wrong(self, rows: Ints, answers: Ints) -> NDArray[np.bool_]:
        """A row that the agent failed is a mistake too."""
        wrong: NDArray[np.bool_] = answers[rows] != self.guesses[rows]
        return wrong

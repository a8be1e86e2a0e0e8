"""The proof: an exact bound on the mistakes of a frozen student.

Fix some rows, and a guess for each. An unknown number of the guesses are wrong, and the number of
those in a uniform sample is hypergeometric. That gives a bound on them all, which fails with a
chance of at most `risk`, whatever the data and the student are.

Each wrong guess that the agent's answer replaces, in the sample or later, is one mistake fewer.
That is counting and not inference, so later rows may be chosen in any way.

A job may need several audits. Their risks add up to less than `RISK`, so with that chance at most,
any of their bounds is false. Nothing else in this package bears on the promise, only on the price.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from scipy.stats import hypergeom

from rejelly_nb.student.classifier import Guesses, doubts_of
from rejelly_nb.student.features import Floats, Ints

RISK = 0.05
_SHARE_OF_RISK = 0.8  # each audit takes this much of what is left
UNASKED, FAILED = -1, -2
"""In an array of answers, these stand where the agent has given none."""


def risk_of(earlier_audits: int) -> float:
    return RISK * _SHARE_OF_RISK * (1 - _SHARE_OF_RISK) ** earlier_audits


def most_mistakes(rows: int, sampled: int, found: int, risk: float) -> int:
    """The most mistakes among `rows` with which finding so few has a chance above `risk`."""

    def is_ruled_out(mistakes: int) -> bool:
        return bool(hypergeom.cdf(found, rows, mistakes, sampled) <= risk)

    return found - 1 + bisect_left(range(found, rows - sampled + found + 1), True, key=is_ruled_out)


@dataclass(frozen=True, slots=True)
class Audit:
    """`sample` is drawn uniformly from `pool`. `guesses` were made before that, for all rows."""

    pool: Ints
    sample: Ints
    guesses: Guesses
    risk: float

    def mistakes_in(self, rows: Ints, answers: Ints) -> int:
        """A row that the agent failed is one too."""
        given = answers[rows]
        return int(np.count_nonzero((given != UNASKED) & (given != self.guesses.answers[rows])))

    def most_mistakes_left(self, answers: Ints) -> int:
        """The bound for the rows that the agent has not been asked. It has had all the sample."""
        found = self.mistakes_in(self.sample, answers)
        most = most_mistakes(len(self.pool), len(self.sample), found, self.risk)
        left = most - self.mistakes_in(self.pool, answers)
        return max(0, min(left, int(np.count_nonzero(answers == UNASKED))))

    def confidences(self, answers: Ints) -> Floats:
        """Each guess's chance of being right, going by the sample. It is no part of the proof."""
        wrong = answers[self.sample] != self.guesses.answers[self.sample]
        return 1 - doubts_of(self.guesses.margins, self.sample, wrong.astype(float))

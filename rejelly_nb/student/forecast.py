"""The cheapest bet that ends an audit, if the student's doubts are right. It sets only the price.

For a given stake, the fewest rows are drawn when each row's chance grows about as the square root
of its doubt, as in Neyman's allocation, up to a `cut` from which rows are sure to be drawn. So the
search is over those two numbers.
"""

import math
from typing import NamedTuple

import numpy as np

from rejelly_nb.student.audit import Bet, log_factors
from rejelly_nb.student.features import Floats

_STRATA, _STAKES_TRIED, _HALVINGS = 64, 32, 14
_LOWEST_CUT, _HIGHEST_CUT = 1e-5, 1e3
_TINY = 1e-12
_HIGHEST_STAKE = 3.0  # every row's chance is then above 95%
_MOST_ODDS = 2.0  # one mistake in a row that seemed safe divides the wealth by about three at most


class Goal(NamedTuple):
    """The mistakes that may be left, and where the audit stands. See `Audit` for the others."""

    allowed: float
    owed: float
    staked: float = 0.0


class Forecast(NamedTuple):
    stake: float
    cut: float
    rows: float

    def bet(self, doubts: Floats, goal: Goal, share: float) -> Bet:
        """That share of the whole bet. Each chance shrinks with the least that is fair."""
        stake = -math.log1p(share * math.expm1(-self.stake))
        return Bet(stake, share * _chances(doubts, self.stake, self.cut, goal))


def forecast(doubts: Floats, goal: Goal, caution: float = 0.0) -> Forecast:
    """The bet reaches the goal with luck that is `caution` standard deviations below the mean."""
    sizes, means = _strata(doubts)
    stakes = np.geomspace(0.1 / (goal.allowed + 1), _HIGHEST_STAKE, _STAKES_TRIED)[:, None]
    low, high = np.full_like(stakes, _LOWEST_CUT), np.full_like(stakes, _HIGHEST_CUT)
    for _ in range(_HALVINGS):
        cuts = np.sqrt(low * high)
        chances = _chances(means, stakes, cuts, goal)
        finds, gains = means * chances, goal.staked + log_factors(stakes, chances)
        spread = np.sqrt((finds * (1 - finds) * gains**2) @ sizes)
        owed = goal.owed - (finds * gains) @ sizes + caution * spread
        is_enough = owed[:, None] < (goal.staked + stakes) * (goal.allowed + 1)
        low, high = np.where(is_enough, cuts, low), np.where(is_enough, high, cuts)
    rows = _chances(means, stakes, low, goal) @ sizes
    best = rows.argmin()
    return Forecast(stakes[best].item(), low[best].item(), rows[best].item())


def _strata(doubts: Floats) -> tuple[Floats, Floats]:
    """The sizes and mean doubts of groups of like rows. The most doubtful groups are smallest."""
    ends = np.unique(np.geomspace(1, len(doubts), _STRATA).round().astype(int))
    sizes = np.diff(ends, prepend=0)
    return sizes.astype(float), np.add.reduceat(np.sort(doubts)[::-1], ends - sizes) / sizes


def _chances(doubts: Floats, stake: "float | Floats", cut: "float | Floats", goal: Goal) -> Floats:
    """Where one more draw is worth as much in every row. All are above the least that is fair."""
    worth = (goal.staked + stake) * np.maximum(cut / (doubts + _TINY) - 1, _TINY)
    odds = np.sqrt(2 * worth) + 2 * worth / 3  # this nearly solves odds - log(1 + odds) = worth
    chances: Floats = np.minimum(-np.expm1(-stake) * (1 + 1 / np.minimum(odds, _MOST_ODDS)), 1)
    return chances

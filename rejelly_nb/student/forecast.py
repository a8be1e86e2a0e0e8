"""How many more rows the agent must answer, if the student's doubts are right."""

from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from rejelly_nb.student.features import Floats, Ints

_SMALLEST_AUDIT = 30
_SIZES_TRIED = 40
_HINDSIGHT = 0.5
# Equally likely results of an audit, in standard deviations. They are spread wider than chance
# alone would spread them, as the doubts are estimates too.
_LUCK = 1.3 * norm.ppf(np.linspace(0.1, 0.9, 5))[:, None]


class Forecast(NamedTuple):
    """The best size for an audit now, and the corrections that would follow it."""

    audit: int
    corrections: int
    rows: int  # both together, allowing for bad luck


def rows_to_find(mistakes: "float | Floats", doubts: Floats) -> Ints:
    """How many rows hold that many mistakes, if they are taken in the order of `doubts`."""
    found = np.concatenate([[0], np.cumsum(doubts)])
    return np.minimum(np.searchsorted(found, mistakes), len(doubts))


def forecast(doubts: Floats, allowed: int, risk: float) -> Forecast:
    """A larger audit gives a tighter bound, which fewer corrections bring down to `allowed`."""
    rows, rate, z = len(doubts), doubts.mean(), norm.isf(risk)
    sizes = np.geomspace(min(_SMALLEST_AUDIT, rows), rows, _SIZES_TRIED).round()
    unsampled = 1 - sizes / rows
    seen = np.clip(rate + _LUCK * np.sqrt(rate * (1 - rate) * unsampled / sizes), 0, 1)
    # Wilson's bound, with a continuity correction, is close to the exact one and far quicker.
    share, pull = np.minimum(seen + 0.5 / sizes, 1), z * z * unsampled / sizes
    bound = (share + pull / 2 + np.sqrt(pull * share * (1 - share) + pull**2 / 4)) / (1 + pull)
    excess = bound * rows - seen * sizes - allowed
    # The audit teaches too, so doubtful mistakes are found sooner. The sure ones are not.
    chances = np.minimum(doubts + _HINDSIGHT * np.maximum(doubts - np.median(doubts), 0), 1)
    corrections = rows_to_find(excess / np.maximum(unsampled, 1 / rows), chances) * unsampled
    totals = sizes + corrections.mean(axis=0)
    best = totals.argmin()
    return Forecast(int(sizes[best]), int(np.median(corrections[:, best])), int(totals[best]))

"""Whether one arm beats another, from their scores on the same rows."""

import math
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from rejelly_nb.evaluation.intervals import Floats

_FALSE_ALARMS = 0.05
_POWER = 0.8
_SMALL_SHARE = 0.02  # of the scores' span: the difference to plan for when none was seen
_FEW_DIFFERING = 20
_GRID = (np.arange(400) + 0.5) / 400


class Difference(NamedTuple):
    """The mean gain over the baseline on the `paired` rows, which both arms have a score for."""

    diff: float = math.nan
    diff_low: float = math.nan
    diff_high: float = math.nan
    fixed: int | None = None
    broken: int | None = None
    p_value: float = math.nan
    paired: int | None = None
    verdict: str | None = None
    rows_needed: int | None = None


def differences(baseline: Floats, others: list[Floats]) -> list[Difference]:
    """Each arm against the baseline. A NaN is a row with no score.

    Bonferroni's correction allows for the number of arms. Unlike Holm's, it has intervals that
    always agree with its p-values.
    """
    shared = [~np.isnan(baseline + scores) for scores in others]
    tests = sum(bool(rows.any()) for rows in shared)
    return [
        _difference(baseline[rows], scores[rows], tests) if rows.any() else Difference()
        for scores, rows in zip(others, shared, strict=True)
    ]


def _difference(before: Floats, after: Floats, tests: int) -> Difference:
    # Rounding keeps 0.1 + 0.2 from counting as a gain over 0.3.
    gains = np.where(np.isclose(after, before, rtol=1e-12, atol=0), 0, after - before)
    both, tail = np.concatenate([before, after]), _FALSE_ALARMS / 2 / tests
    span = 1 if both.min() >= 0 and both.max() <= 1 else float(np.ptp(both)) or 1
    is_binary = bool(np.isin(both, (0, 1)).all())
    # Each side gives a lower bound, and the one-sided p-value of a gain.
    sides = [
        _exact_side(each, tail) if is_binary else _t_side(each, tail, span)
        for each in (gains, -gains)
    ]
    (low, p_better), (negated_high, p_worse) = sides
    p_value = min(1, 2 * min(p_better, p_worse) * tests)
    verdict = "can't tell" if p_value >= _FALSE_ALARMS else "better" if low > 0 else "worse"
    return Difference(
        diff=_mean(gains),
        diff_low=low,
        diff_high=-negated_high,
        fixed=int((gains > 0).sum()),
        broken=int((gains < 0).sum()),
        p_value=p_value,
        paired=len(gains),
        verdict=verdict,
        rows_needed=_rows_needed(gains, tail, span) if p_value >= _FALSE_ALARMS else None,
    )


def _mean(gains: Floats) -> float:
    """Gains that cancel give 0, and no rounding error."""
    mean = float(gains.mean())
    return mean if abs(mean) > 1e-9 * np.abs(gains).max() else 0.0


def _exact_side(gains: Floats, tail: float) -> tuple[float, float]:
    """McNemar's exact test, and a bound that is above 0 just when that test finds a gain.

    The bound is that of `intervals.py`: the Bayesian bootstrap, with one unseen row that broke.
    A mean gain is the share of rows that changed, times the balance of fixed and broken among
    them, and each of those has a beta distribution.
    """
    stats, optimize = _scipy("stats"), _scipy("optimize")
    fixed, broken, same = (int(rows.sum()) for rows in (gains > 0, gains < 0, gains == 0))
    p_value = float(stats.binom.sf(fixed - 1, fixed + broken, 0.5))
    if not fixed:
        return -float(stats.beta.isf(tail, broken + 1, same)) if same else -1, p_value
    changed = stats.beta.ppf(_GRID, fixed + broken + 1, same) if same else np.ones(1)

    def excess(gain: float) -> float:
        balance = np.clip((1 + gain / changed) / 2, 0, 1)
        return float(_scipy("special").betainc(fixed, broken + 1, balance).mean() - tail)

    return float(optimize.brentq(excess, -1, 1)), p_value


def _t_side(gains: Floats, tail: float, span: float) -> tuple[float, float]:
    """The paired t-test. Where few rows differ it is too sure, so it gets an unseen bad row."""
    if (differing := np.count_nonzero(gains)) < _FEW_DIFFERING:
        # The fewer that differ, the less they say about how large a change can be.
        gains = np.append(gains, -max(np.abs(gains).max(), span / (differing + 1)))
    mean, error = float(gains.mean()), float(gains.std(ddof=1)) / math.sqrt(len(gains))
    if not error:
        return mean, float(mean <= 0)
    t, freedom = _scipy("stats").t, len(gains) - 1
    return mean - float(t.isf(tail, freedom)) * error, float(t.sf(mean / error, freedom))


def _rows_needed(gains: Floats, tail: float, span: float) -> int:
    """How many rows in all would show a gain of this size, four times in five."""
    gain = abs(_mean(gains)) or _SMALL_SHARE * span
    step = float(np.abs(gains).max()) or span
    square = max(float(np.mean(gains**2)), gain * step * (not gains.any()))
    sure, likely = _scipy("stats").norm.isf([tail, 1 - _POWER])
    spreads = sure * math.sqrt(square) + likely * math.sqrt(max(square - gain**2, 0))
    # The tests are cautious where few rows differ, and no fewer than six can ever show a gain.
    rows = max((spreads / gain) ** 2 + step / gain, -math.log2(tail), len(gains) * 1.2)
    unit = 10 ** max(int(math.log10(rows)) - 1, 0)
    return int(math.ceil(rows / unit) * unit)


def _scipy(module: str) -> Any:
    return import_module(f"scipy.{module}")

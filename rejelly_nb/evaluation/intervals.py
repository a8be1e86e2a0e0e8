"""95% ranges from small samples.

Both use the Bayesian bootstrap, with one unseen value added at the end that is being bounded. For
scores of 0 and 1, that gives the Clopper-Pearson interval.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_TAIL = 0.025
_ROUNDING = 1e-12
# Costs have long right tails, so the unseen value is put this many times as far above the median as
# the highest that was seen.
_UNSEEN_REACH = 4


class Range(NamedTuple):
    value: float
    low: float
    high: float


class Sample(NamedTuple):
    """The rows that were drawn, and the chance that each had."""

    places: NDArray[np.intp]
    chances: Floats


def draw(sizes: Floats, uniforms: Floats, count: int) -> Sample:
    """Priority sampling: long rows are likelier, as they carry more of the total.

    `uniforms` are random, from 0 to 1. With the same ones, a larger sample contains a smaller one.
    """
    if count >= len(sizes):
        return Sample(np.arange(len(sizes)), np.ones(len(sizes)))
    weights = 1 + sizes / max(sizes.mean(), 1)
    order = np.argsort(keys := uniforms / weights)
    places = np.sort(order[:count])
    return Sample(places, np.minimum(1, weights[places] * keys[order[count]]))


def total_range(values: Floats, sample: Sample, sizes: Floats) -> Range:
    """The total over all rows, of which `sizes` is known, from the `values` of the sample."""
    seen, unseen = float(values.sum()), len(sizes) - len(values)
    if not unseen or not seen:
        return Range(seen, seen * (1 - _ROUNDING), seen * (1 + _ROUNDING))
    expected = _expected(values, sample, sizes)
    ratios = values / expected[sample.places]
    rest = float(np.delete(expected, sample.places).sum())
    # Weight each sampled row by how much of the unsampled total it represents. A row that was sure
    # to be drawn represents almost none.
    shares = expected[sample.places] * np.maximum(1 / sample.chances - 1, 1e-9)
    middle, lowest, highest = np.median(ratios), ratios.min(), ratios.max()
    ends = max(0, 2 * lowest - middle), middle + _UNSEEN_REACH * (highest - middle)
    # The unsampled rows vary by chance too, which widens the range when there are few of them.
    counts = np.full(len(values), unseen / len(sizes))
    ratio = _mean_range(ratios, counts, shares / shares.mean(), ends)
    value, low, high = (seen + rest * each for each in ratio)
    return Range(value, low * (1 - _ROUNDING), high * (1 + _ROUNDING))


def total_range_with_one_offs(
    values: Floats, sample: Sample, sizes: Floats, one_off: NDArray[np.bool_]
) -> Range:
    """`total_range`, where the `one_off` values are added once and predict no other row."""
    own, places = float(values[one_off].sum()), sample.places[~one_off]
    others = Sample(places - np.cumsum(one_off)[~one_off], sample.chances[~one_off])
    rest = total_range(values[~one_off], others, np.delete(sizes, sample.places[one_off]))
    return Range(*(own + each for each in rest))


def score_range(scores: Floats) -> Range:
    values, counts = np.unique(scores, return_counts=True)
    ends = (0, 1) if values[0] >= 0 and values[-1] <= 1 else (values[0], values[-1])
    return _mean_range(values, counts.astype(float), np.ones(len(values)), ends)


def _expected(values: Floats, sample: Sample, sizes: Floats) -> Floats:
    """Predict each row's value from its size, by a fitted line that is positive and never falls."""
    known, weights = sizes[sample.places], 1 / sample.chances
    mean, mean_size = np.average(values, weights=weights), np.average(known, weights=weights)
    spread = np.average((known - mean_size) ** 2, weights=weights)
    joint = np.average((known - mean_size) * (values - mean), weights=weights)
    slope = np.clip(joint / max(spread, 0.01), 0, 0.999 * mean / max(mean_size, 1))
    return np.asarray(mean + slope * (sizes - mean_size))


def _mean_range(values: Floats, counts: Floats, shares: Floats, ends: tuple[float, float]) -> Range:
    random = np.random.default_rng(0)
    draws = int(np.clip(4e6 // len(values), 200, 5_000))
    weights = random.gamma(counts, size=(draws, len(values))) * shares
    unseen = random.gamma(min(1, counts.min()), size=draws)
    sums, totals = weights @ values, weights.sum(axis=1) + unseen + np.finfo(float).tiny
    low, high = ((sums + unseen * end) / totals for end in ends)
    mean = float(np.average(values, weights=counts * shares))
    return Range(
        mean,
        min(mean, float(np.quantile(low, _TAIL))),
        max(mean, float(np.quantile(high, 1 - _TAIL))),
    )

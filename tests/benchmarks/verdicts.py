"""How often `compare` is right, on simulated scores: `python -m tests.benchmarks.verdicts`."""

import sys

import numpy as np

from rejelly_nb.evaluation.paired import differences


def right_or_wrong(random, rows, broken, fixed):
    """A baseline that is right on 80% of rows, and arms that change these shares of all rows."""
    baseline = random.random(rows) < 0.8

    def arm():
        flips = random.random(rows) < np.where(baseline, broken / 0.8, fixed / 0.2)
        return (baseline ^ flips).astype(float)

    return baseline.astype(float), arm


def ratings(random, rows, broken, fixed):
    """Marks out of 5, of which an arm lowers some by 1 to 3, and raises some by 2."""
    baseline = random.integers(2, 5, rows).astype(float)

    def arm():
        chance, drop = random.random(rows), random.integers(1, 4, rows)
        return baseline - (chance < broken) * drop + (chance > 1 - fixed) * 2

    return baseline, arm


def similarities(random, rows, broken, fixed):
    """Numbers that differ on every row."""
    baseline = random.random(rows)
    return baseline, lambda: baseline + random.normal(fixed - broken, 0.15, rows)


KINDS = {right_or_wrong: 1, ratings: 2, similarities: 1}  # the mean size of a change


def trials(kind, rows, broken, fixed, arms, count):
    random = np.random.default_rng(0)
    for _ in range(count):
        baseline, arm = kind(random, rows, broken, fixed)
        yield differences(baseline, [arm() for _ in range(arms - 1)])


def false_alarms(kind, rows, arms, count):
    """How often any of several equal arms is called better or worse."""
    results = trials(kind, rows, 0.08, 0.08, arms, count)
    return np.mean([any(each.verdict != "can't tell" for each in found) for found in results])


def coverage(kind, rows, broken, fixed, arms, count):
    """How often all the intervals hold the true difference."""
    true = (fixed - broken) * KINDS[kind]
    results = trials(kind, rows, broken, fixed, arms, count)
    return np.mean([all(e.diff_low <= true <= e.diff_high for e in found) for found in results])


def accepted(kind, rows, loss, arms, count):
    """How often `cheapest(within=0.02)` would take any of several arms that lose this much."""
    results = trials(kind, rows, 0.005 + loss / KINDS[kind], 0.005, arms, count)
    return np.mean([any(each.diff_low >= -0.02 for each in found) for found in results])


def power(kind, broken, fixed, count):
    """The median advice from 100 rows, and how often that many rows then find the gain."""
    pilots = trials(kind, 100, broken, fixed, 2, count)
    true = (fixed - broken) * KINDS[kind]
    typical = [e for (e,) in pilots if e.rows_needed and abs(e.diff - true) <= 0.26 * true]
    rows = int(np.median([each.rows_needed for each in typical]))
    return rows, np.mean(
        [e.verdict == "better" for (e,) in trials(kind, rows, broken, fixed, 2, count)]
    )


def main(count):
    for kind in KINDS:
        sizes, changes = (20, 100, 1_000), ((0.03, 0), (0.02, 0.08), (0.15, 0.15))
        alarms = [false_alarms(kind, rows, arms, count) for rows in sizes for arms in (2, 5)]
        covered = [coverage(kind, n, *each, 3, count) for n in sizes for each in changes]
        taken = [accepted(kind, rows, 0.021, 3, count) for rows in sizes]
        print(kind.__name__)
        print("  false alarms", np.round(alarms, 3))
        print("  coverage", np.round(covered, 3))
        print("  cheapest takes a worse arm", np.round(taken, 3))
        print("  cheapest takes an equal arm on 1,000 rows", accepted(kind, 1_000, 0, 2, count))
        gains = ((0, 0.02), (0.04, 0.06)) if kind is similarities else ((0, 0.03), (0.04, 0.08))
        print("  advised rows, and their power", [power(kind, *each, count) for each in gains])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000)

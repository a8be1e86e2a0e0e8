"""Scoring the rows of one arm of a comparison, and summing them up."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from rejelly_nb.analysis.columns import in_nano_usd
from rejelly_nb.core.middleware import settle
from rejelly_nb.core.values.wording import NANO_PER_USD
from rejelly_nb.evaluation.intervals import Floats, Range, score_range
from rejelly_nb.jobs.job import Job

Score = Callable[[Any, Any], Any]


async def score_rows(
    job: Job, table: "pd.DataFrame | pd.Series[Any]", score: Score | None
) -> Floats:
    """A score for each row that was answered, and NaN for the others."""
    scores = np.full(len(table), np.nan)
    # Otherwise `iloc` would turn the ints of a numeric row into floats.
    cells = table.astype(object)
    for position in job.positions:
        if score and (outcome := job.outcomes[position]).status == "ok":
            given = await settle(score(cells.iloc[position], outcome.value))
            if pd.isna(given) is True:
                continue
            if not isinstance(given, Real | np.bool_) or np.isinf(float(given)):
                raise TypeError(
                    f"score must give a bool, a finite number or None, not {given!r:.60}. Mend it "
                    "and compare again: stored replies are not paid for twice."
                )
            scores[position] = given
    return scores


def score_failures(jobs: Sequence[Job], scores: Sequence[Floats]) -> None:
    """Give failed rows the worst score. Leaving them out would flatter an arm that fails often."""
    worst = np.nanmin(np.concatenate([[0], *scores]))
    for job, each in zip(jobs, scores, strict=True):
        failed = [p for p, outcome in job.outcomes.items() if outcome.status == "error"]
        each[[position for position in failed if position not in job.rows.faults]] = worst


def measure_arm(job: Job, frame: pd.DataFrame) -> dict[str, Any]:
    """Summarise one arm. Cost and latency ignore reuse, so that a rerun gives the same figures."""
    ran = [o for o in job.outcomes.values() if o.run_id and o.status in ("ok", "error")]
    costs = pd.Series([o.full_usd for o in ran if not o.turned_away], dtype=float)
    seconds = pd.Series([o.full_seconds for o in ran if o.status == "ok"], dtype=float)
    scores = frame["run_score"].dropna().to_numpy()
    score = score_range(scores) if len(scores) else Range(np.nan, np.nan, np.nan)
    return {
        "rows": len(ran),
        "failed": sum(outcome.status == "error" for outcome in ran),
        "not_run": len(frame) - len(ran),
        "score": score.value,
        "score_low": score.low,
        "score_high": score.high,
        "cost_per_1k_usd": in_nano_usd(costs).mean(skipna=False) * 1000 / NANO_PER_USD,
        "latency_p50_s": seconds.quantile(0.5),
        "latency_p95_s": seconds.quantile(0.95),
        "spent_usd": in_nano_usd(frame["run_cost_usd"]).sum(skipna=False) / NANO_PER_USD,
        "models": ", ".join(frame.attrs["models"]),
    }

"""The table of a comparison: a row for each arm."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from rejelly_nb.analysis.columns import in_nano_usd
from rejelly_nb.core.values.wording import NANO_PER_USD
from rejelly_nb.evaluation.intervals import Floats, Range, score_range
from rejelly_nb.evaluation.paired import Difference, differences
from rejelly_nb.evaluation.trial import Trial
from rejelly_nb.jobs.job import Job

_COUNTS = dict.fromkeys(("fixed", "broken", "paired", "rows_needed"), "Int64")


def summary_table(trials: Sequence[Trial]) -> pd.DataFrame:
    uncached = shares_a_cache(trials)
    by_score = {name: _score_columns(trials, name) for name in trials[0].scores}
    parts = [
        pd.DataFrame([_counts(trial.job) for trial in trials]),
        next(iter(by_score.values())) if by_score else _score_columns(trials, None),
        *(each.add_suffix(f".{name}") for name, each in by_score.items() if name),
        pd.DataFrame([_costs(trial, uncached) for trial in trials]),
    ]
    index = pd.MultiIndex.from_tuples([trial.key for trial in trials], names=["agent", "model"])
    return pd.concat(parts, axis=1).set_axis(index)


def shares_a_cache(trials: Sequence[Trial]) -> bool:
    """Whether one arm may have read from a prompt cache what another paid to put there."""
    arms_on = Counter(model for trial in trials for model in trial.frame.attrs["models"])
    cached = [trial for trial in trials if any(trial.traffic.cache_savings.values())]
    return any(arms_on[model] > 1 for trial in cached for model in trial.frame.attrs["models"])


def _ran(job: Job) -> list[int]:
    return [p for p, o in job.outcomes.items() if o.run_id and o.status in ("ok", "error")]


def _counts(job: Job) -> dict[str, int]:
    ran = _ran(job)
    failed = sum(job.outcomes[position].status == "error" for position in ran)
    return {"rows": len(ran), "failed": failed, "not_run": len(job.positions) - len(ran)}


def _score_columns(trials: Sequence[Trial], name: str | None) -> pd.DataFrame:
    """With no name they are empty, so that a table has the same columns with or without a score."""
    scores = [np.empty(0) if name is None else trial.scores[name].values for trial in trials]
    means = pd.DataFrame(map(_mean, scores)).set_axis(["score", "score_low", "score_high"], axis=1)
    against_first = pd.DataFrame([Difference(), *differences(scores[0], scores[1:])])
    return means.join(against_first.astype(_COUNTS | {"verdict": "string"}))


def _mean(scores: Floats) -> Range:
    given = scores[~np.isnan(scores)]
    return score_range(given) if len(given) else Range(np.nan, np.nan, np.nan)


def _costs(trial: Trial, uncached: bool) -> dict[str, Any]:
    """Cost and latency ignore reuse, so that a rerun gives the same figures."""
    job, ran = trial.job, len(_ran(trial.job))
    answered = [outcome for outcome in job.outcomes.values() if outcome.status == "ok"]
    seconds = pd.Series([outcome.full_seconds for outcome in answered], dtype=float)
    costs = _full_nano_usd(job, trial.traffic.cache_savings if uncached else {})
    # A cap may have stopped a judge, so its mean cost is scaled up to all the rows it was given.
    judged_nano = sum(
        _full_nano_usd(judging, {}).mean(skipna=False) * len(judging.positions)
        for judging in trial.judgings
    )
    return {
        "cost_per_1k_usd": costs.mean(skipna=False) * 1000 / NANO_PER_USD,
        "latency_p50_s": seconds.quantile(0.5),
        "latency_p95_s": seconds.quantile(0.95),
        "spent_usd": _spent([job]),
        "score_cost_per_1k_usd": judged_nano * 1000 / NANO_PER_USD / max(ran, 1),
        "score_spent_usd": _spent(trial.judgings),
        "models": ", ".join(trial.frame.attrs["models"]),
    }


def _full_nano_usd(job: Job, surcharges: Mapping[int, float]) -> "pd.Series[float]":
    positions = [position for position in _ran(job) if not job.outcomes[position].turned_away]
    costs = pd.Series([job.outcomes[position].full_usd for position in positions], dtype=float)
    return in_nano_usd(costs + np.array([surcharges.get(position, 0) for position in positions]))


def _spent(jobs: Sequence[Job]) -> float:
    costs = pd.Series([o.cost_usd for job in jobs for o in job.outcomes.values()], dtype=float)
    return float(in_nano_usd(costs).sum(skipna=False)) / NANO_PER_USD

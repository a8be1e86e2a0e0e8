"""The scores of a comparison, each a function or a column, and giving them to an arm's rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.evaluation.intervals import Floats
from rejelly_nb.evaluation.judging import Judge, score_plainly
from rejelly_nb.evaluation.labels import Labelled, Labels
from rejelly_nb.jobs.job import Job

ScoreFunction = Callable[[Any, Any], Any]
Score = ScoreFunction | str | Mapping[str, ScoreFunction | str]
Scorer = ScoreFunction | Labels


@dataclass(slots=True)
class Scored:
    """One score of each of an arm's rows, or NaN. `judging` is the job that its agents ran in."""

    values: Floats
    labelled: Labelled | None = None
    judging: Job | None = None


def scorers_of(score: Score | None, data: pd.DataFrame) -> dict[str, Scorer]:
    """Each score by its name. One that is given alone has the name ""."""
    named = {} if score is None else score if isinstance(score, Mapping) else {"": score}
    for name, each in named.items():
        if not isinstance(name, str) or not (callable(each) or isinstance(each, str)):
            raise TypeError(
                "score must be the name of a column, a function of (row, answer), or a dict that "
                f"gives names to several of those, not {score!r:.60}."
            )
    return {
        n: Labels(n, each, data) if isinstance(each, str) else each for n, each in named.items()
    }


def score_by_labels(job: Job, labels: Labels) -> Scored:
    outcomes = [job.outcomes[position] for position in job.positions]
    labelled = labels.pair_with(job.agent, [outcome.value for outcome in outcomes])
    rows = zip(outcomes, labelled.labels, labelled.answers, strict=True)
    values = [
        answer == label if outcome.status == "ok" and label is not None else np.nan
        for outcome, label, answer in rows
    ]
    return Scored(np.array(values, float), labelled)


async def score_by_function(
    job: Job, function: ScoreFunction, table: "pd.DataFrame | pd.Series[Any]", title: str
) -> Scored:
    # Otherwise `iloc` would turn the ints of a numeric row into floats.
    cells = table.astype(object)

    def score(position: int) -> Any:
        return function(cells.iloc[position], job.outcomes[position].value)

    answered = [position for position in job.positions if job.outcomes[position].status == "ok"]
    scores, judging = score_plainly(score, answered), None
    if left := answered[len(scores) :]:
        judge = Judge(score, job, left, digest(dumps(title)))
        scores, judging = scores | await judge.run(title), judge.job
    values = np.full(len(table), np.nan)
    values[list(scores)] = list(scores.values())
    return Scored(values, judging=judging)


def score_failures(jobs: Sequence[Job], scores: Sequence[Scored]) -> None:
    """Give failed rows the worst score. Leaving them out would flatter an arm that fails often."""
    worst = np.nanmin(np.concatenate([[0], *(each.values for each in scores)]))
    for job, each in zip(jobs, scores, strict=True):
        failed = [p for p, outcome in job.outcomes.items() if outcome.status == "error"]
        if each.labelled:
            failed = [p for p in failed if each.labelled.labels[p] is not None]
        each.values[[position for position in failed if position not in job.rows.faults]] = worst

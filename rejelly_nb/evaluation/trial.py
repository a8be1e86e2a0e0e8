"""Running one arm, and scoring its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from rejelly_nb.evaluation.arms import Arm, Key
from rejelly_nb.evaluation.labels import Labels
from rejelly_nb.evaluation.scoring import Scored, Scorer, score_by_function, score_by_labels
from rejelly_nb.evaluation.traffic import Traffic
from rejelly_nb.jobs.job import Job
from rejelly_nb.jobs.options import JobOptions
from rejelly_nb.store.journal import Journal


@dataclass(slots=True)
class Trial:
    """An arm that has run. `frame` is its job's result, and `scores` are by name."""

    key: Key
    job: Job
    frame: pd.DataFrame
    traffic: Traffic
    scores: dict[str, Scored] = field(default_factory=dict)

    @property
    def judgings(self) -> list[Job]:
        return [scored.judging for scored in self.scores.values() if scored.judging]

    @property
    def jobs(self) -> list[Job]:
        return [self.job, *self.judgings]


async def run_trial(
    number: int,
    arm: Arm,
    scorers: Mapping[str, Scorer],
    table: "pd.DataFrame | pd.Series[Any]",
    journal: Journal,
    options: JobOptions,
) -> Trial:
    traffic, title = Traffic(arm.agent), ", ".join(filter(None, arm.key))
    positions = range(len(arm.rows))
    timed = options.for_timing(arm.agent)
    job = Job(arm.agent, arm.rows, positions, journal, timed, f"/{number}", traffic.note_row)
    trial = Trial(arm.key, job, await job.run(f"compare({title})"), traffic)
    for name, scorer in scorers.items():
        if isinstance(scorer, Labels):
            trial.scores[name] = score_by_labels(job, scorer)
        else:
            scoring = f"score {name}({title})" if name else f"score({title})"
            trial.scores[name] = await score_by_function(job, scorer, table, scoring)
    return trial

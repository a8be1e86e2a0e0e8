"""Several agents or models on the same rows: which is good enough, and at what cost."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pandas as pd

from rejelly_nb.analysis.rows import events_of_comparison
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.evaluation.arms import Agents, Models, arms_of
from rejelly_nb.evaluation.caveats import caveats
from rejelly_nb.evaluation.comparison import Comparison
from rejelly_nb.evaluation.labels import Labels
from rejelly_nb.evaluation.measures import summary_table
from rejelly_nb.evaluation.scored_rows import scored_rows
from rejelly_nb.evaluation.scoring import Score, score_failures, scorers_of
from rejelly_nb.evaluation.trial import run_trial
from rejelly_nb.jobs.in_batches import refuse_if_in_a_batch
from rejelly_nb.jobs.inputs import Columns
from rejelly_nb.jobs.options import DEFAULT_CONCURRENCY, JobOptions, job_key
from rejelly_nb.jobs.tables import as_pandas
from rejelly_nb.store.journal import open_journal

if TYPE_CHECKING:
    from distributed import Client


async def compare(
    agents: Agents,
    data: Iterable[Any],
    *,
    models: Models | None = None,
    score: Score | None = None,
    columns: Columns | None = None,
    model: ModelLike | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    budget: float | None = None,
    reuse: bool = True,
    resume: bool | None = None,
    client: "Client | None" = None,
) -> Comparison:
    """Run each agent with each model on the same rows, and compare each with the first.

    `score` names the column of right answers, or is a function of `(row, answer)` that gives a bool
    or a number, where higher is better. A dict of scores, agents or models names them. The other
    options are those of `map_agent`, except `agree` and `batch`. `budget` caps all the runs and
    their scoring together.

        await compare({"old": triage, "new": triage_2}, tickets.sample(200), score="team")
    """
    if models is not None and model is not None:
        raise TypeError("Give compare either models= or model=, not both.")
    options, table = JobOptions.of(concurrency, budget, client, resume), as_pandas(data)
    inputs = _as_frame(table)
    scorers = scorers_of(score, inputs)
    arms = arms_of(agents, model if models is None else models, table, columns)
    for labels in (scorer for scorer in scorers.values() if isinstance(scorer, Labels)):
        for arm in arms:
            labels.field_in(arm.agent)  # a wrong name is found before anything is spent
    key = "compare" + job_key((arm.agent, arm.rows) for arm in arms)
    async with open_journal(key, reuse) as journal:
        for arm in arms:
            refuse_if_in_a_batch(journal, arm.agent, arm.rows.salts.values())
        journal.resume(options.resume)
        trials = [
            await run_trial(number, arm, scorers, table, journal, options)
            for number, arm in enumerate(arms)
        ]
        for name in scorers:
            score_failures([each.job for each in trials], [each.scores[name] for each in trials])
        rows = scored_rows(trials)
        journal.note_run(events := events_of_comparison(rows), is_row=False)
        journal.flush()
        jobs = [job for trial in trials for job in trial.jobs]
        if all(job.finished for job in jobs):
            journal.finish()
    used = {column for arm in arms for column in arm.rows.columns}
    unused = [name for name in inputs if name not in used] if used & {*inputs} else []
    return Comparison(
        table=summary_table(trials),
        rows=rows,
        caveats=caveats(trials),
        id=events[0].data["run_id"],
        run_ids=[each.run_id for job in jobs for each in job.outcomes.values() if each.run_id],
        _data=inputs,
        _private=unused,
    )


def _as_frame(table: "pd.DataFrame | pd.Series[Any]") -> pd.DataFrame:
    """A copy of the data. A list of dicts has their keys as its columns."""
    if isinstance(table, pd.DataFrame):
        return table.copy()
    items = table.tolist()
    if items and all(isinstance(item, dict) or hasattr(item, "_fields") for item in items):
        records = [item if isinstance(item, dict) else item._asdict() for item in items]
        return pd.DataFrame(records, table.index, dtype=object)
    return table.to_frame("input" if table.name is None else table.name).copy()

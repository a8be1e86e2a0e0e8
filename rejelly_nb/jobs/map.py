"""An agent over every row of a frame."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pandas as pd

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.core.runtime.context import current
from rejelly_nb.jobs.agree.checks import agreeing_job
from rejelly_nb.jobs.in_batches import refuse_if_in_a_batch
from rejelly_nb.jobs.inputs import Columns, Rows
from rejelly_nb.jobs.job import Job
from rejelly_nb.jobs.options import (
    DEFAULT_CONCURRENCY,
    BatchChoice,
    JobOptions,
    job_family,
    job_key,
    with_model,
)
from rejelly_nb.store.edited_jobs import follow_edited_job
from rejelly_nb.store.journal import open_journal

if TYPE_CHECKING:
    from distributed import Client


async def map_agent(
    agent: Agent[..., Any],
    data: Iterable[Any],
    *,
    columns: Columns | None = None,
    model: ModelLike | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    budget: float | None = None,
    agree: float | None = None,
    reuse: bool = True,
    resume: bool | None = None,
    client: "Client | None" = None,
    batch: BatchChoice = False,
) -> pd.DataFrame:
    """Run the agent on each row, and return its answers as typed columns on the same index.

    Columns match parameters by name, or by `columns={parameter: column}`. `budget` caps the job,
    in dollars. Replies are stored as they arrive, so a second run pays only for what is new.
    If the tools of a job that was begun have changed, `resume` says whether to keep its finished
    rows. `client` is a Dask client to run the rows on. `batch=True` sends the requests through
    the provider's batch API, at half price, and `batch="cancel"` cancels the batches that are out.

    With `agree=0.95`, a local classifier answers the easy rows of a labelling job, once an audit
    has proven that at least 95% of all rows get the agent's answer.

        out = await map_agent(triage, tickets, budget=5)
    """
    options = JobOptions.of(concurrency, budget, client, resume).with_batch(batch, reuse)
    rows, agent = Rows(agent, data, columns), with_model(agent, model)
    make_job = Job if agree is None else agreeing_job(agent, agree)
    name = f"map_agent({agent.id})" if agree is None else f"map_agent({agent.id}, agree={agree})"
    async with open_journal(job_key([(agent, rows)]), reuse) as journal:
        if not batch and resume is not False:
            refuse_if_in_a_batch(journal, agent, rows.salts.values())
        if not _is_inside_an_agent():
            follow_edited_job(journal, job_family(agent), rows.salts.values(), options.resume)
        journal.resume(options.resume)
        job = make_job(agent, rows, range(len(rows)), journal, options)
        frame = await job.run(name)
        if job.finished:
            journal.finish()
    return frame


def _is_inside_an_agent() -> bool:
    """The jobs that an agent starts may share rows by chance, with no user there to be asked."""
    return bool((context := current.get()) and context.invocation)

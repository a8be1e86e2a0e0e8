"""Several agents or models on the same rows: which is good enough, and at what cost."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.evaluation.comparison import Comparison
from rejelly_nb.evaluation.scoring import Score, measure_arm, score_failures, score_rows
from rejelly_nb.jobs.inputs import Columns, Rows
from rejelly_nb.jobs.job import Job
from rejelly_nb.jobs.options import (
    DEFAULT_CONCURRENCY,
    JobOptions,
    job_key,
    model_label,
    with_model,
)
from rejelly_nb.jobs.tables import as_pandas
from rejelly_nb.store.journal import open_journal

if TYPE_CHECKING:
    from distributed import Client

Agents = Agent[..., Any] | Iterable[Agent[..., Any]] | Mapping[str, Agent[..., Any]]
Models = ModelLike | Iterable[ModelLike] | Mapping[str, ModelLike]


class _Arm(NamedTuple):
    name: str
    model: str
    agent: Agent[..., Any]
    rows: Rows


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
    """Run each agent with each model on the same rows, and compare score, cost and latency.

    `score(row, answer)` gives a bool or a number; higher is better. A dict of agents or of models
    names them. The other options are those of `map_agent`, and `budget` caps all the runs together.

        await compare(triage, tickets.head(50), models=["openai:gpt-6-luna", "ollama:qwen3"],
                      score=lambda row, answer: answer.team == row.label)
    """
    if models is not None and model is not None:
        raise TypeError("Give compare either models= or model=, not both.")
    if score is not None and not callable(score):
        raise TypeError(f"score must be a function of (row, answer), not {score!r:.60}.")
    options, table = JobOptions.of(concurrency, budget, client, resume), as_pandas(data)
    arms = _arms(agents, model if models is None else models, table, columns)
    jobs, frames, scores = [], [], []
    key = "compare" + job_key((arm.agent, arm.rows) for arm in arms)
    async with open_journal(key, reuse) as journal:
        journal.resume(options.resume)
        for number, (name, label, agent, rows) in enumerate(arms):
            jobs.append(job := Job(agent, rows, range(len(rows)), journal, options, f"/{number}"))
            frames.append(await job.run(f"compare({name}, {label})"))
            scores.append(await score_rows(job, table, score))
        if all(job.finished for job in jobs):
            journal.finish()
    if score:
        score_failures(jobs, scores)
    labels = [(arm.name, arm.model) for arm in arms]
    index = pd.MultiIndex.from_tuples(labels, names=["agent", "model"])
    scored = [frame.assign(run_score=each) for frame, each in zip(frames, scores, strict=True)]
    return Comparison(
        pd.DataFrame(list(map(measure_arm, jobs, scored)), index=index),
        pd.concat(scored, keys=labels, names=["run_agent", "run_model"]),
    )


def _arms(
    agents: Agents, models: Models | None, table: Iterable[Any], columns: Columns | None
) -> list[_Arm]:
    arms: list[_Arm] = []
    seen: Counter[tuple[str, str]] = Counter()
    for agent_name, agent in _named(agents):
        rows = Rows(agent, table, columns)
        for model_name, model in _named(models):
            forked = with_model(agent, model)
            resolved = model_label(forked)
            name, label = agent_name or agent.id, model_name or resolved
            seen[name, label] += 1
            repeat = f" ({seen[name, label]})" if seen[name, label] > 1 else ""
            arms.append(_Arm(name, label + repeat, forked, rows))
    if not arms:
        raise ValueError("There is nothing to compare: give at least one agent and one model.")
    return arms


def _named(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [(str(name), each) for name, each in given.items()]
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [("", each) for each in (given if several else [given])]

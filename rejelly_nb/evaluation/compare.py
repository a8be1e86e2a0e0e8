"""Several agents or models on the same rows: which is good enough, and at what cost."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.core.middleware import settle
from rejelly_nb.evaluation.comparison import Comparison
from rejelly_nb.evaluation.intervals import Floats, Range, score_range
from rejelly_nb.jobs.inputs import Columns, Rows, as_pandas
from rejelly_nb.jobs.job import Job
from rejelly_nb.jobs.options import (
    DEFAULT_CONCURRENCY,
    JobOptions,
    job_key,
    model_label,
    with_model,
)
from rejelly_nb.store.journal import open_journal

if TYPE_CHECKING:
    from distributed import Client

Score = Callable[[Any, Any], Any]
Agents = Agent[..., Any] | Iterable[Agent[..., Any]] | Mapping[str, Agent[..., Any]]
Models = ModelLike | Iterable[ModelLike] | Mapping[str, ModelLike]


class _Variant(NamedTuple):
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
    client: "Client | None" = None,
) -> Comparison:
    """Run each agent with each model on the same rows, and compare score, cost and latency.

    `score(row, answer)` gives a bool or a number; higher is better. A dict of agents or of models
    names them. The other options are those of `map_agent`, and `budget` caps all the runs together.

        await compare(triage, tickets.head(50), models=["openai:gpt-5-mini", "ollama:qwen3"],
                      score=lambda row, answer: answer.team == row.label)
    """
    if models is not None and model is not None:
        raise TypeError("Give compare either models= or model=, not both.")
    if score is not None and not callable(score):
        raise TypeError(f"score must be a function of (row, answer), not {score!r:.60}.")
    options, table = JobOptions.of(concurrency, budget, client), as_pandas(data)
    variants = _variants(agents, model if models is None else models, table, columns)
    jobs, frames, scores = [], [], []
    key = "compare" + job_key((variant.agent, variant.rows) for variant in variants)
    async with open_journal(key, reuse) as journal:
        for number, (name, label, agent, rows) in enumerate(variants):
            jobs.append(job := Job(agent, rows, range(len(rows)), journal, options, f"/{number}"))
            frames.append(await job.run(f"compare({name}, {label})"))
            scores.append(await _scores(job, table, score))
        if all(job.complete for job in jobs):
            journal.finish()
    if score:
        _score_failures(jobs, scores)
    labels = [(variant.name, variant.model) for variant in variants]
    index = pd.MultiIndex.from_tuples(labels, names=["agent", "model"])
    scored = [frame.assign(run_score=each) for frame, each in zip(frames, scores, strict=True)]
    return Comparison(
        pd.DataFrame(list(map(_measures, jobs, scored)), index=index),
        pd.concat(scored, keys=labels, names=["run_agent", "run_model"]),
    )


def _variants(
    agents: Agents, models: Models | None, table: Iterable[Any], columns: Columns | None
) -> list[_Variant]:
    variants: list[_Variant] = []
    seen: Counter[tuple[str, str]] = Counter()
    for agent_name, agent in _named(agents):
        rows = Rows(agent, table, columns)
        for model_name, model in _named(models):
            forked = with_model(agent, model)
            resolved = model_label(forked)
            name, label = agent_name or agent.id, model_name or resolved
            seen[name, label] += 1
            repeat = f" ({seen[name, label]})" * (seen[name, label] > 1)
            variants.append(_Variant(name, label + repeat, forked, rows))
    if not variants:
        raise ValueError("There is nothing to compare: give at least one agent and one model.")
    return variants


def _named(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [(str(name), each) for name, each in given.items()]
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [("", each) for each in (given if several else [given])]


async def _scores(job: Job, table: "pd.DataFrame | pd.Series[Any]", score: Score | None) -> Floats:
    scores = np.full(len(table), np.nan)
    cells = table.astype(object)  # or a row of numbers would turn its ints into floats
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


def _score_failures(jobs: Sequence[Job], scores: Sequence[Floats]) -> None:
    """Left out, they would flatter a model that fails on the hard rows."""
    worst = np.nanmin(np.concatenate([[0], *scores]))
    for job, each in zip(jobs, scores, strict=True):
        failed = [p for p, outcome in job.outcomes.items() if outcome.status == "error"]
        each[[position for position in failed if position not in job.rows.faults]] = worst


def _measures(job: Job, frame: pd.DataFrame) -> dict[str, Any]:
    """Costs and times are as if nothing had been reused, so that a second run says the same."""
    ran = [o for o in job.outcomes.values() if o.run_id and o.status in ("ok", "error")]
    costs = pd.Series([outcome.full_usd for outcome in ran], dtype=float)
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
        "cost_per_1k_usd": costs.mean(skipna=False) * 1000,
        "latency_p50_s": seconds.quantile(0.5),
        "latency_p95_s": seconds.quantile(0.95),
        "spent_usd": frame["run_cost_usd"].sum(skipna=False),
        "models": ", ".join(frame.attrs["models"]),
    }

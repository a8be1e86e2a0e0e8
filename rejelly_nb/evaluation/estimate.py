"""What a job will cost, from a pilot."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.budget.usage import usd_to_nano
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.core.values.json import digest
from rejelly_nb.core.values.wording import counted, format_usd
from rejelly_nb.errors import PilotError
from rejelly_nb.evaluation.batch_price import BatchPrice
from rejelly_nb.evaluation.intervals import (
    Floats,
    Range,
    Sample,
    draw,
    total_range,
    total_range_with_one_offs,
)
from rejelly_nb.evaluation.under_cap import calls_at_once, room_for
from rejelly_nb.evaluation.warming import cached_share, warming_rows
from rejelly_nb.jobs.in_batches import refuse_if_in_a_batch
from rejelly_nb.jobs.inputs import Columns, Rows
from rejelly_nb.jobs.job import Job
from rejelly_nb.jobs.options import DEFAULT_CONCURRENCY, JobOptions, job_key, model_of, with_model
from rejelly_nb.jobs.row import Outcome
from rejelly_nb.render.format import duration, percent, printable
from rejelly_nb.store.journal import open_journal

if TYPE_CHECKING:
    from distributed import Client

_LEAST_SAMPLE = 5


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Estimate:
    """Totals for all rows, the pilot's among them, each with its 95% range.

    The cost is None if a model has no known price. `pilot` is the result of the rows that ran.
    `concurrency` and the time allow for any cap, and `rows_in_cap` is how many rows that covers.
    `cached_share` is the part of the prompt tokens that the provider will read from its cache.
    `batch_usd` is the cost with `batch=True`, if that is less. A batch may miss the cache, and
    `uncached_batch_usd` is its cost if it always does.
    """

    rows: int
    cost_usd: float | None
    cost_range: tuple[float, float] | None
    seconds: float
    seconds_range: tuple[float, float]
    tokens: int
    tokens_range: tuple[int, int]
    concurrency: int
    models: list[str]
    pilot: pd.DataFrame
    rows_in_cap: int
    cached_share: float = 0
    batch_usd: float | None = None
    uncached_batch_usd: float | None = None

    def __repr__(self) -> str:
        cost = "unknown: a model has no known price"
        if self.cost_usd is not None and self.cost_range:
            dollars = (format_usd(usd_to_nano(usd)) for usd in (self.cost_usd, *self.cost_range))
            cost = _ranged(*dollars)
        time = _ranged(*map(duration, (self.seconds, *self.seconds_range)))
        tokens = _ranged(*(f"{count:,}" for count in (self.tokens, *self.tokens_range)))
        models = f" on {', '.join(self.models)}" if self.models else ""
        failed = int(self.pilot["run_status"].ne("ok").sum())
        lines = [
            f"{counted(self.rows, 'row')}{models}, from a pilot of {len(self.pilot):,}",
            f"Cost    {cost}",
            *self._batch_lines(),
            f"Time    {time}, {self.concurrency} at a time",
            f"Tokens  {tokens}",
        ]
        if self.cached_share:
            lines.append(f"Cached  {percent(self.cached_share)} of prompt tokens")
        if self.rows_in_cap < self.rows:
            lines.append(f"The cap covers about {counted(self.rows_in_cap, 'row')}.")
        if failed:
            lines.append(f"{failed:,} of the pilot failed: see .pilot.run_error")
        return printable("\n".join(lines))

    def _batch_lines(self) -> Iterator[str]:
        if self.batch_usd is not None and self.uncached_batch_usd is not None:
            both = self.batch_usd, self.uncached_batch_usd
            usual, most = (format_usd(usd_to_nano(usd)) for usd in both)
            missed = "" if most == usual else f" (up to {most} if it misses the cache)"
            yield f"Batch   {usual} with batch=True{missed}, which may take a day for each turn"


def _ranged(value: str, low: str, high: str) -> str:
    return value if low == high else f"{value} (95% range {low} to {high})"


async def estimate(
    agent: Agent[..., Any],
    data: Iterable[Any],
    sample: int = 30,
    *,
    seed: int = 0,
    columns: Columns | None = None,
    model: ModelLike | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    budget: float | None = None,
    reuse: bool = True,
    resume: bool | None = None,
    client: "Client | None" = None,
) -> Estimate:
    """Run a random sample of the rows, and estimate the cost and time of them all.

    The options are those of `map_agent`, except `agree` and `batch`. The full job then reuses the
    pilot's replies.

        await estimate(triage, tickets)
    """
    if not isinstance(sample, Integral) or sample < _LEAST_SAMPLE:
        raise ValueError(f"sample must be a whole number, {_LEAST_SAMPLE} or more, not {sample!r}.")
    options = JobOptions.of(concurrency, budget, client, resume)
    rows, agent = Rows(agent, data, columns), with_model(agent, model)
    if rows.faults and not rows.salts:
        raise PilotError(f"No row can run. The first: {rows.faults[0]}")
    sizes = np.array(list(rows.sizes.values()), float)
    drawn = draw(sizes, _uniforms(rows.salts.values(), seed), sample)
    positions = np.array(list(rows.salts), int)[drawn.places].tolist()
    async with open_journal(job_key([(agent, rows)]), reuse) as journal:
        refuse_if_in_a_batch(journal, agent, (rows.salts[position] for position in positions))
        journal.resume(options.resume, is_pilot=True)
        in_batches = BatchPrice(model_of(agent))
        job = Job(
            agent, rows, positions, journal, options.for_timing(agent), on_row=in_batches.add_row
        )
        pilot = await job.run(f"estimate({agent.id})")
    outcomes = [job.outcomes[position] for position in positions]
    _check_pilot(job, outcomes)
    outcomes, drawn = _without_turned_away(outcomes, drawn)
    usual = _extrapolate(job, outcomes, pilot, drawn, sizes)
    batch_usd, uncached = in_batches.of(usual.cost_usd)
    return replace(usual, batch_usd=batch_usd, uncached_batch_usd=uncached)


def _uniforms(salts: Iterable[str], seed: int) -> Floats:
    """A number from 0 to 1 for each row, hashed from its content, so that pilots are repeatable."""
    return np.array([int(digest(f"{seed} {salt}".encode()), 16) / 2**128 for salt in salts])


def _check_pilot(job: Job, outcomes: Sequence[Outcome]) -> None:
    """Raise if every row failed, or if the pilot was cut short, which biases its sample."""
    if job.budget.refusal:
        raise job.budget.refusal
    if not job.complete or (outcomes and all(outcome.status != "ok" for outcome in outcomes)):
        error = next(filter(None, (outcome.error for outcome in outcomes)), "it was cancelled")
        raise PilotError(f"The pilot failed, so there is no estimate. The first error: {error}")


def _without_turned_away(outcomes: list[Outcome], drawn: Sample) -> tuple[list[Outcome], Sample]:
    """A row that the provider turned away says nothing of cost, so the others stand for it too."""
    served = [not outcome.turned_away for outcome in outcomes]
    if all(served):
        return outcomes, drawn
    chances = drawn.chances[served] * np.mean(served)
    return list(compress(outcomes, served)), Sample(drawn.places[served], chances)


def _extrapolate(
    job: Job, outcomes: Sequence[Outcome], pilot: pd.DataFrame, drawn: Sample, sizes: Floats
) -> Estimate:
    def total(values: Sequence[float | None]) -> Range:
        return total_range(np.array(values, float), drawn, sizes)

    costs = [outcome.full_usd for outcome in outcomes]
    cold, cost = warming_rows(outcomes), None
    if None not in costs:
        cost = total_range_with_one_offs(np.array(costs, float), drawn, sizes, np.array(cold, bool))
    tokens = total([outcome.tokens for outcome in outcomes])
    times = [outcome.full_seconds or 0 for outcome in outcomes]
    room, dollars, rows = room_for(job), cost.value if cost else 0, len(job.rows)
    slots = calls_at_once(outcomes, dollars, room, job.options.concurrency)
    longest = max(times, default=0)
    # In the worst case, the longest row starts when all the others are done.
    work = total(times)
    low, middle = (max(longest, each / slots) for each in (work.low, work.value))
    high = max(middle, work.high / slots + longest * (1 - 1 / slots))
    return Estimate(
        rows=rows,
        cost_usd=cost.value if cost else None,
        cost_range=(cost.low, cost.high) if cost else None,
        seconds=middle,
        seconds_range=(low, high),
        tokens=round(tokens.value),
        tokens_range=(round(tokens.low), round(tokens.high)),
        concurrency=round(slots),
        models=pilot.attrs["models"],
        pilot=pilot,
        rows_in_cap=round(rows * room / dollars) if dollars > room else rows,
        cached_share=cached_share(outcomes, cold, rows),
    )

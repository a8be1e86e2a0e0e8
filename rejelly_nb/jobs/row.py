"""Running one row, here or on a Dask worker, and summarising its outcome."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from inspect import BoundArguments
from itertools import islice
from typing import Any

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.spans import error_text
from rejelly_nb.core.events.types import TOOL_CALL, USAGE, JobRows, Status
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.preview import previews
from rejelly_nb.core.values.wording import NANO_PER_USD
from rejelly_nb.jobs.arguments import Arguments
from rejelly_nb.store.row_replies import RowReplies

RowCall = Callable[[Arguments, RowReplies], Awaitable[Any]]
"""Gets a row's answer from its arguments. It is called inside the row's own run."""


async def call_agent(agent: Agent[..., Any], arguments: Arguments) -> Any:
    if arguments.plain is not arguments.typed:
        plain = BoundArguments(agent.signature, dict(arguments.plain))
        plain.apply_defaults()
        in_run("map_agent").cells = previews(plain.arguments)[1]
    bound = BoundArguments(agent.signature, arguments.typed)
    return await agent(*bound.args, **bound.kwargs)


@dataclass(slots=True)
class Outcome:
    """`full_usd` and `full_seconds` are what the row takes when nothing is reused.

    `turned_away` says that it failed as a server refused a request, so it says nothing about cost.
    `wrote_first` says that it wrote to a prompt cache before it read anything there.
    """

    status: Status
    error: str | None = None
    value: Any = None
    run_id: str | None = None
    tool_errors: int = 0
    reused_tools: int = 0
    turned_away: bool = False
    calls: int = 0
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    wrote_first: bool = False
    cost_usd: float | None = 0.0
    saved_usd: float = 0.0
    full_usd: float | None = 0.0
    seconds: float | None = None
    full_seconds: float | None = None
    reused: bool = False

    @property
    def error_type(self) -> str:
        """The error's class name, without the message, which may quote the row's data."""
        return (self.error or "").partition(":")[0]

    @classmethod
    def of(cls, run: Run, full_seconds: float) -> "Outcome":
        usage, events = run.usage, run.events
        cost, saved = usage.cost_usd, usage.saved_usd
        records = USAGE.data_in(events)
        unknown = cost is None or any(record["saved_nano_usd"] is None for record in records)
        tools = TOOL_CALL.end.data_in(events)
        return cls(
            status=run.status,
            error=error_text(run.error) if run.error and run.status != "cancelled" else None,
            value=run.value if run.status == "ok" else None,
            run_id=run.id,
            tool_errors=sum(tool["status"] == "error" for tool in tools),
            reused_tools=sum("reused" in tool for tool in tools),
            turned_away=run.status == "error" and bool(records) and _was_refused(records[-1]),
            calls=usage.call_count + usage.reused,
            tokens=usage.total_tokens,
            prompt_tokens=usage.tokens.prompt_tokens,
            cached_tokens=usage.tokens.cache_read_tokens,
            wrote_first=usage.tokens.cache_write_tokens > 0 and _wrote_first(records),
            cost_usd=cost,
            saved_usd=saved,
            full_usd=None if unknown else (usage.nano_usd + usage.saved_nano_usd) / NANO_PER_USD,
            seconds=events[-1].timestamp - events[0].timestamp,
            full_seconds=full_seconds,
            reused=run.status == "ok" and usage.call_count == 0 and usage.reused > 0,
        )


def _wrote_first(records: Sequence[UsageRecord]) -> bool:
    uses = (each for each in records if each["cache_read_tokens"] or each["cache_write_tokens"])
    return any(not first["cache_read_tokens"] for first in islice(uses, 1))


def _was_refused(record: UsageRecord) -> bool:
    return record["status"] == "error" and not record["prompt_tokens"]


def as_columns(positions: Sequence[int], outcomes: Sequence[Outcome]) -> JobRows:
    """The `job:rows` data, which links a job to its rows' runs. It has no answers or messages."""
    return JobRows(
        position=list(positions),
        run_id=[outcome.run_id for outcome in outcomes],
        status=[outcome.status for outcome in outcomes],
        error_type=[outcome.error_type or None for outcome in outcomes],
        cost_usd=[outcome.cost_usd for outcome in outcomes],
    )

"""The batches of a job, in words."""

from collections.abc import Sequence
from typing import Protocol

from rejelly_nb.core.events.types import BatchProgress
from rejelly_nb.core.values.wording import counted, format_usd
from rejelly_nb.render.budget import Gauge
from rejelly_nb.render.format import duration, one_line

_MOST_NAMED = 3
_MOST_SHOWN = 6
_LEAST_SECONDS_SHOWN = 60  # a batch that stands still is reported only twice a minute


class SentBatch(Protocol):
    id: str | None
    name: str
    model: str


def batch_gauges(batches: Sequence[BatchProgress]) -> list[Gauge]:
    """One for each batch that is out, after the latest of those that have ended."""
    numbered = sorted(enumerate(batches, 1), key=lambda each: not each[1]["has_ended"])
    return [
        Gauge.of(f"Batch {number}", batch["answered"], batch["requests"], state_of(batch))
        for number, batch in numbered[-_MOST_SHOWN:]
    ]


def state_of(batch: BatchProgress) -> str:
    size, answered = counted(batch["requests"], "request"), batch["answered"]
    facts = [batch["state"], f"{answered:,} of {size} answered" if answered else size]
    if "most_nano_usd" in batch and not batch["has_ended"]:
        facts.append(f"at most {format_usd(batch['most_nano_usd'])}")
    if batch["seconds"] >= _LEAST_SECONDS_SHOWN:
        facts.append(duration(batch["seconds"]))
    if batch["id"]:
        facts.append(batch["id"])
    return " · ".join(one_line(fact, 100) for fact in facts)


def used(batches: Sequence[BatchProgress]) -> str:
    requests = counted(sum(batch["requests"] for batch in batches), "request")
    return f"{requests} went in {_batches(len(batches))}."


def unclaimed(requests: int) -> str:
    return (
        f"The ledger also has {counted(requests, 'request')} that an earlier run sent, "
        "and that no row asks for now."
    )


def unbatched(models: Sequence[str]) -> str:
    return f"Calls to {', '.join(models)} can't go in a batch, and were made at the usual price."


def left_running(batches: Sequence[SentBatch]) -> str:
    verb, them = ("is", "it") if len(batches) == 1 else ("are", "them")
    return (
        f"{_batches(len(batches))} {verb} still with the provider, and will be billed: "
        f"{_named(batches)}. Run the job again to pick {them} up, even in a new kernel, or run it "
        f'with batch="cancel" to cancel {them}.'
    )


def cancelled(any_was_out: bool) -> str:
    if not any_was_out:
        return "This job had no batch to cancel."
    return "No batch is out now, and the replies that were paid for are kept."


def unreached(batches: Sequence[SentBatch]) -> str:
    return (
        f"An earlier run left {_named(batches)} with {batches[0].model}, which no row uses now. "
        "Run the job with that model and URL to book it. Until then, map_agent without batch= "
        "needs resume=False."
    )


def of_other_jobs(batches: Sequence[SentBatch]) -> str:
    jobs = ", ".join(list(dict.fromkeys(batch.name for batch in batches))[:_MOST_NAMED])
    return (
        f"Another job, {jobs} with other rows or another model, has {_named(batches)} out. "
        'Run that job with batch=True to pick it up, or with batch="cancel".'
    )


def _batches(count: int) -> str:
    return "1 batch" if count == 1 else f"{count:,} batches"


def _named(batches: Sequence[SentBatch]) -> str:
    ids = [batch.id or "one whose id has not come back" for batch in batches]
    more = f" and {len(ids) - _MOST_NAMED:,} more" if len(ids) > _MOST_NAMED else ""
    return ", ".join(ids[:_MOST_NAMED]) + more

"""Booking usage: on the accounts, in the trace, and then with whoever listens."""

from time import time
from typing import Literal

from rejelly_nb.core.budget.usage import Usage, UsageRecord
from rejelly_nb.core.events.spans import current_span
from rejelly_nb.core.events.types import USAGE
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.core.middleware import mark_fatal
from rejelly_nb.core.runtime.context import Context


def new_record(context: Context, type: Literal["model", "tool"]) -> UsageRecord:
    """A record of nothing used so far, with the run, agent and time filled in."""
    run, invocation = context.run, context.invocation
    return {
        "time": time(),
        "run_id": run.run.id,
        "root_id": run.root.run.id,
        "cell": run.cell,
        "agent": invocation.config.id if invocation else None,
        "path": invocation.path if invocation else "",
        "generation": context.draft.generation if context.draft else None,
        "turn": None,
        "type": type,
        "provider": None,
        "model": None,
        "tool": None,
        "prompt_tokens": 0,
        "completion_tokens": 0,
        "cache_read_tokens": 0,
        "cache_write_tokens": 0,
        "reasoning_tokens": 0,
        "quantity": None,
        "unit": None,
        "details": None,
        "costs": {},
        "saved_nano_usd": 0,
        "estimated": False,
        "reused": False,
        "status": "ok",
        "duration_s": None,
        "ttft_s": None,
        "attributes": context.attributes(),
    }


def new_model_record(
    context: Context, model: ModelAdapter, usage: Usage, turn: int | None
) -> UsageRecord:
    record = new_record(context, "model")
    record["provider"], record["model"], record["turn"] = model.provider, model.id, turn
    record["prompt_tokens"] = usage.prompt_tokens
    record["completion_tokens"] = usage.completion_tokens
    record["cache_read_tokens"] = usage.cache_read_tokens
    record["cache_write_tokens"] = usage.cache_write_tokens
    record["reasoning_tokens"] = usage.reasoning_tokens
    return record


def book(context: Context, record: UsageRecord) -> None:
    context.account.book(record, (context.invocation or context.run).own)
    (current_span.get() or context.run.span).send(USAGE, record)


def notify(context: Context, record: UsageRecord) -> None:
    """Call every `on_update`, from the spender up. The first to raise then ends the run."""
    failure = None
    for account in context.account.chain:
        for listener in account.listeners:
            try:
                listener(record)
            except Exception as error:
                failure = failure or error
    if failure:
        raise mark_fatal(failure)

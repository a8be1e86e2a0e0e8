"""Booking usage on the accounts and in the trace, and telling `on_update` listeners."""

from time import time
from typing import Any, cast

from rejelly_nb.core.budget.usage import LONG_WRITES, TOKEN_FIELDS, Usage, UsageRecord, nano_usd
from rejelly_nb.core.events.spans import current_span
from rejelly_nb.core.events.types import USAGE
from rejelly_nb.core.llm.adapter import ModelAdapter, cost_of
from rejelly_nb.core.middleware import mark_fatal
from rejelly_nb.core.runtime.context import Context
from rejelly_nb.core.runtime.effects import note_usage

_NO_TOKENS = Usage()
_WHAT_WAS_USED = ("type", "provider", "model", "tool", "quantity", "unit", "outcome", *TOKEN_FIELDS)
# Copying a dict of this size is several times quicker than building one.
_BLANK = cast(
    UsageRecord,
    dict.fromkeys(UsageRecord.__annotations__)
    | dict.fromkeys([*TOKEN_FIELDS, "saved_nano_usd"], 0)
    | {"path": "", "type": "tool", "estimated": False, "reused": False, "status": "ok"},
)


def new_record(
    context: Context,
    model: ModelAdapter | None = None,
    usage: Usage = _NO_TOKENS,
    turn: int | None = None,
) -> UsageRecord:
    """A new record with no cost yet. It is for the model if one is given, and else for a tool."""
    run, invocation, record = context.run, context.invocation, _BLANK.copy()
    record["time"], record["run_id"], record["root_id"] = time(), run.run.id, run.root.run.id
    record["notebook"], record["job"], record["cell"] = run.notebook, run.job, run.cell
    record["costs"], record["attributes"] = {}, context.attributes()
    if invocation:
        record["agent"], record["path"] = invocation.config.id, invocation.path
        record["prompt_version"] = invocation.config.version[:8] or None
    if context.draft:
        record["generation"] = context.draft.generation
    if model:
        record["type"], record["outcome"], record["turn"] = "model", "accepted", turn
        record["provider"], record["model"] = model.provider, model.id
        run.root.models[model.provider, model.id] = model
        record["prompt_tokens"] = usage.prompt_tokens
        record["completion_tokens"] = usage.completion_tokens
        record["cache_read_tokens"] = usage.cache_read_tokens
        record["cache_write_tokens"] = usage.cache_write_tokens
        record["reasoning_tokens"] = usage.reasoning_tokens
        if usage.long_cache_write_tokens:
            record["details"] = {LONG_WRITES: usage.long_cache_write_tokens}
    return record


def book(context: Context, record: UsageRecord) -> None:
    context.account.book(record)
    (context.invocation or context.run).own.add(record)
    (current_span.get() or context.run.span).emit(USAGE, record, is_clean=True)
    note_usage(record)


def saving_of(record: UsageRecord) -> dict[str, Any]:
    """What to give `book_saving` when the work that this record paid for is reused."""
    costs, saved = record["costs"], record["saved_nano_usd"]
    total = None if costs is None or saved is None else nano_usd(costs) + saved
    used = {name: value for name, value in record.items() if name in _WHAT_WAS_USED}
    return {**used, "saved_nano_usd": total}


def saved_today(model: ModelAdapter, usage: Usage, saved_then: int | None) -> int | None:
    """What reused tokens save at the model's present price, or else at the price that they had."""
    costs = cost_of(model, usage)
    return saved_then if costs is None else nano_usd(costs)


def book_saving(context: Context, saving: dict[str, Any]) -> None:
    book(context, cast(UsageRecord, {**new_record(context), **saving, "reused": True}))


def notify(context: Context, record: UsageRecord) -> None:
    """Call every `on_update`, innermost agent first. If any raise, the first error ends the run."""
    failure = None
    for account in context.account.chain:
        for listener in account.listeners:
            try:
                listener(record)
            except Exception as error:
                failure = failure or error
    if failure:
        raise mark_fatal(failure)

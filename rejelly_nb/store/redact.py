"""Traces without prompts, replies, arguments or results."""

from collections.abc import Iterable
from typing import Any

from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.types import (
    EMBED_PROGRESS,
    JOB_AGREEMENT,
    JOB_PROGRESS,
    JOB_ROWS,
    RESOURCE,
    USAGE,
    WAIT,
    ErrorData,
)

# What is not listed is dropped, so a field that is added to events later can't leak.
_KEPT = frozenset(
    {
        *("run_id", "name", "path", "cell", "depth", "cap", "status", "level", "snapshot"),
        *("generation", "outcome", "policy", "turn", "step", "op", "call_id", "cut_chars"),
        *("provider", "model", "attempt", "max_tokens", "http_status", "schema_mode", "served_as"),
        *("finish_reason", "failure_type", "usage", "nano_usd", "reserved_nano_usd", "reused"),
        *("texts", "dimensions", "batch"),
    }
)
_KEPT_WHOLE = frozenset(
    {USAGE.name, WAIT.name, EMBED_PROGRESS.name, JOB_PROGRESS.name, JOB_ROWS.name}
)


class Privacy:
    """`keep_text` says whether prompts and replies may be written to the store and saved views."""

    keep_text = True


privacy = Privacy()


def without_text(events: Iterable[Event]) -> list[Event]:
    """Keep the structure, names, attributes, times and usage. Errors keep only their type."""
    return [
        Event(event.type, event.timestamp, event.agent_id, event.trace, _kept_data(event))
        for event in events
    ]


def _kept_data(event: Event) -> dict[str, Any]:
    data: dict[str, Any] = event.data
    if event.type in _KEPT_WHOLE:
        return data
    if JOB_AGREEMENT.matches(event):  # labels are the agent's answers
        return {key: value for key, value in data.items() if key != "labels"}
    kept = {key: value for key, value in data.items() if key in _KEPT}
    if error := data.get("error"):
        kept["error"] = _types_only(error)
    if place := data.get("chat"):
        kept["chat"] = {"turn": place["turn"], "messages": place["messages"]}
    if RESOURCE.start.matches(event):  # here `key` is a name; elsewhere it is a replay key
        kept["key"] = event.data["key"]
    return kept


def _types_only(error: ErrorData) -> ErrorData:
    kept = ErrorData(type=error["type"], message="")
    if causes := error.get("causes"):
        kept["causes"] = list(map(_types_only, causes))
    return kept

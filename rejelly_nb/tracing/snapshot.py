"""Snapshots: the replies and tool results of a run, as JSON for `run_with(snapshot=…)`."""

import math
import re
from collections.abc import Iterable
from typing import Any, Literal

from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.outlines import outline_requests
from rejelly_nb.core.events.tree import SpanTree
from rejelly_nb.core.events.types import MODEL_CALL, RUN, TOOL_CALL, TURN
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.runtime.replay import RESULT_FIELDS, SNAPSHOT_VERSION, relative_key
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.json import copy_json, dumps
from rejelly_nb.core.values.secrets import MASK
from rejelly_nb.errors import SnapshotError

_LOST = re.compile(f"{MASK}(?!#)".encode())
_ENTRY_FIELDS = (
    "message",
    "finish_reason",
    "usage",
    "nano_usd",
    "other_models",
    "behaviour",
    "sealed",
    "fingerprint",
    *RESULT_FIELDS,
)


def dump_snapshot() -> dict[str, Any]:
    """Return what the current run has recorded so far.

    snapshot = dump_snapshot()
    """
    return restore_snapshot(in_run("dump_snapshot").run.run)


def restore_snapshot(
    source: Run | Iterable[Event],
    span_id: str | None = None,
    anchor: Literal["before", "after"] = "after",
) -> dict[str, Any]:
    """Make a snapshot of a run: whole, up to a span's end, or up to its start ("before").

    async with run_with(snapshot=restore_snapshot(last_run())):
        await triage(text)
    """
    events = list(source.events) if isinstance(source, Run) else sorted(source, key=_when)
    if anchor not in ("before", "after"):
        raise SnapshotError(f'anchor must be "before" or "after", not {anchor!r}.')
    depth = events[0].data.get("depth", 0) if events and RUN.start.matches(events[0]) else 0
    if span_id is not None:
        events = _until(events, span_id, anchor)
    entries = {
        relative_key(event.data[field], depth): {
            name: value
            for name, value in event.data.get("sealed", event.data).items()
            if name in _ENTRY_FIELDS
        }
        for event in events
        if event.type in (TURN.end.name, TOOL_CALL.end.name)
        for field in ("key", "other_key")
        if field in event.data
    }
    # Leave out entries with a secret that can't be put back: they differ from what was returned.
    whole = {key: entry for key, entry in entries.items() if not _LOST.search(dumps(entry))}
    requests = list(outline_requests(SpanTree(events)).values())
    return {"version": SNAPSHOT_VERSION, "entries": copy_json(whole), "requests": requests}


def _when(event: Event) -> tuple[float, float]:
    """On a coarse clock, a run's start may share its time with the events inside it."""
    return event.timestamp, event.data.get("depth", 0) if RUN.start.matches(event) else math.inf


def _until(events: list[Event], span_id: str, anchor: str) -> list[Event]:
    own = [index for index, event in enumerate(events) if event.trace.span_id == span_id]
    if not own:
        raise SnapshotError(f"The run has no span {span_id!r}. Span ids are in span_frame(run).")
    first = events[own[0]]
    if first.type in (MODEL_CALL.start.name, MODEL_CALL.end.name):  # its turn records its reply
        return _until(events, first.trace.parent_span_id or "", anchor)
    if anchor == "before":
        return events[: own[0]]
    for index in own:
        if events[index].type.endswith(":end"):
            return events[: index + 1]
    raise SnapshotError(
        f'The span {span_id!r} never ended, so nothing comes after it. Use anchor="before", or '
        "leave the span out to get all that was recorded."
    )

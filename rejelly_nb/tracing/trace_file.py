"""Trace files: JSON Lines, with a header and then one event a line.

The header counts the events, so a file that was cut between two lines is noticed too.
"""

import codecs
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from rejelly_nb.core.budget.usage import ADDED_IN_FORMAT_2, UsageRecord
from rejelly_nb.core.events.bus import Event, TraceContext
from rejelly_nb.core.events.earlier import restore_earlier, with_links
from rejelly_nb.core.events.types import RUN, USAGE
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.json import dumps
from rejelly_nb.errors import TraceFileError

FORMAT = "rejelly_nb trace"
VERSION = 1
_MAX_HEADER_BYTES = 1024
# What a run can't be rebuilt without.
_NEEDED_DATA = {
    RUN.start.name: frozenset({"run_id", "name"}),
    RUN.end.name: frozenset({"status"}),
    USAGE.name: UsageRecord.__required_keys__ - set(ADDED_IN_FORMAT_2),
}


def write_events(events: Iterable[Event], path: str | os.PathLike[str]) -> None:
    """Write a trace file. If that fails part-way, a file that was there stays as it was."""
    events = list(with_links(events))
    header = {"format": FORMAT, "version": VERSION, "events": len(events)}
    lines = chain([header], map(Event.to_dict, events))
    write_atomically(path, (dumps(line) + b"\n" for line in lines))


def write_atomically(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent} to save {target.name} in.")
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read_events(path: str | os.PathLike[str]) -> list[Event]:
    """Read a whole trace file, or raise `TraceFileError` with the line that is wrong."""
    events: list[Event] = []
    number = 1
    try:
        with Path(path).expanduser().open("rb") as file:
            expected = _read_header(file.readline(_MAX_HEADER_BYTES))
            for line in file:
                number += 1
                if line.isspace():
                    continue
                if len(events) == expected:
                    raise ValueError(
                        f"the trace has ended, after {expected:,} events, but more follows."
                    )
                events.append(_read_event(line, first=not events))
        if len(events) < expected:
            raise ValueError(
                f"the file is cut short here, after {len(events):,} of {expected:,} events. "
                "Copy or save it again."
            )
    except ValueError as error:
        raise TraceFileError(f"{os.fspath(path)}, line {number}: {error}") from None
    restore_earlier(events)
    return events


def read_runs(path: str | os.PathLike[str]) -> list[Run]:
    """The run in a trace file, or that of each turn in the file of a conversation."""
    runs: list[list[Event]] = []
    root = None
    for event in read_events(path):
        if not runs or (root is None and RUN.start.matches(event)):
            runs.append([])
            root = event.trace.span_id
        runs[-1].append(event)
        if RUN.end.matches(event) and event.trace.span_id == root:
            root = None
    return list(map(Run.from_events, runs))


def _read_header(line: bytes) -> int:
    header = None
    with suppress(ValueError):
        header = from_json(line.removeprefix(codecs.BOM_UTF8))
    match header:
        case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
            raise ValueError(f"this trace is of version {version}. Upgrade rejelly_nb to read it.")
        case {"format": name, "events": int(count)} if name == FORMAT and count > 0:
            return count
    raise ValueError(
        'this is not the start of a trace. A trace is a file made by run.save("name.jsonl").'
    )


def _read_event(line: bytes, first: bool) -> Event:
    try:
        fields = from_json(line)
    except ValueError:
        fault = "this line is not JSON" if line.endswith(b"\n") else "the file is cut short here"
        raise ValueError(f"{fault}. Copy or save it again.") from None
    event = _to_event(fields)
    if first and not RUN.start.matches(event):
        raise ValueError(f"a trace begins with runWith:start, not {event.type!r:.40}.")
    if missing := _NEEDED_DATA.get(event.type, frozenset()) - event.data.keys():
        raise ValueError(f"this {event.type} event has no {min(missing)!r} in its data.")
    return event


def _to_event(fields: Any) -> Event:
    match fields:
        case {
            "type": str(kind),
            "timestamp": float() | int() as timestamp,
            "agent_id": str() | None as agent_id,
            "trace": {
                "trace_id": str(trace_id),
                "span_id": str(span_id),
                "parent_span_id": str() | None as parent_id,
                "attributes": dict(attributes),
            },
            "data": dict(data),
        }:
            trace = TraceContext(trace_id, span_id, parent_id, attributes)
            return Event(kind, timestamp, agent_id, trace, data)
    raise ValueError(
        "this is not a trace event, which has a type, timestamp, agent_id, trace and data."
    )

"""A span while it is open: the source of every trace event."""

import asyncio
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from itertools import count
from time import time
from types import TracebackType
from typing import Any, Generic, Self

from rejelly_nb.core.events.bus import Event, Subscriber, TraceContext, get_event_bus, log
from rejelly_nb.core.events.types import (
    CUSTOM,
    LOG,
    WAIT,
    CustomStart,
    Data,
    End,
    ErrorData,
    EventType,
    LogData,
    SpanType,
    Start,
    Status,
    WaitData,
)
from rejelly_nb.core.forks import after_fork
from rejelly_nb.core.values.json import clean_text, copy_json
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import note_text, scrub, seal_for_trace
from rejelly_nb.errors import BudgetExceededError, NotJsonError

RESERVED_PREFIX = "rejelly."
_MAX_ERROR_CHARS = 4_000
_MAX_CAUSES = 8
_NO_ATTRIBUTES: dict[str, Any] = {}
_span_ids: Iterator[int]

current_span: ContextVar["AnySpan | None"] = ContextVar("rejelly_span", default=None)


@after_fork
def _start_span_ids() -> None:
    global _span_ids
    _span_ids = count(int.from_bytes(os.urandom(7)) + (1 << 60))


_start_span_ids()


def status_of(error: BaseException | None) -> Status:
    if error is None:
        return "ok"
    if isinstance(error, asyncio.CancelledError | KeyboardInterrupt | GeneratorExit):
        return "cancelled"
    if isinstance(error, BaseExceptionGroup):
        return status_of(error.exceptions[0])
    return "over_budget" if isinstance(error, BudgetExceededError) else "error"


def describe_error(error: BaseException) -> ErrorData:
    described = _type_and_message(error)
    if causes := _causes_of(error):
        described["causes"] = list(map(_type_and_message, causes))
    return described


def _causes_of(error: BaseException) -> list[BaseException]:
    """The other errors that a traceback would show, nearest first."""
    chain = [error]
    for link in chain:
        members = link.exceptions[:_MAX_CAUSES] if isinstance(link, BaseExceptionGroup) else ()
        earlier = link.__cause__ if link.__suppress_context__ else link.__context__
        for cause in (*members, earlier):
            if cause is None or status_of(cause) == "cancelled":
                continue
            if len(chain) <= _MAX_CAUSES and all(cause is not known for known in chain):
                chain.append(cause)
    return chain[1:]


def _type_and_message(error: BaseException) -> ErrorData:
    try:
        message = _safe_to_show(str(error))
    except Exception:  # a broken __str__ must not hide the original error
        message = ""
    return {"type": type(error).__name__, "message": message}


def _safe_to_show(text: str) -> str:
    """Secrets are masked before the text is cut, as one that is cut in two would be missed."""
    note_text(text)
    return clean_text(scrub(text)[:_MAX_ERROR_CHARS])


class OpenSpan(Generic[Start, End]):
    """Emits `<kind>:start` with `data` on entry, and `<kind>:end` with `result` on exit."""

    __slots__ = ("_token", "agent_id", "data", "result", "sinks", "start", "trace", "type")

    agent_id: str | None
    sinks: tuple[Subscriber, ...]
    trace: TraceContext

    def __init__(self, type: SpanType[Start, End], data: Start) -> None:
        self.type, self.data = type, data
        self.result: End = {}  # type: ignore[assignment]
        span_id = next(_span_ids).to_bytes(8).hex()
        if parent := current_span.get():
            self.sinks, self.agent_id = parent.sinks, parent.agent_id
            above = parent.trace
            self.trace = TraceContext(above.trace_id, span_id, above.span_id, _NO_ATTRIBUTES)
        else:
            self.sinks, self.agent_id = (get_event_bus().emit,), None
            self.trace = TraceContext(os.urandom(16).hex(), span_id, None, _NO_ATTRIBUTES)

    def __enter__(self) -> Self:
        self._token = current_span.set(self)
        self.start = self.emit(self.type.start, self.data)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.end(error)
        if kind is not GeneratorExit:  # the garbage collector may close it in another context
            current_span.reset(self._token)

    def begin(self) -> None:
        """Start a span that is not used in a `with` block. `end` must follow."""
        self.start = self.emit(self.type.start, self.data)

    def end(self, error: BaseException | None) -> None:
        if error is not None:
            self.fail(error)
        given = self.result
        result = scrub(given) if given else given
        if result is not given and "key" in result:  # so that a snapshot can still serve it
            result["sealed"] = seal_for_trace(dict(given))
        if "status" not in result:
            result["status"] = "ok"
        self.emit(self.type.end, result, is_clean=True)

    def fail(self, error: BaseException) -> None:
        self.result["status"] = status_of(error)
        self.result["error"] = describe_error(error)

    def emit(self, type: EventType[Data], data: Data, is_clean: bool = False) -> Event[Data]:
        """Send an event, without its secrets. `is_clean` says that it is known to have none."""
        if type.may_hold_secrets and not is_clean:
            data = scrub(data)
        event = Event(type.name, time(), self.agent_id, self.trace, data)
        for sink in self.sinks:
            sink(event)
        return event

    def set_attribute(self, key: str, value: Any) -> None:
        """Put one JSON value on this span."""
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Merge JSON values into this span's attributes. Events already sent keep theirs."""
        self.merge(check_attributes(attributes))

    def merge(self, checked: dict[str, Any]) -> None:
        if checked:
            old = self.trace
            merged = old.attributes | checked
            self.trace = TraceContext(old.trace_id, old.span_id, old.parent_span_id, merged)


AnySpan = OpenSpan[Any, Any]


def error_line(error: ErrorData) -> str:
    """An error as `Type: message`, or as its type alone if it has no message."""
    return ": ".join(filter(None, (error["type"], error.get("message"))))


def error_text(error: BaseException) -> str:
    return error_line(_type_and_message(error))


def check_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(attributes, Mapping):
        raise NotJsonError(f"Attributes are a dict, such as {{'user': 7}}, not {attributes!r:.60}.")
    checked: dict[str, Any] = {}
    for key, value in copy_json(dict(attributes), "attributes").items():
        if key.startswith(RESERVED_PREFIX):
            warn(f"The attribute {key!r} was skipped: the prefix {RESERVED_PREFIX!r} is reserved.")
        else:
            checked |= preview({key: value})
    return scrub(checked)


def warn(message: str) -> None:
    """Log a warning, and put it in the trace."""
    message = _safe_to_show(message)
    log.warning("%s", message)
    if span := current_span.get():
        span.emit(LOG, LogData(level="warning", message=message))


def note_wait(seconds: float, reason: str) -> None:
    """Put in the trace that a request is about to wait, and what for."""
    if seconds > 0 and (span := current_span.get()):
        span.emit(WAIT, WaitData(seconds=seconds, reason=reason), is_clean=True)


def custom_span(name: str, attributes: Mapping[str, Any] | None = None) -> AnySpan:
    """Time a block of your own code as a span of the trace.

    with custom_span("rank", {"candidates": 40}) as span:
        span.set_attribute("kept", 5)
    """
    span = OpenSpan(CUSTOM, CustomStart(name=name))
    span.set_attributes(attributes or {})
    return span

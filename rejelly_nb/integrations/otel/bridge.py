"""Opens and ends an OpenTelemetry span for each of ours, as the events come."""

import re
from collections.abc import Callable
from contextvars import Token
from dataclasses import dataclass, field

from opentelemetry import context, trace

from rejelly_nb.core.events.bus import Event, get_event_bus
from rejelly_nb.core.events.spans import current_span
from rejelly_nb.core.events.tree import Span, SpanTree
from rejelly_nb.core.events.types import (
    EMBED_PROGRESS,
    JOB_AGREEMENT,
    JOB_PROGRESS,
    JOB_ROWS,
    RUN,
    USAGE,
)
from rejelly_nb.integrations.otel import attributes, content

# Usage becomes attributes of its span, and reports of progress are only for our own views.
_NOT_SPAN_EVENTS = {
    kind.name for kind in (USAGE, EMBED_PROGRESS, JOB_PROGRESS, JOB_ROWS, JOB_AGREEMENT)
}
_W3C_IDS = re.compile(r"([0-9a-f]{32}) ([0-9a-f]{16})", re.IGNORECASE)

_bridge: "_Bridge | None" = None


def enable_otel(
    tracer_provider: trace.TracerProvider | None = None, content: bool = False
) -> Callable[[], None]:
    """Report every run to the provider (by default the global one). Returns the off switch.

    Prompts, replies, tool data and error messages are left out unless `content=True`. Calling it
    again replaces the earlier setting, so rerunning a cell doesn't double the spans.

        disable = enable_otel(provider)
    """
    global _bridge
    tracer = trace.get_tracer("rejelly_nb", tracer_provider=tracer_provider)
    if _bridge:
        _bridge.disable()
    _bridge = _Bridge(tracer, content)
    return _bridge.disable


@dataclass(slots=True)
class _Pair:
    """Our span and its OpenTelemetry span. A turn's `answers` are its successful model calls."""

    ours: Span
    theirs: trace.Span
    token: Token[context.Context] | None
    answers: "list[_Pair]" = field(default_factory=list)


class _Bridge:
    def __init__(self, tracer: trace.Tracer, content: bool) -> None:
        self._tracer, self._content, self._enabled = tracer, content, True
        self._open: dict[str, _Pair] = {}
        self._unsubscribe = get_event_bus().subscribe("*", self._on_event)

    def disable(self) -> None:
        """Start no more spans. Those that are open still end when their work does."""
        self._enabled = False
        if not self._open:
            self._unsubscribe()

    def _on_event(self, event: Event) -> None:
        if event.type.endswith(":start"):
            if self._enabled:
                self._start(event)
        elif pair := self._open.get(event.trace.span_id):
            pair.ours.tree.feed(event)
            if event.type.endswith(":end"):
                self._end(pair, event)
            elif event.type not in _NOT_SPAN_EVENTS:
                details = attributes.of_point(event, self._content)
                pair.theirs.add_event(event.type, details, _nanoseconds(event.timestamp))

    def _start(self, event: Event) -> None:
        parent = self._open.get(event.trace.parent_span_id or "")
        # A tree for each run, so that a long job's rows are forgotten as they end.
        tree = parent.ours.tree if parent and not RUN.start.matches(event) else SpanTree()
        tree.feed(event)
        ours = tree.spans[event.trace.span_id]
        theirs = self._tracer.start_span(
            attributes.name_of(ours),
            _parent_context(event, parent),
            attributes.kind_of(ours),
            attributes.at_start(ours),
            start_time=_nanoseconds(ours.start),
        )
        token = context.attach(trace.set_span_in_context(theirs)) if _is_current(event) else None
        self._open[ours.id] = _Pair(ours, theirs, token)

    def _end(self, pair: _Pair, event: Event) -> None:
        del self._open[pair.ours.id]
        if pair.token and _is_current(event):
            context.detach(pair.token)
        parent = self._open.get(event.trace.parent_span_id or "")
        is_answer = pair.ours.kind == "model:call" and pair.ours.status == "ok"
        if is_answer and parent and parent.ours.kind == "turn":
            parent.answers.append(pair)  # only the turn has the reply, so this waits for its end
        else:
            for ended in (*pair.answers, pair):
                self._export(ended.ours, ended.theirs)
        if not self._enabled:
            self.disable()

    def _export(self, ours: Span, theirs: trace.Span) -> None:
        end = _nanoseconds(ours.end or ours.start)
        if theirs.is_recording():
            theirs.set_attributes(attributes.at_end(ours))
            if self._content:
                theirs.set_attributes(content.of_span(ours))
            if ours.failed:
                failure = ours.error if self._content else ours.data["error"]["type"]
                theirs.set_status(trace.StatusCode.ERROR, failure)
        theirs.end(end)


def _is_current(event: Event) -> bool:
    """Whether the event's span is the current one. It is not for events relayed from Dask."""
    running = current_span.get()
    return running is not None and running.trace.span_id == event.trace.span_id


def _parent_context(event: Event, parent: _Pair | None) -> context.Context | None:
    """The OpenTelemetry parent for a new span. None means whichever span is current."""
    if parent:
        return None if _is_current(event) else trace.set_span_in_context(parent.theirs)
    given = _W3C_IDS.fullmatch(f"{event.trace.trace_id} {event.trace.parent_span_id}")
    if not given or not RUN.start.matches(event):
        return None
    sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    remote = trace.SpanContext(int(given[1], 16), int(given[2], 16), True, sampled)
    return trace.set_span_in_context(trace.NonRecordingSpan(remote))


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)

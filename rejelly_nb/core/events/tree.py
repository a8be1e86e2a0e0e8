"""Events as a tree of spans."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.sent import Sources, from_pieces, split_added
from rejelly_nb.core.events.spans import error_line
from rejelly_nb.core.events.types import (
    REBORN,
    REJECTED,
    USAGE,
    WAIT,
    Kind,
    RejectedData,
    SentData,
    SpanData,
    Status,
    TurnSetup,
    WaitData,
)
from rejelly_nb.core.llm.earlier import with_earlier
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.reply import Reply

_NOT_KEPT: Message = {"role": "user", "content": "[An earlier message, which was not kept.]"}


@dataclass(slots=True, eq=False, repr=False)
class Span:
    """A start event and its end, with all that happened between them.

    `kind` is the events' type without `:start`, `data` is their data merged, and `events` holds the
    point events. `records`, `size` (in spans) and `failures` include all that is below it. A
    rejected turn's data gains `issues`, and a reborn generation's `changes`.
    """

    id: str
    kind: Kind
    parent: "Span | None"
    agent_id: str | None
    start: float
    data: SpanData
    attributes: dict[str, Any]
    tree: "SpanTree"
    opening: Event
    end: float | None = None
    children: list["Span"] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    records: list[UsageRecord] = field(default_factory=list)
    size: int = 0
    failures: int = 0
    first_messages: Sequence[Message] = ()  # for a turn, the first two of `own_messages`
    _sent: list[Message] | None = None

    @property
    def name(self) -> str:
        data = self.data
        match self.kind:
            case "generation":
                return f"generation {data['generation']}"
            case "turn":
                return f"turn {data['turn']}"
            case "promptAgent":
                return data["policy"]
            case "model:call":
                return data["model"]
            case "tools:execute":
                return f"tools {data['step']}"
            case "resource:op":
                return f"{data['op']} {data['key']}"
            case "instrument:op":
                return f"{data['name']}.{data['op']}"
        return str(data.get("name", self.kind))

    @property
    def status(self) -> Status:
        return self.data.get("status", "running")

    @property
    def failed(self) -> bool:
        return self.status in ("error", "over_budget")

    @property
    def error(self) -> str | None:
        error = self.data.get("error")
        return error_line(error) if error else None

    @property
    def causes(self) -> list[str]:
        """The errors that led to `error`, nearest first."""
        error = self.data.get("error")
        return list(map(error_line, error.get("causes", ()))) if error else []

    @property
    def usage(self) -> UsageStats:
        return UsageStats(self.records)

    @property
    def duration(self) -> float | None:
        """In seconds; None while it runs."""
        return None if self.end is None else self.end - self.start

    @property
    def live(self) -> Reply | None:
        """For a model call that is streaming, the reply so far."""
        return self.opening.live

    @property
    def given_messages(self) -> list[Message]:
        """For a turn, the messages that its policy gave, with those of its conversation."""
        return with_earlier(self.own_messages, self.earlier_messages)

    @property
    def earlier_messages(self) -> list[Message]:
        """For a turn in a conversation, the messages from before its agent was called."""
        turn = self._turn or self
        if earlier := turn.opening.earlier:
            return earlier.messages(masked=True)
        return [_NOT_KEPT] * turn.data["chat"]["messages"] if "chat" in turn.data else []

    @property
    def own_messages(self) -> list[Message]:
        """For a turn, the messages that its policy gave. `data` has only those new in this turn."""
        pieces, turn = [], self._turn
        while turn:
            pieces.append(turn.data.get("messages", ()))
            turn = self.tree.spans.get(turn.data.get("continues", ""))
        return [message for piece in reversed(pieces) for message in piece]

    @property
    def given_setup(self) -> TurnSetup:
        """For a turn, the `tools`, `schema`, `tool_choice` and `settings` that its policy gave."""
        turn = self._turn or self
        return self.tree.spans.get(turn.data.get("setup_as", ""), turn).data.get("setup", {})

    @property
    def messages(self) -> list[Message]:
        """For a turn or a model call, the messages as they left, after middleware and adapter."""
        if "messages" not in self.changes:
            return self.given_messages
        # Each request is built on an earlier one, and there may be too many to recurse through.
        request = self._request
        unread, call = [], cast("Span | None", request)
        while call and call._sent is None:
            unread.append(call)
            call = self.tree.spans.get(call.changes.get("earlier", ""))
        earlier = call._sent if call else None
        for call in reversed(unread):
            sources: Sources = {"turn": call.given_messages, "earlier": earlier or ()}
            earlier = call._sent = from_pieces(call.changes.get("messages", ()), sources)
        return list(request._sent or ())

    @property
    def setup(self) -> TurnSetup:
        """For a turn or a model call, `given_setup` as it left."""
        source = self.tree.spans.get(self.changes.get("setup_as", ""), self)
        return self.given_setup | source.changes.get("setup", {})

    @property
    def added(self) -> list[Message]:
        """What middleware and the adapter wrote: their messages, and the text they appended."""
        given = self.given_messages
        known = set(map(id, given))
        parts = (split_added(each, given)[1] for each in self.messages if id(each) not in known)
        return list(filter(None, parts))

    @property
    def changes(self) -> SentData:
        """For a turn or a model call, the trace's record of how its request was changed."""
        return self._request.data.get("sent", {})

    @property
    def _turn(self) -> "Span | None":
        if self.kind != "model:call":
            return self
        return next((span for span in self.lineage() if span.kind == "turn"), None)

    @property
    def _request(self) -> "Span":
        """Of a turn's requests, the last that was answered, or else the last."""
        calls = self.own("model:call") if self.kind == "turn" else []
        return ([call for call in calls if call.status == "ok"] or calls or [self])[-1]

    def walk(self) -> Iterator["Span"]:
        """This span and all below it, each before its children."""
        stack = [self]
        while stack:
            yield (span := stack.pop())
            stack += reversed(span.children)

    def lineage(self) -> Iterator["Span"]:
        """This span, then each one above it."""
        span: Span | None = self
        while span:
            yield span
            span = span.parent

    def find(self, kind: Kind) -> list["Span"]:
        """Every span of this kind, from here down."""
        return [span for span in self.walk() if span.kind == kind]

    def own(self, kind: Kind) -> list["Span"]:
        """The spans of this kind below this one, without those of sub-agents."""
        found, stack = [], self.children[::-1]
        while stack:
            if (span := stack.pop()).kind == kind:
                found.append(span)
            elif span.kind != "agent":
                stack += reversed(span.children)
        return found

    def __repr__(self) -> str:
        return f"<Span {self.kind} {self.name!r} {self.status}>"


class SpanTree:
    """Builds spans one event at a time, so that a live view processes each event only once."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.spans: dict[str, Span] = {}
        self.roots: list[Span] = []
        self.failed_tools: list[Span] = []
        self.streaming: dict[str, Span] = {}
        self.waits: dict[str, Event[WaitData]] = {}  # the latest of each open span
        self.embeds: list[Span] = []
        self.fed = 0
        for event in events:
            self.feed(event)

    def feed(self, event: Event) -> None:
        self.fed += 1
        kind, _, phase = event.type.rpartition(":")
        if phase == "start":
            self._open(cast(Kind, kind), event)
        elif span := self.spans.get(event.trace.span_id):
            if phase == "end":
                self._close(span, event)
            else:
                self._note(span, event)

    def _close(self, span: Span, event: Event) -> None:
        span.end, span.attributes = event.timestamp, event.trace.attributes
        span.data = span.data | event.data
        self.streaming.pop(span.id, None)
        self.waits.pop(span.id, None)
        if span.failed:
            for above in span.lineage():
                above.failures += 1
            if span.kind == "tool:call":
                self.failed_tools.append(span)

    def _note(self, span: Span, event: Event) -> None:
        span.events.append(event)
        if USAGE.matches(event):
            for above in span.lineage():
                above.records.append(event.data)
        elif REBORN.matches(event):
            ended = next(child for child in reversed(span.children) if child.kind == "generation")
            ended.data = ended.data | {"changes": event.data.get("changes", {})}
        elif REJECTED.matches(event):
            self._reject(span, event.data)
        elif WAIT.matches(event):
            self.waits[span.id] = event

    def _reject(self, span: Span, verdict: RejectedData) -> None:
        for turn in reversed(span.children):
            if turn.kind == "turn" and turn.data["turn"] == verdict["turn"]:
                turn.data = turn.data | {"issues": verdict.get("issues", [verdict["failure_type"]])}
                return

    def _open(self, kind: Kind, event: Event) -> None:
        trace = event.trace
        parent = self.spans.get(trace.parent_span_id or "")
        span = self.spans[trace.span_id] = Span(
            trace.span_id,
            kind,
            parent,
            event.agent_id,
            event.timestamp,
            event.data,
            trace.attributes,
            self,
            event,
        )
        (parent.children if parent else self.roots).append(span)
        for above in span.lineage():
            above.size += 1
        if kind == "model:call":
            self.streaming[span.id] = span
        elif kind == "embed":
            self.embeds.append(span)
        elif kind == "turn":
            earlier = self.spans.get(span.data.get("continues", ""))
            inherited = earlier.first_messages if earlier else ()
            span.first_messages = [*inherited, *span.data.get("messages", ())[:2]][:2]

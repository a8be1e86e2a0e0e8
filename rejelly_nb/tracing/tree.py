"""Events as a tree of spans."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from rejelly_nb.core.events import Event
from rejelly_nb.core.messages import Message
from rejelly_nb.core.reply import Reply
from rejelly_nb.core.usage import UsageRecord, UsageStats


@dataclass(slots=True, eq=False, repr=False)
class Span:
    """A start event and its end, with all that happened between them.

    `kind` is the events' type without `:start`, `data` is their data merged, and `events` holds the
    point events. `usage` includes the children's.
    """

    id: str
    kind: str
    parent: "Span | None"
    agent_id: str | None
    start: float
    data: dict[str, Any]
    attributes: dict[str, Any]
    tree: "SpanTree"
    opening: Event
    end: float | None = None
    children: list["Span"] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    usage: UsageStats = field(default_factory=UsageStats)

    @staticmethod
    def root_of(events: Iterable[Event]) -> "Span":
        return SpanTree(events).roots[0]

    @property
    def name(self) -> str:
        data = self.data
        match self.kind:
            case "generation" | "turn":
                return f"{self.kind} {data[self.kind]}"
            case "promptAgent":
                return str(data["policy"])
            case "model:call":
                return str(data["model"])
            case "tools:execute":
                return f"tools {data['step']}"
            case "resource:op":
                return f"{data['op']} {data['key']}"
            case "instrument:op":
                return f"{data['name']}.{data['op']}"
        return str(data.get("name", self.kind))

    @property
    def status(self) -> str:
        return str(self.data.get("status", "running"))

    @property
    def error(self) -> str | None:
        error = self.data.get("error")
        return error and ": ".join(filter(None, (error["type"], error.get("message"))))

    @property
    def duration(self) -> float | None:
        """In seconds; None while it runs."""
        return None if self.end is None else self.end - self.start

    @property
    def live(self) -> Reply | None:
        """For a model call that is streaming, the reply so far."""
        return self.opening.live

    @property
    def messages(self) -> list[Message]:
        """For a turn, all that was sent. Its own data has only what earlier turns lack."""
        pieces, turn = [], cast("Span | None", self)
        while turn:
            pieces.append(turn.data.get("messages", ()))
            turn = self.tree.spans.get(turn.data.get("continues", ""))
        return [message for piece in reversed(pieces) for message in piece]

    @property
    def setup(self) -> dict[str, Any]:
        """For a turn, its `tools`, `schema`, `tool_choice` and `settings`."""
        source = self.tree.spans.get(self.data.get("setup_as", ""), self)
        return cast(dict[str, Any], source.data.get("setup", {}))

    def walk(self) -> Iterator["Span"]:
        """This span and all below it, each before its children."""
        stack = [self]
        while stack:
            yield (span := stack.pop())
            stack += reversed(span.children)

    def find(self, kind: str) -> list["Span"]:
        """Every span of this kind, from here down."""
        return [span for span in self.walk() if span.kind == kind]

    def __repr__(self) -> str:
        return f"<Span {self.kind} {self.name!r} {self.status}>"


class SpanTree:
    """Grows as it is fed, so that a live view pays for each event once."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.spans: dict[str, Span] = {}
        self.roots: list[Span] = []
        for event in events:
            self.feed(event)

    def feed(self, event: Event) -> None:
        kind, _, phase = event.type.rpartition(":")
        if phase == "start":
            self._open(kind, event)
        elif (span := self.spans.get(event.trace.span_id)) is None:
            return
        elif phase == "end":
            span.end, span.attributes = event.timestamp, event.trace.attributes
            span.data = span.data | event.data
        else:
            span.events.append(event)
            above: Span | None = span if event.type == "budget:update" else None
            while above:
                above.usage.add(cast(UsageRecord, event.data))
                above = above.parent

    def _open(self, kind: str, event: Event) -> None:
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

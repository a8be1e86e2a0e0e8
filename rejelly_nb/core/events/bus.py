"""Trace events, and the bus that carries them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import iscoroutinefunction
from typing import Any, Generic, Self

from typing_extensions import TypeVar

from rejelly_nb.core.llm.earlier import Earlier
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.errors import NotAFunctionError

log = logging.getLogger("rejelly_nb")

EventData = TypeVar("EventData", default=Any)


@dataclass(slots=True)
class TraceContext:
    """The ids that place an event in its trace, and the attributes of its span."""

    trace_id: str
    span_id: str
    parent_span_id: str | None
    attributes: dict[str, Any]


@dataclass(slots=True)
class Event(Generic[EventData]):
    """One thing that happened in a run. `data` holds JSON values, and is not to be changed.

    While a model call streams, `live` on its start event is the reply so far. Where `data` has
    `chat`, `earlier` is the conversation up to there.
    """

    type: str
    timestamp: float
    agent_id: str | None
    trace: TraceContext
    data: EventData
    live: Reply | None = field(default=None, repr=False, compare=False)
    earlier: Earlier | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        trace = self.trace
        return {
            "type": self.type,
            "timestamp": self.timestamp,
            "agent_id": self.agent_id,
            "trace": {
                "trace_id": trace.trace_id,
                "span_id": trace.span_id,
                "parent_span_id": trace.parent_span_id,
                "attributes": trace.attributes,
            },
            "data": self.data,
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "trace": TraceContext(**fields["trace"])})


Subscriber = Callable[[Event], object]


class EventBus:
    """Hands each event to its subscribers, at once and in the context that it happened in.

    stop = get_event_bus().subscribe("agent:end", print)
    """

    def __init__(self) -> None:
        self._subscriptions: dict[object, tuple[str, Subscriber]] = {}
        self._by_type: dict[str, list[Subscriber]] = {}

    def subscribe(self, type: str, fn: Subscriber) -> Callable[[], None]:
        """Call `fn` with events of this type, or all for "*". Returns a function to stop that."""
        if not callable(fn) or iscoroutinefunction(fn):
            raise NotAFunctionError(
                f"A subscriber must be a plain function, not {fn!r:.60}. "
                "To await something, put the event in a queue."
            )
        token = object()
        self._subscriptions[token] = type, fn
        self._by_type = {}

        def unsubscribe() -> None:
            self._subscriptions.pop(token, None)
            self._by_type = {}

        return unsubscribe

    def emit(self, event: Event) -> None:
        try:
            subscribers = self._by_type[event.type]
        except KeyError:
            subscribers = self._subscribers_of(event.type)
        for fn in subscribers:
            try:
                fn(event)
            except Exception:
                log.exception("A subscriber failed on %s", event.type)

    def _subscribers_of(self, type: str) -> list[Subscriber]:
        by_type = self._by_type  # taken first, as another thread may subscribe and replace it
        subscriptions = list(self._subscriptions.values())
        by_type[type] = [fn for on, fn in subscriptions if on in ("*", type)]
        return by_type[type]


_bus = EventBus()


def get_event_bus() -> EventBus:
    """Return the bus that every run in this process reports to."""
    return _bus

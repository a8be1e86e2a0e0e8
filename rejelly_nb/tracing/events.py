"""The names that a reader of runs needs. The core defines them."""

from rejelly_nb.core.events.bus import Event, EventBus, get_event_bus
from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.runtime.run import Run

__all__ = ["Event", "EventBus", "Run", "Span", "get_event_bus"]

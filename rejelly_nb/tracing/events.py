"""The names that a reader of runs needs. The core defines them."""

from rejelly_nb.core.events import Event, EventBus, get_event_bus
from rejelly_nb.core.run import Run

__all__ = ["Event", "EventBus", "Run", "get_event_bus"]

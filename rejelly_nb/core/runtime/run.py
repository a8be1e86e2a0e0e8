"""A run: what happened, what it used and how it ended."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.usage import UsageRecord, UsageStats
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.types import Status
from rejelly_nb.core.runtime.host import host

if TYPE_CHECKING:
    from rejelly_nb.core.agents.agent import Agent
    from rejelly_nb.core.events.tree import Span
    from rejelly_nb.core.runtime.run_with import RunOptions


class AgentCall(NamedTuple):
    agent: "Agent[..., Any]"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Run:
    """One run, live or finished. As the result of a cell, it shows its trace.

    `value` is what its last top-level agent returned, and `error` what ended it. In a run that was
    loaded, `value` is the JSON that the trace recorded. `call` is its top-level agent call, if it
    made exactly one, and `options` what it was opened with.
    """

    def __init__(self, id: str, account: Account) -> None:
        self.id, self.account = id, account
        self.events: list[Event] = []
        self.status: Status = "running"
        self.value: Any = None
        self.error: BaseException | None = None
        self.call: AgentCall | None = None
        self.options: RunOptions | None = None
        self.on_cancel: Callable[[], object] | None = None

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> "Run":
        """Rebuild a run from its events, the first of which is its `runWith:start`."""
        events = list(events)
        first = events[0]
        run = cls(first.data["run_id"], Account("this run"))
        run.events = events
        for event in events:
            if event.type == "budget:update":
                run.account.book(cast(UsageRecord, event.data))
            elif event.type == "runWith:end" and event.trace.span_id == first.trace.span_id:
                run.status, run.value = event.data["status"], event.data.get("value")
        return run

    @property
    def name(self) -> str:
        return str(self.events[0].data["name"])

    @property
    def usage(self) -> UsageStats:
        """The totals of everything in the run."""
        return self.account.usage()

    @property
    def trace(self) -> "Span":
        """The root span."""
        return host.services.build_trace(self)

    def cancel(self) -> None:
        """Stop the run, from any thread. Nothing happens if it has ended."""
        if on_cancel := self.on_cancel:
            on_cancel()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the events to a `.jsonl` file, or the view to one self-contained `.html` file."""
        host.services.save(self, path)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return host.services.show(self)

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.status}>"

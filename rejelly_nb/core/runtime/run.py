"""A run: what happened, what it used and how it ended."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, NamedTuple, TypedDict, cast

from rejelly_nb.core.budget.account import NO_CAP, Account, Cap
from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.events.bus import Event, EventBus
from rejelly_nb.core.events.tree import Span, SpanTree
from rejelly_nb.core.events.types import (
    JOB_PROGRESS,
    JOB_ROWS,
    RUN,
    USAGE,
    Data,
    EventType,
    JobProgress,
    JobRows,
    RunStart,
    Status,
)
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.replay import ReplaySource
from rejelly_nb.core.values.copies import copy_data

# The attribute that holds the run id of a job's row. It tags all usage in the row, even that of
# nested runs.
ROW = "rejelly.row"

RunKind = Literal["call", "job", "row"]


class TraceOptions(TypedDict, total=False):
    trace_id: str
    parent_span_id: str
    name: str
    attributes: Mapping[str, Any]


@dataclass(slots=True)
class RunOptions:
    """The arguments of `run_with`, and what jobs need besides.

    `account` replaces the run's own, and must have the enclosing account as its parent. The events
    of a job's rows stay out of the job's own.
    """

    model: ModelLike | None = None
    model_registry: Mapping[str, ModelLike] | None = None
    providers: Mapping[str, Any] | None = None
    scope: Mapping[str, Any] | None = None
    cap: Cap = NO_CAP
    event_bus: EventBus | None = None
    trace: TraceOptions | None = None
    source: ReplaySource | None = None
    account: Account | None = None
    kind: RunKind = "call"
    snapshot: Mapping[str, Any] | None = None  # what `source` was made from


class AgentCall(NamedTuple):
    agent: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copied(self, most_values: float = math.inf) -> "AgentCall":
        return AgentCall(self.agent, *copy_data((self.args, self.kwargs), most_values))


class Run:
    """One run, live or finished. As the result of a cell, it shows its trace.

    `value` is what its last top-level agent returned, and `error` what ended it. In a run that was
    loaded, `value` is the JSON that the trace recorded. `call` is its top-level agent call, if it
    made exactly one, and `options` what it was opened with. `kind` is "job" for a run of
    `map_agent`, `estimate` or `compare`, "row" for one of its rows, and "call" for any other.
    """

    def __init__(self, id: str, account: Account, kind: RunKind = "call") -> None:
        self.id, self.account, self.kind = id, account, kind
        self.events: list[Event] = []
        self.status: Status = "running"
        self.value: Any = None
        self.error: BaseException | None = None
        self.call: AgentCall | None = None
        self.options: RunOptions | None = None
        self.cancelled = False  # whether it was told to stop, which it may not have done yet
        self.on_cancel: Callable[[], object] | None = None

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> "Run":
        """Rebuild a run from its events, the first of which is its `runWith:start`."""
        events = list(events)
        first: Event[RunStart] = events[0]
        run = cls(first.data["run_id"], Account("this run"))
        run.events = events
        for event in events:
            if USAGE.matches(event):
                run.account.book(event.data)
            elif event.trace.span_id != first.trace.span_id:
                continue
            elif JOB_PROGRESS.matches(event):
                run.kind = "job"
            elif RUN.end.matches(event):
                run.status, run.value = event.data["status"], event.data.get("value")
                if ROW in event.trace.attributes:
                    run.kind = "row"
        return run

    @property
    def name(self) -> str:
        return self._start["name"]

    @property
    def _start(self) -> RunStart:
        return cast(RunStart, self.events[0].data)

    @property
    def usage(self) -> UsageStats:
        """The totals of everything in the run."""
        return self.account.usage()

    @property
    def trace(self) -> Span:
        """The root span."""
        return SpanTree(self.events).roots[0]

    @property
    def cell(self) -> int | None:
        """The execution count of the notebook cell that started it."""
        return self._start["cell"]

    @property
    def progress(self) -> JobProgress | None:
        """The latest report of a job."""
        return self._latest(JOB_PROGRESS)

    @property
    def rows(self) -> JobRows | None:
        """How each row of a finished job ended, and the id of its own run."""
        return self._latest(JOB_ROWS)

    def _latest(self, type: EventType[Data]) -> Data | None:
        if self.kind != "job":
            return None
        return next((event.data for event in reversed(self.events) if type.matches(event)), None)

    def cancel(self) -> None:
        """Stop the run, from any thread. Nothing happens if it has ended."""
        self.cancelled |= self.status == "running"
        if on_cancel := self.on_cancel:
            on_cancel()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the events to a `.jsonl` file, or the view to one self-contained `.html` file."""
        host.save(self, path)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return host.show(self)

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.status}>"

"""The name of each event, and the keys of its data. docs/events.md says what they mean.

Stores and trace files hold these names and keys, so none of them may change its meaning.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, NotRequired, TypedDict, TypeGuard, TypeVar

from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.llm.content import Content
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import ToolSpec

Status = Literal["running", "ok", "error", "cancelled", "over_budget"]
FailureType = Literal["parse", "schema", "validator"]
SentSource = Literal["turn", "earlier"]
Kind = Literal[
    "runWith",
    "agent",
    "generation",
    "promptAgent",
    "turn",
    "model:call",
    "embed",
    "tools:execute",
    "tool:call",
    "resource:op",
    "instrument:op",
    "custom:span",
]

Data = TypeVar("Data", bound=Mapping[str, object])
Start = TypeVar("Start", bound=Mapping[str, object])
End = TypeVar("End", bound="SpanEnd")


_KEYS_WITHOUT_TEXT = frozenset(
    {
        "generation",
        "turn",
        "step",
        "attempt",
        "provider",
        "model",
        "reserved_nano_usd",
        "max_tokens",
    }
)


class EventType(Generic[Data]):
    """Ties the name of an event to the type of its data."""

    def __init__(self, name: str, data: type[Data]) -> None:
        self.name, self.data = name, data
        self.may_hold_secrets = not data.__annotations__.keys() <= _KEYS_WITHOUT_TEXT

    def matches(self, event: Event) -> TypeGuard[Event[Data]]:
        return event.type == self.name

    def data_in(self, events: Iterable[Event]) -> list[Data]:
        """The data of those events that are of this type."""
        return [event.data for event in events if event.type == self.name]

    def latest_in(self, events: Sequence[Event]) -> Data | None:
        return next((event.data for event in reversed(events) if event.type == self.name), None)


class SpanType(Generic[Start, End]):
    """A kind of span, with the events that start and end it."""

    def __init__(self, kind: Kind, start: type[Start], end: type[End]) -> None:
        self.start, self.end = EventType(f"{kind}:start", start), EventType(f"{kind}:end", end)


class ErrorData(TypedDict):
    type: str
    message: str
    causes: NotRequired[list["ErrorData"]]


class SpanEnd(TypedDict, total=False):
    status: Status
    error: ErrorData
    sealed: dict[str, Any]


class RunStart(TypedDict):
    run_id: str
    name: str
    cell: int | None
    depth: int
    cap: dict[str, float]
    snapshot: NotRequired[bool]


class ValueEnd(SpanEnd, total=False):
    value: Any


class ChatLink(TypedDict):
    """The messages of one turn of a conversation, and the digest of all `before` them."""

    before: str
    messages: list[Message]


class ChatPlace(TypedDict):
    """Which turn of a conversation this is, and how many `messages` came before it.

    Only a trace file has `links`, by their digests.
    """

    turn: int
    messages: int
    digest: NotRequired[str]
    links: NotRequired[dict[str, ChatLink]]


class AgentStart(TypedDict):
    name: str
    path: str
    arguments: Any
    cells: NotRequired[Any]
    chat: NotRequired[ChatPlace]


class GenerationStart(TypedDict):
    generation: int


class GenerationEnd(SpanEnd, total=False):
    outcome: Literal["return", "reborn"]
    scope: dict[str, Any]
    memory: dict[str, dict[str, Any]]
    cap: dict[str, float]


class PromptStart(TypedDict):
    policy: str
    scope: NotRequired[dict[str, Any]]
    loop_middleware: NotRequired[dict[str, Any]]


class TurnSetup(TypedDict, total=False):
    tools: Sequence[ToolSpec]
    schema: dict[str, Any] | None
    tool_choice: str | None
    settings: dict[str, Any]


class TurnStart(TypedDict):
    turn: int
    provider: str
    model: str
    messages: NotRequired[list[Message]]
    continues: NotRequired[str]
    setup: NotRequired[TurnSetup]
    setup_as: NotRequired[str]
    chat: NotRequired[ChatPlace]


class TurnEnd(SpanEnd, total=False):
    message: Message
    finish_reason: str
    usage: dict[str, float]
    nano_usd: int | None
    other_models: bool
    behaviour: str
    key: str
    reused: bool


class ModelCallStart(TypedDict):
    provider: str
    model: str
    attempt: int
    reserved_nano_usd: NotRequired[int | None]
    max_tokens: NotRequired[int]


class SentPiece(TypedDict, total=False):
    """Messages `start` to `stop` of a `source`, or a new `message`.

    With `chars`, the message's text follows that many characters of message `start` of the source.
    """

    source: SentSource
    start: int
    stop: int
    message: Message
    chars: int


class SentData(TypedDict, total=False):
    """How a request differs from its turn. `earlier` and `setup_as` are ids of other requests."""

    messages: list[SentPiece]
    earlier: str
    setup: TurnSetup
    setup_as: str


class ModelCallEnd(SpanEnd, total=False):
    """An adapter's `Note` events add their keys to these."""

    partial: Message
    http_status: int
    schema_mode: str
    served_as: str
    batch: str
    sent: SentData


class EmbedStart(TypedDict):
    """`texts` is how many there are, and `sample` has the start of the first few."""

    provider: str
    model: str
    texts: int
    sample: list[str]


class EmbedEnd(SpanEnd, total=False):
    dimensions: int
    reused: bool


class EmbedProgress(TypedDict):
    done: int
    total: int
    reused: int


class ToolRoundStart(TypedDict):
    step: int


class ToolCallStart(TypedDict):
    name: str
    arguments: Any
    call_id: NotRequired[str]


class ToolCallEnd(ValueEnd, total=False):
    content: Content
    cut_chars: int
    typed: bool
    key: str
    other_key: str
    fingerprint: str
    reused: bool


class ResourceStart(TypedDict):
    key: str
    op: str


class InstrumentStart(TypedDict):
    name: str
    op: str


class CustomStart(TypedDict):
    name: str


class RebornData(TypedDict):
    generation: int
    changes: dict[str, Any]


class AcceptedData(TypedDict):
    turn: int


class RejectedData(TypedDict):
    turn: int
    failure_type: FailureType
    issues: list[str]
    booked: NotRequired[list[list[Any]]]  # the `time` and `request` of each of its usage records


class LogData(TypedDict):
    level: str
    message: str


class WaitData(TypedDict):
    seconds: float
    reason: str  # it follows "waiting for"


class JobOutcome(TypedDict):
    name: str
    status: Status
    rows: int


class BatchProgress(TypedDict):
    """A batch of a job. `id` is the provider's, and `seconds` counts from when it was sent."""

    id: str | None
    model: str
    state: str
    requests: int
    answered: int
    seconds: float
    has_ended: bool
    most_nano_usd: NotRequired[int]  # what it can cost, if a cap has bounded its replies


class JobProgress(TypedDict):
    """Only the last report of a job has a `summary`, which says its `outcomes` and its `notes`."""

    total: int
    done: int
    failed: int
    failed_tools: int
    reused: int
    seconds_left: float | None
    held_back: bool
    spent_nano_usd: int
    unconfirmed_nano_usd: int
    saved_nano_usd: int
    cap_nano_usd: int | None
    concurrency: int
    wait: NotRequired[WaitData]
    batches: NotRequired[list[BatchProgress]]
    summary: NotRequired[str]
    outcomes: NotRequired[list[JobOutcome]]
    notes: NotRequired[str]


class JobRows(TypedDict):
    """How each row of a job ended, as columns. A row that never ran has no `run_id`."""

    position: list[int]
    run_id: list[str | None]
    status: list[Status]
    error_type: list[str | None]
    cost_usd: list[float | None]


RoundKind = Literal["sample", "teach", "audit", "rest"]
Stage = Literal["reading", "fitting", "asking", "done", "stopped"]


class AgreementRound(TypedDict):
    """`mistakes` are the audited student's, and are known once the round has ended."""

    kind: RoundKind
    rows: int
    mistakes: NotRequired[int]


class LabelAudit(TypedDict):
    """As columns, for each label: the agent's rows in the audit's even sample, those on which the
    student agreed, and the rows of the result that have it from the student."""

    label: list[str]
    audited: list[int]
    agreed: list[int]
    student_rows: list[int]


class JobAgreement(TypedDict):
    """How a job with `agree=` stands. Until it is done, the student's share is a forecast.

    `rows` leaves out those that don't fit the agent, and `bound` is the share proven to agree.
    """

    agree: float
    rows: int
    stage: Stage
    rounds: list[AgreementRound]
    student_rows: int
    saved_usd: float | None
    bound: float | None
    labels: NotRequired[LabelAudit]


RUN = SpanType("runWith", RunStart, ValueEnd)
AGENT = SpanType("agent", AgentStart, ValueEnd)
GENERATION = SpanType("generation", GenerationStart, GenerationEnd)
PROMPT = SpanType("promptAgent", PromptStart, SpanEnd)
TURN = SpanType("turn", TurnStart, TurnEnd)
MODEL_CALL = SpanType("model:call", ModelCallStart, ModelCallEnd)
EMBED = SpanType("embed", EmbedStart, EmbedEnd)
TOOL_ROUND = SpanType("tools:execute", ToolRoundStart, SpanEnd)
TOOL_CALL = SpanType("tool:call", ToolCallStart, ToolCallEnd)
RESOURCE = SpanType("resource:op", ResourceStart, SpanEnd)
INSTRUMENT = SpanType("instrument:op", InstrumentStart, SpanEnd)
CUSTOM = SpanType("custom:span", CustomStart, SpanEnd)

REBORN = EventType("agent:reborn", RebornData)
ACCEPTED = EventType("validation:success", AcceptedData)
REJECTED = EventType("validation:fail", RejectedData)
USAGE = EventType("budget:update", UsageRecord)
LOG = EventType("sys:log", LogData)
EMBED_PROGRESS = EventType("embed:progress", EmbedProgress)
WAIT = EventType("model:wait", WaitData)
JOB_PROGRESS = EventType("job:progress", JobProgress)
JOB_ROWS = EventType("job:rows", JobRows)
JOB_AGREEMENT = EventType("job:agreement", JobAgreement)


class SpanData(
    AgentStart,
    GenerationStart,
    GenerationEnd,
    PromptStart,
    TurnStart,
    TurnEnd,
    ModelCallStart,
    ModelCallEnd,
    EmbedStart,
    EmbedEnd,
    ToolRoundStart,
    ToolCallStart,
    ToolCallEnd,
    total=False,
):
    """Every key that a span's start and end can have. One span has only those of its kind."""

    run_id: str
    cell: int | None
    depth: int
    snapshot: bool
    op: str
    issues: list[str]  # of a turn whose answer was rejected
    changes: dict[str, Any]  # of a generation that was reborn

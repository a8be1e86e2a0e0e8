"""Usage: one record per attempt, and totals over records."""

import json
from collections.abc import Hashable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from decimal import Decimal
from threading import RLock
from typing import Any, ClassVar, Literal, NamedTuple, TypedDict

from rejelly_nb.core.values.wording import NANO_PER_USD

NANO_PER_UNIT = {"nano_usd": 1, "micro_usd": 1_000}

Costs = dict[str, int]

_MAX_UNREAD = 64
_adding_up = RLock()  # views read from threads of their own


class UsageRecord(TypedDict):
    """A row of the ledger, and the data of a `budget:update` event.

    `costs` is None when the price is unknown. `run_id` is the innermost run and `root_id` the
    outermost. `attributes` are the trace attributes in force at the time.
    """

    time: float
    run_id: str
    root_id: str
    cell: int | None
    agent: str | None
    path: str
    generation: int | None
    turn: int | None
    type: Literal["model", "tool"]
    provider: str | None
    model: str | None
    tool: str | None
    prompt_tokens: int
    completion_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    quantity: float | None
    unit: str | None
    details: dict[str, Any] | None
    costs: Costs | None
    saved_nano_usd: int | None
    estimated: bool
    reused: bool
    status: str
    duration_s: float | None
    ttft_s: float | None
    attributes: dict[str, Any]


def nano_usd(costs: Mapping[str, int]) -> int:
    """Add up the units that are dollars."""
    return costs.get("nano_usd", 0) + costs.get("micro_usd", 0) * NANO_PER_UNIT["micro_usd"]


def usd_to_nano(usd: float | Decimal) -> int:
    return round(Decimal(str(usd)) * NANO_PER_USD)


@dataclass(slots=True)
class Tokens:
    prompt: int = 0
    completion: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0

    @property
    def total(self) -> int:
        return self.prompt + self.completion


@dataclass(slots=True)
class UsageItem:
    """The totals of one model, or of one tool with one unit and details.

    `count` is its records; `unpriced`, `estimated` and `reused` say how many of them were so.
    """

    type: Literal["model", "tool"]
    name: str
    provider: str | None = None
    unit: str | None = None
    details: dict[str, Any] | None = None
    costs: Costs = field(default_factory=dict)
    tokens: Tokens = field(default_factory=Tokens)
    quantity: float = 0
    count: int = 0
    unpriced: int = 0
    estimated: int = 0
    reused: int = 0
    saved_nano_usd: int = 0

    def add(self, record: UsageRecord) -> None:
        self.count += 1
        tokens = self.tokens
        tokens.prompt += record["prompt_tokens"]
        tokens.completion += record["completion_tokens"]
        tokens.cache_read += record["cache_read_tokens"]
        tokens.cache_write += record["cache_write_tokens"]
        tokens.reasoning += record["reasoning_tokens"]
        self.quantity += record["quantity"] or 0
        self.estimated += record["estimated"]
        if record["reused"]:
            self.reused += 1
            self.saved_nano_usd += record["saved_nano_usd"] or 0
        if (costs := record["costs"]) is None:
            self.unpriced += 1
        else:
            for unit, amount in costs.items():
                self.costs[unit] = self.costs.get(unit, 0) + amount

    def copy(self) -> "UsageItem":
        details = self.details and deepcopy(self.details)
        return replace(self, costs=dict(self.costs), tokens=replace(self.tokens), details=details)


class UsageStats:
    """Totals over usage records.

    Tokens include those of reused replies; `call_count` is the requests really sent to models.
    """

    __slots__ = ("_items", "_unread")

    def __init__(self, records: Iterable[UsageRecord] = ()) -> None:
        self._items: dict[Hashable, UsageItem] = {}
        self._unread = list(records)

    def add(self, record: UsageRecord) -> None:
        """Most totals are never read, so records are added up only then, or once they are many."""
        self._unread.append(record)
        if len(self._unread) > _MAX_UNREAD:
            self._totals()

    def _totals(self) -> dict[Hashable, UsageItem]:
        with _adding_up:
            count = len(self._unread)
            for record in self._unread[:count]:
                self._add_up(record)
            del self._unread[:count]
            return self._items

    def _add_up(self, record: UsageRecord) -> None:
        name, details = record["model"] or record["tool"] or "", record["details"]
        provider, unit = record["provider"], record["unit"]
        detailed = json.dumps(details, sort_keys=True) if details else None
        key = (record["type"], provider, name, unit, detailed)
        if (item := self._items.get(key)) is None:
            item = self._items[key] = UsageItem(record["type"], name, provider, unit, details)
        item.add(record)

    def copy(self) -> "UsageStats":
        copy = UsageStats()
        copy._items = {key: item.copy() for key, item in list(self._totals().items())}
        return copy

    @property
    def items(self) -> list[UsageItem]:
        return list(self._totals().values())

    @property
    def costs(self) -> Costs:
        """The known costs, as integers per billing unit."""
        costs: Costs = {}
        for item in self.items:
            for unit, amount in item.costs.items():
                costs[unit] = costs.get(unit, 0) + amount
        return costs

    @property
    def partial(self) -> bool:
        """Whether some of the usage has no known price."""
        return any(item.unpriced for item in self.items)

    @property
    def cost_usd(self) -> float | None:
        """The dollar total, or None when any part is unknown."""
        return None if self.partial else nano_usd(self.costs) / NANO_PER_USD

    @property
    def saved_usd(self) -> float:
        """What the reused replies cost when they were made, as far as that is known."""
        return sum(item.saved_nano_usd for item in self.items) / NANO_PER_USD

    @property
    def prompt_tokens(self) -> int:
        return sum(item.tokens.prompt for item in self.items)

    @property
    def completion_tokens(self) -> int:
        return sum(item.tokens.completion for item in self.items)

    @property
    def total_tokens(self) -> int:
        return sum(item.tokens.total for item in self.items)

    @property
    def call_count(self) -> int:
        return sum(item.count - item.reused for item in self.items if item.type == "model")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UsageStats) and self._totals() == other._totals()

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return (
            f"UsageStats(call_count={self.call_count}, prompt_tokens={self.prompt_tokens}, "
            f"completion_tokens={self.completion_tokens}, cost_usd={self.cost_usd})"
        )


@dataclass(slots=True)
class Usage:
    """Token counts; the last one sent wins.

    Cached tokens are part of `prompt_tokens`, and reasoning tokens of `completion_tokens`.
    `cost_usd` is a charge that the server itself reported.
    """

    type: ClassVar = "usage"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Amount(NamedTuple):
    nano_usd: int = 0
    tokens: int = 0
    calls: int = 0

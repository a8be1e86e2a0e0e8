"""The four shapes of usage and money.

`Usage` is the token counts of a call, `UsageRecord` a row of the ledger, `UsageStats` the totals
over some records, and `Amount` what counts against a cap.
"""

import json
from collections.abc import Hashable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, ClassVar, Final, Literal, NamedTuple, TypedDict

from rejelly_nb.core.values.wording import NANO_PER_USD

NANO_PER_UNIT = {"nano_usd": 1, "micro_usd": 1_000}

TOKEN_FIELDS: Final = (
    "prompt_tokens",
    "completion_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_SUMMED = ("count", "call_count", "unpriced", "estimated", "reused", "quantity", "saved_nano_usd")
_FEW_RECORDS = 64

Costs = dict[str, int]


@dataclass(slots=True)
class Usage:
    """The token counts of a call. If a model yields several, the last one counts.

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


class Amount(NamedTuple):
    """What counts against a cap."""

    nano_usd: int = 0
    tokens: int = 0
    calls: int = 0

    @classmethod
    def of(cls, record: UsageRecord) -> "Amount":
        if record["reused"]:
            return cls()
        tokens = record["prompt_tokens"] + record["completion_tokens"]
        return cls(nano_usd(record["costs"] or {}), tokens, 1 if record["type"] == "model" else 0)

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def minus(self, other: "Amount") -> "Amount":
        return Amount(self[0] - other[0], self[1] - other[1], self[2] - other[2])


class UsageStats:
    """Totals over usage records.

    `count` is the number of records, and `unpriced`, `estimated` and `reused` say how many of them
    were so. `call_count` is the requests really sent to models. Tokens include those of reused
    replies. Each of `items` is a `UsageStats` too, with the `type`, `name`, `provider`, `unit` and
    `details` of its model or tool.
    """

    type: Literal["model", "tool"] | None = None
    name = ""
    provider: str | None = None
    unit: str | None = None
    details: dict[str, Any] | None = None

    def __init__(self, records: Iterable[UsageRecord] = ()) -> None:
        self.tokens = Usage()
        self.costs: Costs = {}
        self.quantity: float = 0
        self.count = self.call_count = self.unpriced = self.estimated = self.reused = 0
        self.saved_nano_usd = 0
        # `items` is computed from `_grouped` and the first `_length` entries of `_records`. Those
        # are never modified, so `copy` can share them and takes constant time.
        self._grouped: Mapping[Hashable, UsageStats] = {}
        self._records: list[UsageRecord] = []
        self._length = 0
        for record in records:
            self.add(record)

    @classmethod
    def total_of(cls, parts: Iterable["UsageStats"]) -> "UsageStats":
        """The sums of the parts' figures. It has no `items`."""
        total = cls()
        for part in parts:
            for name in TOKEN_FIELDS:
                setattr(
                    total.tokens, name, getattr(total.tokens, name) + getattr(part.tokens, name)
                )
            for name in _SUMMED:
                setattr(total, name, getattr(total, name) + getattr(part, name))
            total._add_costs(dict(part.costs))
        return total

    def add(self, record: UsageRecord) -> None:
        self._add_figures(record)
        if self._length != len(self._records):  # a copy has added to the list that they share
            self._records = self._records[: self._length]
        self._records.append(record)
        self._length += 1
        if self._length > _FEW_RECORDS + len(self._grouped):
            self._grouped, self._records, self._length = self._group(), [], 0

    def _add_figures(self, record: UsageRecord) -> None:
        tokens = self.tokens
        tokens.prompt_tokens += record["prompt_tokens"]
        tokens.completion_tokens += record["completion_tokens"]
        tokens.cache_read_tokens += record["cache_read_tokens"]
        tokens.cache_write_tokens += record["cache_write_tokens"]
        tokens.reasoning_tokens += record["reasoning_tokens"]
        self.count += 1
        self.quantity += record["quantity"] or 0
        self.estimated += record["estimated"]
        if record["reused"]:
            self.reused += 1
            self.saved_nano_usd += record["saved_nano_usd"] or 0
        elif record["type"] == "model":
            self.call_count += 1
        if record["costs"] is None:
            self.unpriced += 1
        else:
            self._add_costs(record["costs"])

    def _add_costs(self, costs: Costs) -> None:
        for unit, amount in costs.items():
            self.costs[unit] = self.costs.get(unit, 0) + amount

    def _group(self) -> dict[Hashable, "UsageStats"]:
        items = {key: item.copy() for key, item in self._grouped.items()}
        for record in self._records[: self._length]:
            name, details = record["model"] or record["tool"] or "", record["details"]
            spelled = json.dumps(details, sort_keys=True) if details else None
            key = record["type"], record["provider"], name, record["unit"], spelled
            if (item := items.get(key)) is None:
                item = items[key] = UsageStats()
                item.type, item.provider, item.name = record["type"], record["provider"], name
                item.unit, item.details = record["unit"], deepcopy(details)
            item._add_figures(record)
        return items

    def copy(self) -> "UsageStats":
        copy = UsageStats.__new__(UsageStats)
        vars(copy).update(vars(self), tokens=replace(self.tokens), costs=dict(self.costs))
        if self.details:
            copy.details = deepcopy(self.details)
        return copy

    @property
    def items(self) -> list["UsageStats"]:
        """The totals of each model, and of each tool with one unit and one set of details."""
        return list(self._group().values())

    @property
    def partial(self) -> bool:
        """Whether some of the usage has no known price."""
        return self.unpriced > 0

    @property
    def nano_usd(self) -> int:
        """The known part of the dollar total."""
        return nano_usd(self.costs)

    @property
    def cost_usd(self) -> float | None:
        """The dollar total, or None when any part is unknown."""
        return None if self.partial else self.nano_usd / NANO_PER_USD

    @property
    def saved_usd(self) -> float:
        """What the reused replies cost when they were made, as far as that is known."""
        return self.saved_nano_usd / NANO_PER_USD

    @property
    def other_costs(self) -> Costs:
        """The costs in units that are not dollars."""
        return {
            unit: amount for unit, amount in dict(self.costs).items() if unit not in NANO_PER_UNIT
        }

    @property
    def prompt_tokens(self) -> int:
        return self.tokens.prompt_tokens

    @property
    def completion_tokens(self) -> int:
        return self.tokens.completion_tokens

    @property
    def total_tokens(self) -> int:
        return self.tokens.total_tokens

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UsageStats) and self._compared() == other._compared()

    def _compared(self) -> list[object]:
        return [self.tokens, self.costs, self._group(), *(getattr(self, name) for name in _SUMMED)]

    def __repr__(self) -> str:
        name = f"name={self.name!r}, " if self.name else ""
        return (
            f"UsageStats({name}call_count={self.call_count}, prompt_tokens={self.prompt_tokens}, "
            f"completion_tokens={self.completion_tokens}, cost_usd={self.cost_usd})"
        )


def is_costs(costs: object) -> bool:
    """Whether these are whole amounts, 0 or more, in units that can't be mistaken for dollars."""
    if not isinstance(costs, (dict, Mapping)):  # the check for a dict is much quicker
        return False
    for unit, amount in costs.items():
        if type(amount) is not int or amount < 0 or str(unit).lower() == "usd":
            return False
    return True

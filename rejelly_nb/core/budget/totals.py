"""Totals over usage records."""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Literal

from rejelly_nb.core.budget.usage import (
    LONG_WRITES,
    NANO_PER_UNIT,
    NOTHING,
    PARTLY_PRICED,
    TOKEN_FIELDS,
    Amount,
    Costs,
    Usage,
    UsageRecord,
    lock,
    long_writes_in,
    nano_usd,
    unconfirmed_in,
)
from rejelly_nb.core.values.wording import NANO_PER_USD

_SUMMED = ("count", "call_count", "unpriced", "estimated", "reused", "quantity", "saved_nano_usd")
_FEW_RECORDS = 64
_WAITING_RECORDS = 128


def _add_tokens(tokens: Usage, counts: Mapping[str, Any]) -> None:
    tokens.prompt_tokens += counts["prompt_tokens"]
    tokens.completion_tokens += counts["completion_tokens"]
    tokens.cache_read_tokens += counts["cache_read_tokens"]
    tokens.reasoning_tokens += counts["reasoning_tokens"]
    if written := counts["cache_write_tokens"]:
        tokens.cache_write_tokens += written
        tokens.long_cache_write_tokens += long_writes_in(counts)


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
        self.reused_tokens = Usage()
        self.unconfirmed = self._estimates = NOTHING
        # `items` is computed from `_grouped` and the first `_length` entries of `_records`. Those
        # are never modified, so `copy` can share them and takes constant time.
        self._grouped: Mapping[Hashable, UsageStats] = {}
        self._records: list[UsageRecord] = []
        self._length = 0
        if records:
            self.extend(list(records))

    @classmethod
    def total_of(cls, parts: Iterable["UsageStats"]) -> "UsageStats":
        """The sums of the parts' figures. It has no `items`."""
        total = cls()
        for part in parts:
            total._add_totals(part)
        return total

    @classmethod
    def itemised_total_of(cls, parts: Sequence["UsageStats"]) -> "UsageStats":
        """As `total_of`, but slower, and with `items`."""
        total, grouped = cls.total_of(parts), dict[Hashable, UsageStats]()
        for part in parts:
            _merge(grouped, part._group())
        total._grouped = grouped
        return total

    def _add_totals(self, part: "UsageStats") -> None:
        for mine, its in (self.tokens, part.tokens), (self.reused_tokens, part.reused_tokens):
            counts = {name: getattr(its, name) for name in TOKEN_FIELDS}
            _add_tokens(mine, {**counts, "details": {LONG_WRITES: its.long_cache_write_tokens}})
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(part, name))
        self.unconfirmed = self.unconfirmed.plus(part.unconfirmed)
        self._estimates = self._estimates.plus(part._estimates)
        self._add_costs(dict(part.costs))

    def extend(self, records: Sequence[UsageRecord]) -> None:
        """Add the records. Many are grouped first, so that each is looked at only once."""
        if len(records) <= _FEW_RECORDS + len(self._grouped):
            for record in records:
                self.add(record)
            return
        grouped, new = self._group(), _by_item(records, {})
        for item in new.values():
            self._add_totals(item)
        _merge(grouped, new)
        self._grouped, self._records, self._length = grouped, [], 0

    def add(self, record: UsageRecord) -> None:
        self._add_figures(record)
        if self._length != len(self._records):  # a copy has added to the list that they share
            self._records = self._records[: self._length]
        self._records.append(record)
        self._length += 1
        if self._length > _FEW_RECORDS + len(self._grouped):
            self._grouped, self._records, self._length = self._group(), [], 0

    def _add_figures(self, record: UsageRecord) -> None:
        _add_tokens(self.tokens, record)
        self.count += 1
        self.quantity += record["quantity"] or 0
        if record["estimated"]:
            self.estimated += 1
            tokens = record["prompt_tokens"] + record["completion_tokens"]
            self._estimates = self._estimates.plus(Amount(nano_usd(record["costs"] or {}), tokens))
            self.unconfirmed = self.unconfirmed.plus(unconfirmed_in(record))
        if record["reused"]:
            _add_tokens(self.reused_tokens, record)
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
            if unit == PARTLY_PRICED:
                self.unpriced += amount
            else:
                self.costs[unit] = self.costs.get(unit, 0) + amount

    def _group(self) -> dict[Hashable, "UsageStats"]:
        items = {key: item.copy() for key, item in self._grouped.items()}
        return _by_item(self._records[: self._length], items)

    def copy(self) -> "UsageStats":
        copy = UsageStats.__new__(UsageStats)
        vars(copy).update(vars(self), tokens=self.tokens.copy(), costs=dict(self.costs))
        copy.reused_tokens = self.reused_tokens.copy()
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
    def spent(self) -> Amount:
        """What was surely used: without estimates, and without the tokens of reused replies."""
        return Amount(self.nano_usd, self.paid_tokens, self.call_count).minus(self._estimates)

    @property
    def unconfirmed_usd(self) -> float:
        """What caps count for the calls that have no final count, in place of their estimates."""
        return self.unconfirmed.nano_usd / NANO_PER_USD

    @property
    def paid_tokens(self) -> int:
        """`total_tokens`, without those of reused replies."""
        return self.total_tokens - self.reused_tokens.total_tokens

    @property
    def cost_usd(self) -> float | None:
        """The dollar total, or None when any part is unknown."""
        return None if self.partial else self.nano_usd / NANO_PER_USD

    @property
    def saved_usd(self) -> float:
        """What the reused replies would have cost, as far as that is known."""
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


def _merge(items: dict[Hashable, UsageStats], more: Mapping[Hashable, UsageStats]) -> None:
    for key, item in more.items():
        if items.setdefault(key, item) is not item:
            items[key]._add_totals(item)


def _by_item(
    records: Iterable[UsageRecord], items: dict[Hashable, UsageStats]
) -> dict[Hashable, UsageStats]:
    """Add each record to the totals of its model or tool."""
    for record in records:
        name = record["model"] or record["tool"] or ""
        details = record["details"] if record["type"] == "tool" else None
        spelled = json.dumps(details, sort_keys=True) if details else None
        key = record["type"], record["provider"], name, record["unit"], spelled
        if (item := items.get(key)) is None:
            item = items[key] = UsageStats()
            item.type, item.provider, item.name = record["type"], record["provider"], name
            item.unit, item.details = record["unit"], deepcopy(details)
        item._add_figures(record)
    return items


class Tally:
    """Thread-safe running totals. Records are summed lazily, since most totals are never read."""

    __slots__ = ("_totals", "_waiting")

    def __init__(self) -> None:
        self._waiting: list[UsageRecord] = []
        self._totals: UsageStats | None = None

    def add(self, record: UsageRecord) -> None:
        self._waiting.append(record)
        if len(self._waiting) > _WAITING_RECORDS:
            with lock:
                self.current()

    def read(self) -> UsageStats:
        with lock:
            return self.current().copy()

    def current(self) -> UsageStats:
        """The totals themselves, which only a holder of the lock may look at."""
        self._totals = self._totals or UsageStats()
        if added := self._waiting[:]:
            self._totals.extend(added)
            del self._waiting[: len(added)]
        return self._totals

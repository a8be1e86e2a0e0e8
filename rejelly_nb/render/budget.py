"""The budget table, and caps as gauges."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.usage import UsageItem
from rejelly_nb.core.values.wording import format_usd
from rejelly_nb.render.format import Spend, one_line
from rejelly_nb.store.breakdown import Breakdown

_MAX_LINES = 25


@dataclass(frozen=True, slots=True)
class Gauge:
    label: str
    text: str
    percent: float

    @classmethod
    def of(cls, label: str, used: float, limit: float, text: str) -> "Gauge":
        return cls(label, text, round(min(100, used / limit * 100), 1) if limit else 100)


def cap_gauges(label: str, cap: Mapping[str, float], spent: Mapping[str, int]) -> list[Gauge]:
    gauges = []
    for kind, limit in cap.items():
        if limit < math.inf:
            used = spent[kind]
            in_dollars = f"{format_usd(used)} of {format_usd(int(limit))}"
            text = in_dollars if kind == "nano_usd" else f"{used:,} of {limit:,} {kind}"
            gauges.append(Gauge.of(f"Cap on {one_line(label, 40)}", used, limit, text))
    return gauges


def account_gauges(account: Account) -> list[Gauge]:
    cap = account.cap._asdict()
    return cap_gauges(account.label, cap, dict(zip(cap, account.spent, strict=True)))


@dataclass(frozen=True, slots=True)
class Line:
    """`own` is None where it would only repeat `total`."""

    name: str
    depth: int
    calls: str
    own: Spend | None
    total: Spend

    @property
    def indented(self) -> str:
        return "  " * self.depth + self.name


@dataclass(frozen=True, slots=True)
class BudgetTable:
    agents: list[Line]
    sources: list[Line]
    total: Spend
    gauges: list[Gauge]
    left_out: int

    @property
    def nested(self) -> bool:
        return any(line.depth for line in self.agents)


def budget_table(breakdown: Breakdown, gauges: list[Gauge]) -> BudgetTable:
    paths, sources = breakdown.by_path(), breakdown.by_source()
    agents = [
        Line(
            one_line(path.rpartition("/")[2] or "(run)", 60),
            min(path.count("/"), 8),
            _calls(aggregate),
            Spend.of(own),
            Spend.of(aggregate),
        )
        for path, (own, aggregate) in list(paths.items())[:_MAX_LINES]
    ]
    used = [
        Line(one_line(name, 60), 0, _quantity(items), None, Spend.of(items))
        for name, items in list(sources.items())[:_MAX_LINES]
    ]
    left_out = len(paths) + len(sources) - len(agents) - len(used)
    return BudgetTable(agents, used, Spend.of(breakdown.items()), gauges, left_out)


def _calls(items: list[UsageItem]) -> str:
    return f"{sum(item.count - item.reused for item in items):,}"


def _quantity(items: list[UsageItem]) -> str:
    units = {item.unit for item in items}
    if len(units) > 1 or units <= {None, "call"}:
        return _calls(items)
    return one_line(f"{sum(item.quantity for item in items):,g} × {units.pop()}", 30)

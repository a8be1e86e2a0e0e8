"""The budget table, and caps as gauges."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.values.wording import format_usd, qualified_name
from rejelly_nb.render.format import one_line, unconfirmed_text
from rejelly_nb.store.ledger import UsageByPath

_MAX_LINES = 25


@dataclass(frozen=True, slots=True)
class Gauge:
    label: str
    text: str
    percent: float

    @classmethod
    def of(cls, label: str, used: float, limit: float, text: str) -> "Gauge":
        return cls(label, text, round(min(100, used / limit * 100), 1) if limit else 100)


def cap_gauges(label: str, cap: Mapping[str, float], spender: Account | UsageStats) -> list[Gauge]:
    gauges = []
    for kind, limit in cap.items():
        spent, unconfirmed = getattr(spender.spent, kind), getattr(spender.unconfirmed, kind)
        show = format_usd if kind == "nano_usd" else "{:,}".format
        text = f"{show(spent)} of {show(int(limit))}" + ("" if kind == "nano_usd" else f" {kind}")
        if unconfirmed:
            text += unconfirmed_text(show(unconfirmed))
        gauges.append(Gauge.of(f"Cap on {one_line(label, 40)}", spent + unconfirmed, limit, text))
    return gauges


def account_gauges(account: Account) -> list[Gauge]:
    return cap_gauges(account.label, account.cap.to_json(), account)


@dataclass(frozen=True, slots=True)
class Line:
    """`own` is None where it would only repeat `total`."""

    name: str
    depth: int
    calls: str
    own: UsageStats | None
    total: UsageStats

    @property
    def indented(self) -> str:
        return "  " * self.depth + self.name

    @property
    def calls_with_unit(self) -> str:
        if " " in self.calls:  # a tool's quantity, which has its own unit
            return self.calls
        return "1 call" if self.calls == "1" else f"{self.calls} calls"


@dataclass(frozen=True, slots=True)
class BudgetTable:
    agents: list[Line]
    sources: list[Line]
    total: UsageStats
    gauges: list[Gauge]
    left_out: int

    @property
    def nested(self) -> bool:
        return any(line.depth for line in self.agents)


def budget_table(usage: UsageByPath, gauges: list[Gauge]) -> BudgetTable:
    paths, sources = _with_descendants(usage), _by_source(usage)
    agents = []
    for path, parts in list(paths.items())[:_MAX_LINES]:
        name, total = one_line(path.rpartition("/")[2] or "(run)", 60), UsageStats.total_of(parts)
        own = usage.get(path) or UsageStats()
        agents.append(Line(name, min(path.count("/"), 8), _calls(total), own, total))
    used = [
        Line(one_line(name, 60), 0, _quantity(items), None, UsageStats.total_of(items))
        for name, items in list(sources.items())[:_MAX_LINES]
    ]
    left_out = len(paths) + len(sources) - len(agents) - len(used)
    return BudgetTable(agents, used, UsageStats.total_of(usage.values()), gauges, left_out)


def _with_descendants(usage: UsageByPath) -> dict[str, list[UsageStats]]:
    """Each agent's usage and that of all below it, parents first, even if they used nothing."""
    paths: defaultdict[str, list[UsageStats]] = defaultdict(list)
    for path, own in usage.items():
        names = path.split("/")
        for depth in range(1, len(names) + 1):
            paths["/".join(names[:depth])].append(own)
    return dict(sorted(paths.items(), key=lambda entry: entry[0].split("/")))


def _by_source(usage: UsageByPath) -> dict[str, list[UsageStats]]:
    """The items of each model, and then of each tool."""
    sources: defaultdict[str, list[UsageStats]] = defaultdict(list)
    for own in usage.values():
        for item in own.items:
            sources[qualified_name(item.provider, item.name)].append(item)
    return dict(sorted(sources.items(), key=lambda entry: (entry[1][0].type, entry[0])))


def _calls(usage: UsageStats) -> str:
    return f"{usage.count - usage.reused:,}"


def _quantity(items: list[UsageStats]) -> str:
    units = {item.unit for item in items}
    if items[0].type == "model" or len(units) > 1 or units <= {None, "call"}:
        return _calls(UsageStats.total_of(items))
    return one_line(f"{sum(item.quantity for item in items):,g} × {units.pop()}", 30)

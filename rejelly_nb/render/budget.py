"""The budget table, and caps as gauges."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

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
    def usages(self) -> list[UsageStats | None]:
        return [usage for line in self.agents + self.sources for usage in (line.own, line.total)]

    @property
    def nested(self) -> bool:
        return any(line.depth for line in self.agents)


def budget_table(usage: UsageByPath, gauges: list[Gauge], ranked: bool = False) -> BudgetTable:
    """The dearest lines: in order of cost if `ranked`, and else by name."""
    paths, sources = _with_descendants(usage), _by_source(usage)
    agents = []
    for path in _as_tree(_dearest(paths, ranked)):
        name, total = one_line(path.rpartition("/")[2] or "(run)", 60), paths[path]
        own = usage.get(path) or UsageStats()
        agents.append(Line(name, min(path.count("/"), 8), _calls(total), own, total))
    totals = {name: UsageStats.total_of(items) for name, items in sources.items()}
    used = [
        Line(one_line(name, 60), 0, _quantity(sources[name]), None, totals[name])
        for name in sorted(
            _dearest(totals, ranked), key=lambda name: sources[name][0].type == "tool"
        )
    ]
    left_out = len(paths) + len(sources) - len(agents) - len(used)
    return BudgetTable(agents, used, UsageStats.total_of(usage.values()), gauges, left_out)


def _dearest(totals: Mapping[str, UsageStats], ranked: bool) -> list[str]:
    """The names that get a line. Tokens rank the unpriced, and a parent beats its children."""
    by_cost = sorted(totals, key=lambda n: (-totals[n].nano_usd, -totals[n].paid_tokens, n))
    return by_cost[:_MAX_LINES] if ranked else sorted(by_cost[:_MAX_LINES])


def _as_tree(paths: list[str]) -> list[str]:
    """Put each path under its parent, and keep the order of siblings."""
    rank = {path: place for place, path in enumerate(paths)}
    return sorted(paths, key=lambda path: [rank.get(above, 0) for above in _lineage(path)])


def _lineage(path: str) -> Iterator[str]:
    return accumulate(path.split("/"), "{}/{}".format)


def _with_descendants(usage: UsageByPath) -> dict[str, UsageStats]:
    """Each agent's usage with that of all below it, even if it used nothing itself."""
    paths: defaultdict[str, list[UsageStats]] = defaultdict(list)
    for path, own in usage.items():
        for above in _lineage(path):
            paths[above].append(own)
    return {path: UsageStats.total_of(parts) for path, parts in paths.items()}


def _by_source(usage: UsageByPath) -> dict[str, list[UsageStats]]:
    """The items of each model and tool."""
    sources: defaultdict[str, list[UsageStats]] = defaultdict(list)
    for own in usage.values():
        for item in own.items:
            sources[qualified_name(item.provider, item.name)].append(item)
    return sources


def _calls(usage: UsageStats) -> str:
    return f"{usage.count - usage.reused:,}"


def _quantity(items: list[UsageStats]) -> str:
    units = {item.unit for item in items}
    if items[0].type == "model" or len(units) > 1 or units <= {None, "call"}:
        return _calls(UsageStats.total_of(items))
    return one_line(f"{sum(item.quantity for item in items):,.12g} × {units.pop()}", 30)

"""Usage by agent and by model: the numbers behind the budget table."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from rejelly_nb.core.budget.usage import UsageItem, UsageRecord, UsageStats

if TYPE_CHECKING:
    from rejelly_nb.core.runtime.run import Run


class Breakdown:
    """Each agent path's own usage. Its size does not grow with the number of runs."""

    def __init__(self) -> None:
        self._own: defaultdict[str, UsageStats] = defaultdict(UsageStats)
        self.records = 0

    @classmethod
    def of(cls, runs: Iterable["Run"]) -> "Breakdown":
        breakdown = cls()
        for run in runs:
            records = [event.data for event in run.events if event.type == "budget:update"]
            for record in records:
                breakdown.add(cast(UsageRecord, record))
            if not records and (usage := run.usage).items:  # a job keeps its rows' events apart
                breakdown._own[run.name] = usage
        return breakdown

    def add(self, record: UsageRecord) -> None:
        self._own[record["path"]].add(record)
        self.records += 1

    def items(self) -> list[UsageItem]:
        return [item for own in list(self._own.values()) for item in own.items]

    def by_path(self) -> dict[str, tuple[list[UsageItem], list[UsageItem]]]:
        """Own and aggregate items, parents first. A parent that used nothing itself is listed."""
        paths: dict[str, tuple[list[UsageItem], list[UsageItem]]] = {}
        for path, own in list(self._own.items()):
            names = path.split("/")
            for depth in range(1, len(names) + 1):
                paths.setdefault("/".join(names[:depth]), ([], []))[1].extend(own.items)
            paths[path][0].extend(own.items)
        return dict(sorted(paths.items(), key=lambda entry: entry[0].split("/")))

    def by_source(self) -> dict[str, list[UsageItem]]:
        """Items by model or tool."""
        sources: defaultdict[str, list[UsageItem]] = defaultdict(list)
        for item in self.items():
            sources[source_name(item.provider, item.name)].append(item)
        return dict(sorted(sources.items(), key=lambda entry: (entry[1][0].type, entry[0])))


def source_name(provider: str | None, name: str) -> str:
    return f"{provider}:{name}" if provider and provider != name else name


everything = Breakdown()
"""All that this process has used."""

"""How far a job has got: as an event for the notebook's view, and as a bar everywhere else."""

import sys
from collections import Counter
from time import monotonic

from tqdm import tqdm

from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.events.types import JobProgress
from rejelly_nb.core.values.wording import counted, format_usd, qualified_name
from rejelly_nb.jobs.row import Outcome
from rejelly_nb.render.format import (
    cached_text,
    dollars_text,
    printable,
    saving_text,
    unconfirmed_text,
)

_SECONDS_BETWEEN_LOG_LINES = 30


class RowCounts:
    def __init__(self, total: int) -> None:
        self.total = total
        self.statuses: Counter[str] = Counter()
        self.reused = self.tool_errors = self._reused_tools = self.paid = 0
        self._error_types: Counter[str] = Counter()
        self._began = monotonic()

    def add(self, outcome: Outcome) -> None:
        self.statuses[outcome.status] += 1
        self.reused += outcome.reused
        self.tool_errors += outcome.tool_errors
        self._reused_tools += outcome.reused_tools
        if outcome.status == "error":
            self._error_types[outcome.error_type] += 1
        self.paid += outcome.run_id is not None and not outcome.reused

    def seconds_left(self) -> float | None:
        """Estimate the time left from the pace of the rows that were not reused."""
        left = self.total - self.statuses.total()
        return left * (monotonic() - self._began) / self.paid if self.paid and left else None

    def describe(self, usage: UsageStats) -> str:
        statuses = self.statuses
        words = {"error": "failed", "over_budget": "over budget", "cancelled": "not run"}
        rows = [f"{statuses['ok']:,} of {counted(self.total, 'row')} answered"]
        rows += [f"{statuses[key]:,} {word}" for key, word in words.items() if statuses[key]]
        sentences = [", ".join(rows)]
        if causes := [name for name, _ in self._error_types.most_common(3)]:
            sentences.append(f"Rows failed with {', '.join(causes)}: see run_error")
        if self.tool_errors:
            failed = counted(self.tool_errors, "tool call")
            sentences.append(f"{failed} failed: see run_tool_errors")
        if models := models_of(usage):
            cost = dollars_text(usage) or "an unknown amount"
            sentences.append(f"Spent {cost} on {', '.join(models)}")
        if cached := cached_text(usage):
            sentences.append(cached)
        replies = sum(item.reused for item in usage.items if item.type == "model")
        kinds = ((replies, "model call"), (self._reused_tools, "tool result"))
        if reused := " and ".join(counted(count, noun) for count, noun in kinds if count):
            sentences.append(f"Reused {reused}{saving_text(usage)}")
        return ". ".join(sentences) + "."


def models_of(usage: UsageStats) -> list[str]:
    return [
        qualified_name(item.provider, item.name) for item in usage.items if item.type == "model"
    ]


class Bar:
    """Draws `job:progress` on stderr. If that is not a terminal, it redraws only rarely."""

    def __init__(self, name: str, total: int) -> None:
        interval = 0 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
        self._bar = tqdm(
            desc=printable(name), total=total, unit="row", mininterval=interval, miniters=0
        )

    def show(self, progress: JobProgress) -> None:
        bar, cap = self._bar, progress["cap_nano_usd"]
        counts = {"failed": progress["failed"], "reused": progress["reused"]}
        facts = [f"{count:,} {word}" for word, count in counts.items() if count]
        spent, unconfirmed = progress["spent_nano_usd"], progress["unconfirmed_nano_usd"]
        if spent or unconfirmed:
            facts.append(format_usd(spent) + ("" if cap is None else f" of {format_usd(cap)}"))
        if unconfirmed:
            facts[-1] += unconfirmed_text(format_usd(unconfirmed))
        bar.set_postfix_str(", ".join(facts), refresh=False)
        bar.update(progress["done"] - bar.n)
        if (summary := progress.get("summary")) and not bar.disable:
            bar.close()
            print(printable(summary), file=sys.stderr)

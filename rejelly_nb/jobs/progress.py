"""How far a job has got: as an event for the notebook's view, and as a bar everywhere else."""

import sys
from collections import Counter
from time import monotonic, time

from tqdm import tqdm

from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.types import JobOutcome, JobProgress, Status, WaitData
from rejelly_nb.core.llm.embedding import EMBEDDING
from rejelly_nb.core.values.wording import counted, format_usd, qualified_name
from rejelly_nb.jobs.row import Outcome
from rejelly_nb.render.batches import state_of
from rejelly_nb.render.format import (
    cached_text,
    dollars_text,
    printable,
    saving_text,
    unconfirmed_text,
)

_SECONDS_BETWEEN_LOG_LINES = 30
_WORDS: dict[Status, str] = {
    "error": "failed",
    "over_budget": "over budget",
    "cancelled": "not run",
}


class RowCounts:
    def __init__(self, total: int) -> None:
        self.total = self.to_run = total  # with `agree=`, fewer are expected to run
        self.statuses: Counter[str] = Counter()
        self.reused = self.tool_errors = self._reused_tools = self.paid = 0
        self._error_types: Counter[str] = Counter()
        self.began = monotonic()
        self._wait = 0.0, ""  # when the longest wait ends, and what it is for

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
        left = max(0, self.to_run - self.statuses.total())
        return left * (monotonic() - self.began) / self.paid if self.paid and left else None

    def note_wait(self, event: Event[WaitData]) -> None:
        ends = event.timestamp + event.data["seconds"]
        self._wait = max(self._wait, (ends, event.data["reason"]))

    def wait(self) -> WaitData | None:
        """What is left of the longest wait of any row."""
        ends, reason = self._wait
        return WaitData(seconds=left, reason=reason) if (left := ends - time()) > 0 else None

    def outcomes(self) -> list[JobOutcome]:
        """How many rows ended in each way, with each kind of error apart."""
        statuses = self.statuses
        outcomes = [JobOutcome(name="Answered", status="ok", rows=statuses["ok"])]
        for kind, rows in self._error_types.most_common():
            outcomes.append(JobOutcome(name=f"Failed with {kind}", status="error", rows=rows))
        for status, word in _WORDS.items():
            if status != "error" and (rows := statuses[status]):
                outcomes.append(JobOutcome(name=word.capitalize(), status=status, rows=rows))
        return outcomes

    def describe_outcomes(self) -> str:
        statuses = self.statuses
        rows = [f"{statuses['ok']:,} of {counted(self.total, 'row')} answered"]
        rows += [f"{statuses[key]:,} {word}" for key, word in _WORDS.items() if statuses[key]]
        text = ", ".join(rows) + "."
        if kinds := [kind for kind, _ in self._error_types.most_common()]:
            text += f" Rows failed with {', '.join(kinds)}: see run_error."
        return text

    def remarks(self, usage: UsageStats) -> list[str]:
        sentences = []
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
        return [f"{sentence}." for sentence in sentences]


def models_of(usage: UsageStats) -> list[str]:
    """A free embedding model, such as the student's, is left out."""
    models = (item for item in usage.items if item.type == "model")
    named = (item for item in models if item.unit != EMBEDDING or item.cost_usd != 0)
    return [qualified_name(item.provider, item.name) for item in named]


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
        facts += [f"batch {state_of(b)}" for b in progress.get("batches", [])[-1:]]
        bar.set_postfix_str(", ".join(facts), refresh=False)
        bar.update(progress["done"] - bar.n)
        if (summary := progress.get("summary")) and not bar.disable:
            bar.close()
            print(printable(summary), file=sys.stderr)

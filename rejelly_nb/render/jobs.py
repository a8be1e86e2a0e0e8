"""The progress of jobs, from their `job:progress` events."""

from typing import Any

from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.values.wording import counted
from rejelly_nb.render.budget import Gauge
from rejelly_nb.render.format import duration


def latest_report(root: Span) -> dict[str, Any] | None:
    reports = (event.data for event in reversed(root.events) if event.type == "job:progress")
    return next(reports, None)


def failed_tools(root: Span) -> int:
    return int((latest_report(root) or {}).get("failed_tools", 0))


def progress_of(roots: list[Span]) -> Gauge | None:
    """One gauge for all the jobs of a view, as `compare` runs several."""
    if not (reports := list(filter(None, map(latest_report, roots)))):
        return None
    done, total, failed, reused = (
        sum(report[key] for report in reports) for key in ("done", "total", "failed", "reused")
    )
    facts = [f"{done:,} of {counted(total, 'row')}"]
    facts += [f"{failed:,} failed"] * bool(failed) + [f"{reused:,} reused"] * bool(reused)
    if "summary" not in (latest := reports[-1]):
        if latest["seconds_left"]:
            facts.append(f"about {duration(latest['seconds_left'])} left")
        if latest["held_back"]:
            facts.append(HELD_BACK)
    return Gauge.of("Rows", done, total, " · ".join(facts))


HELD_BACK = "the cap has room for few calls at once: raise it, or give the model a max_tokens"

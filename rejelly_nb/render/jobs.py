"""The progress of jobs, in words."""

from rejelly_nb.core.events.types import JobProgress
from rejelly_nb.core.values.wording import counted
from rejelly_nb.render.budget import Gauge
from rejelly_nb.render.format import duration

HELD_BACK = "the cap has room for few calls at once: raise it to go faster"


def progress_of(reports: list[JobProgress]) -> Gauge | None:
    """One gauge for all the jobs of a view, as `compare` runs several."""
    if not reports:
        return None
    done = sum(report["done"] for report in reports)
    total = sum(report["total"] for report in reports)
    facts = [f"{done:,} of {counted(total, 'row')}"]
    if failed := sum(report["failed"] for report in reports):
        facts.append(f"{failed:,} failed")
    if reused := sum(report["reused"] for report in reports):
        facts.append(f"{reused:,} reused")
    if "summary" not in (latest := reports[-1]):
        if latest["seconds_left"]:
            facts.append(f"about {duration(latest['seconds_left'])} left")
        if latest["held_back"]:
            facts.append(HELD_BACK)
    return Gauge.of("Rows", done, total, " · ".join(facts))

"""The progress and the outcomes of jobs, in words."""

from dataclasses import dataclass, field

from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.events.types import JOB_PROGRESS, JobProgress
from rejelly_nb.core.values.wording import counted
from rejelly_nb.render.agreement import AgreementView, agreement_view
from rejelly_nb.render.batches import batch_gauges
from rejelly_nb.render.budget import Gauge
from rejelly_nb.render.format import duration, one_line, printable, waiting_text
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.names import fitted_names

HELD_BACK = "the cap has room for few calls at once: raise it to go faster"
_SUMMARY_CHARS = 4_000
_MOST_JOBS = 20
_NEVER_RAN = {
    "ok": "The student answered it.",
    "over_budget": "The job reached its cap first. Raise the cap, and run the job again.",
    "cancelled": "The job was stopped first. Run it again.",
}

Report = tuple[Span, JobProgress]
"""A job's span, and its latest progress."""


@dataclass(frozen=True, slots=True)
class OutcomeLine:
    name: str
    tone: str
    rows: str
    share: str


@dataclass(slots=True)
class JobView:
    """`summary` is for plain text. A page shows the same as `outcomes` and `notes`."""

    gauge: Gauge
    summary: str = ""
    outcomes: list[OutcomeLine] = field(default_factory=list)
    notes: str = ""
    batches: list[Gauge] = field(default_factory=list)
    agreement: AgreementView | None = None


def reports_in(roots: list[Span]) -> list[Report]:
    """The jobs that are these runs, or are directly in them, as in a `run_with` block."""
    runs = (span for root in roots for span in (root, *root.children) if span.kind == "runWith")
    return [(span, report) for span in runs if (report := JOB_PROGRESS.latest_in(span.events))]


def job_views(reports: list[Report], limits: Limits) -> list[JobView]:
    limits.left_out |= len(reports) > _MOST_JOBS
    shown = reports[-_MOST_JOBS:]
    names = ["Rows"] if len(shown) == 1 else fitted_names((span.name for span, _ in shown), 60)
    return [_job_view(name, *each, limits) for name, each in zip(names, shown, strict=True)]


def why_never_ran(status: str, error: object) -> str:
    """Why a row with this status and error has no run."""
    return _NEVER_RAN.get(status) or printable(f"Its values were refused. {error}")


def _job_view(label: str, span: Span, report: JobProgress, limits: Limits) -> JobView:
    facts = _counts(report) + ([] if "summary" in report or limits.frozen else _prospects(report))
    gauge = Gauge.of(label, report["done"], report["total"], " · ".join(facts))
    summary = limits.clip(report.get("summary", ""), _SUMMARY_CHARS)
    agreement = agreement_view(span, report, limits)
    batches = batch_gauges(report.get("batches", []))
    if "notes" not in report:  # it is still running, or an earlier version stored it
        return JobView(gauge, summary, notes=summary, batches=batches, agreement=agreement)
    notes = limits.clip(report["notes"], _SUMMARY_CHARS)
    return JobView(gauge, summary, _outcomes(report, limits), notes, batches, agreement)


def _counts(report: JobProgress) -> list[str]:
    others = {"failed": report["failed"], "reused": report["reused"]}
    done = f"{report['done']:,} of {counted(report['total'], 'row')}"
    return [done, *(f"{count:,} {word}" for word, count in others.items() if count)]


def _prospects(report: JobProgress) -> list[str]:
    facts = []
    if report["seconds_left"]:
        facts.append(f"about {duration(report['seconds_left'])} left")
    if report["held_back"]:
        facts.append(HELD_BACK)
    if wait := report.get("wait"):
        facts.append(f"a call is waiting {waiting_text(wait['seconds'], wait['reason'])}")
    return facts


def _outcomes(report: JobProgress, limits: Limits) -> list[OutcomeLine]:
    """Nothing if every row was answered, since the gauge says so."""
    outcomes = report.get("outcomes", [])
    if all(outcome["status"] == "ok" for outcome in outcomes):
        return []
    limits.left_out |= len(outcomes) > limits.rows
    return [
        OutcomeLine(
            one_line(outcome["name"], 80),
            outcome["status"],
            f"{outcome['rows']:,}",
            f"{outcome['rows'] / report['total']:.1%}",
        )
        for outcome in outcomes[: limits.rows]
    ]

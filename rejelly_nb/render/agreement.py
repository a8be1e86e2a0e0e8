"""The rounds, the audit and the saving of a job with `agree=`, in words."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.events.types import (
    JOB_AGREEMENT,
    AgreementRound,
    JobAgreement,
    JobProgress,
    LabelAudit,
)
from rejelly_nb.core.values.wording import NANO_PER_USD, counted, format_usd
from rejelly_nb.render.format import one_line
from rejelly_nb.render.limits import Limits

_OPEN_LABELS = 8
_NAMES = {
    "sample": "Teach with typical rows",
    "teach": "Teach with hard rows",
    "audit": "Audit",
    "rest": "Ask the agent for the rest",
}
_DOING = {"reading": "The student is reading the rows.", "fitting": "The student is learning."}


class Line(NamedTuple):
    name: str
    figures: tuple[str, ...]
    tone: str = ""


@dataclass(slots=True)
class AgreementView:
    """`labels` are those that fared worst. `more_labels` are folded, and `unshown` are left out."""

    status: str
    rounds: list[Line]
    labels: list[Line]
    more_labels: list[Line]
    unshown: int


def agreement_view(job: Span, progress: JobProgress, limits: Limits) -> AgreementView | None:
    if not JOB_AGREEMENT.matches(job.events[0]):  # such a job always begins with one
        return None
    state = JOB_AGREEMENT.latest_in(job.events)
    assert state
    labels = _label_lines(state["labels"], state["agree"]) if "labels" in state else []
    shown = labels[: max(limits.rows, _OPEN_LABELS)]
    return AgreementView(
        "" if "summary" in progress else _status(state),
        _round_lines(state, progress),
        shown[:_OPEN_LABELS],
        shown[_OPEN_LABELS:],
        len(labels) - len(shown),
    )


def conclusion(state: JobAgreement, has_unfit_rows: bool = False) -> str:
    """What the job's summary says of it. The promise leaves out rows that can't be run."""
    if (bound := state["bound"]) is None:
        return "It stopped before the proof, so the student answered no row."
    if not (rows := state["student_rows"]):
        return f"The agent was asked every row, as {_why_no_student(state, bound)}."
    asked = state["rows"] - rows
    covered = f"{state['rows']:,} rows that fit its parameters" if has_unfit_rows else "rows"
    return (
        f"The agent was asked {counted(asked, 'row')} ({asked / state['rows']:.1%}), and the "
        f"student answered {rows:,}{_saving(state)}. At least {_floored(bound)} of the {covered} "
        "have the agent's answer, with 95% confidence."
    )


def _why_no_student(state: JobAgreement, bound: float) -> str:
    if bound < state["agree"]:
        return "it failed on too many, and those never count as agreeing"
    if len(state["rounds"]) == 1:
        return f"there are too few to prove agree={state['agree']:g} from a sample"
    return f"the student could not be shown to reach agree={state['agree']:g}"


def _status(state: JobAgreement) -> str:
    sentences = [_DOING.get(state["stage"], "")]
    if rows := state["student_rows"]:
        sentences.append(f"So far, the student could answer about {rows:,} rows{_saving(state)}.")
    if (bound := state["bound"]) is not None:
        sentences.append(f"{_floored(bound)} agreement is proven, of {state['agree'] * 100:g}%.")
    return " ".join(filter(None, sentences))


def _saving(state: JobAgreement) -> str:
    if not (usd := state["saved_usd"]):
        return ""
    return f", saving about {format_usd(round(float(f'{usd:.3g}') * NANO_PER_USD))}"


def _floored(share: float) -> str:
    """A bound is never rounded up, beyond the error of a float."""
    return f"{math.floor(share * 10_000 + 1e-6) / 100:g}%"


def _round_lines(state: JobAgreement, progress: JobProgress) -> list[Line]:
    lines, left = [], progress["done"] - (progress["total"] - state["rows"])
    for number, each in enumerate(state["rounds"], 1):
        is_open = number == len(state["rounds"]) and state["stage"] in ("asking", "stopped")
        rows = f"{each['rows']:,}"
        if is_open and left < each["rows"]:
            rows = f"{max(left, 0):,} of {rows}"
        tone = "running" if is_open and "summary" not in progress else ""
        lines.append(Line(f"{number}. {_NAMES[each['kind']]}", (rows, _mistakes(each)), tone))
        left -= each["rows"]
    return lines


def _mistakes(each: AgreementRound) -> str:
    return f"{each['mistakes']:,}" if "mistakes" in each else ""


def _label_lines(audit: LabelAudit, agree: float) -> list[Line]:
    """The worst come first. One that was never audited ranks as if it just reached `agree`."""
    ranked = []
    for label, audited, agreed, rows in zip(
        audit["label"], audit["audited"], audit["agreed"], audit["student_rows"], strict=True
    ):
        expected = (1 - agree) * audited
        is_low = audited - agreed > expected + 2 * math.sqrt(expected)  # more than by chance
        verdict = f"{agreed:,} of {audited:,}" if audited else "not audited"
        line = Line(one_line(label, 80), (verdict, f"{rows:,}"), "warning" if is_low else "")
        ranked.append((agreed / audited if audited else agree, -audited, line))
    return [line for *_, line in sorted(ranked)]

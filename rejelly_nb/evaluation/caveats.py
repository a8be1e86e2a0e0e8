"""What a reader must know to trust a comparison, in words."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rejelly_nb.core.budget.usage import usd_to_nano
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.core.values.wording import counted, format_usd
from rejelly_nb.evaluation.measures import shares_a_cache
from rejelly_nb.evaluation.trial import Trial
from rejelly_nb.render.names import short_names

_MOST_NAMED = 5
_UNCACHED = (
    "Costs are without prompt caching, since one arm can fill a model's cache for the next. "
    "estimate() gives the cost of one arm with it."
)


def caveats(trials: Sequence[Trial]) -> list[str]:
    cache = [_UNCACHED] if shares_a_cache(trials) else []
    checks = _cap, _twins, _unjudged, _only_case, _misfit_labels
    return [*(caveat for check in checks for caveat in check(trials)), *cache]


def _cap(trials: Sequence[Trial]) -> Iterator[str]:
    jobs = [job for trial in trials for job in trial.jobs]
    if not (refusal := next((job.budget.refusal for job in jobs if job.budget.refusal), None)):
        return
    cap = f"{refusal.limit:,.0f} {refusal.kind}"
    if refusal.kind == "usd":
        cap = format_usd(usd_to_nano(refusal.limit))
    left = sum(o.status == "over_budget" for job in jobs for o in job.outcomes.values())
    yield (
        f"The cap of {cap} stopped the comparison, with {counted(left, 'row')} still to run or "
        "score. Raise it and compare again to finish."
    )


def _twins(trials: Sequence[Trial]) -> Iterator[str]:
    names = short_names([trial.key for trial in trials])
    for place, trial in enumerate(trials):
        same = (n for n in range(place) if trial.traffic.is_same_as(trials[n].traffic))
        if (twin := next(same, None)) is not None:
            yield (
                f"{names[place]} sent the same requests as {names[twin]}, so this compares no "
                "change of prompt or model."
            )


def _unjudged(trials: Sequence[Trial]) -> Iterator[str]:
    outcomes = [o for trial in trials for job in trial.judgings for o in job.outcomes.values()]
    if failed := [outcome for outcome in outcomes if outcome.status == "error"]:
        left = sum(outcome.status in ("error", "cancelled") for outcome in outcomes)
        yield (
            f"Scoring failed with {failed[0].error_type}, which leaves out "
            f"{counted(left, 'row')}. Compare again to retry."
        )


def _only_case(trials: Sequence[Trial]) -> Iterator[str]:
    count = sum(
        label != answer and label.casefold() == answer.casefold()
        for trial in trials
        for scored in trial.scores.values()
        if scored.labelled
        for label, answer in zip(scored.labelled.labels, scored.labelled.answers, strict=True)
        if isinstance(label, str) and isinstance(answer, str)
    )
    if count:
        yield (
            f"Case alone makes {counted(count, 'answer')} wrong. If the agent's answer is a "
            "Literal of the labels, they match in any case."
        )


def _misfit_labels(trials: Sequence[Trial]) -> Iterator[str]:
    pairings = (scored.labelled for trial in trials for scored in trial.scores.values())
    if misfits := max((each.misfits for each in pairings if each), key=len, default=None):
        commonest = [f"{scrub(label)!r:.40}" for label, _ in Counter(misfits).most_common()]
        more = ", …" if len(commonest) > _MOST_NAMED else ""
        yield (
            f"No answer can match the label of {counted(len(misfits), 'row')}, since its type "
            f"doesn't allow {', '.join(commonest[:_MOST_NAMED])}{more}. Correct the labels or "
            "the type, and compare again."
        )

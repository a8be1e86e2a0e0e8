"""A comparison's table as words and as text for its cells."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from rejelly_nb.core.budget.usage import usd_to_nano
from rejelly_nb.core.values.wording import counted, format_usd
from rejelly_nb.render.confusion import HeatMap
from rejelly_nb.render.format import duration
from rejelly_nb.render.names import fitted_names, short_names

if TYPE_CHECKING:
    import pandas as pd

Arm = dict[Any, Any]
"""A row of the table."""

_NOTHING = "–"
_TONES = {"better": "ok", "worse": "error", "can't tell": ""}


class Verdict(NamedTuple):
    tone: str
    claim: str
    evidence: str


class Grid(NamedTuple):
    """A table of text. Its first `names` columns are words, and the others numbers."""

    headings: list[str]
    lines: list[list[str]]
    names: int


class ArmDetails(NamedTuple):
    title: str
    heat_map: HeatMap | None
    mistakes: Grid
    footnote: str


@dataclass(slots=True)
class ComparisonView:
    """`plot` is a PNG in base 64. Only a saved page has `arms`."""

    size: str
    spent: str
    verdicts: list[Verdict]
    caveats: Sequence[str]
    grid: Grid
    plot: str = ""
    arms: list[ArmDetails] = field(default_factory=list)
    footnote: str = ""
    title: str = "Comparison"


def comparison_view(table: "pd.DataFrame", caveats: Sequence[str]) -> ComparisonView:
    arms = table.reset_index().to_dict("records")
    names = fitted_names(short_names(list(table.index)))
    size = f"{counted(len(arms), 'arm')} on {counted(arms[0]['rows'] + arms[0]['not_run'], 'row')}"
    spent = f"Spent: {_dollars(table['spent_usd'].sum(skipna=False))}"
    if table["score_cost_per_1k_usd"].ne(0).any():
        spent += f", and {_dollars(table['score_spent_usd'].sum(skipna=False))} on scoring"
    pairs = zip(names[1:], arms[1:], strict=True)
    tested = [(name, arm) for name, arm in pairs if arm["verdict"] in _TONES]
    verdicts = [_verdict(name, names[0], arm, len(tested)) for name, arm in tested]
    return ComparisonView(size, spent, verdicts, caveats, _grid(arms))


def _verdict(name: str, first: str, arm: Arm, tests: int) -> Verdict:
    verdict, fixed, broken = arm["verdict"], arm["fixed"], arm["broken"]
    rows = counted(arm["paired"], "row")
    p_value = _p_text(arm["p_value"]) + (f", allowing for {tests} comparisons" if tests > 1 else "")
    evidence = f"Of {rows}, it fixed {fixed:,} and broke {broken:,} ({p_value})."
    if verdict != "can't tell":
        return Verdict(_TONES[verdict], f"{name} is {verdict} than {first}.", evidence)
    if not (fixed or broken):
        evidence = f"They scored the same on all {rows}."
    would = "tell, if the gap is as it looks" if arm["diff"] else "show a gap of 2% of the scale"
    advice = f"About {arm['rows_needed']:,} rows in all would {would}."
    return Verdict("", f"Can't tell whether {name} is better than {first}.", f"{evidence} {advice}")


def _p_text(p_value: float) -> str:
    if p_value < 0.001:
        return "p < 0.001"
    return f"p = {p_value:.3f}" if p_value < 0.1 else f"p = {p_value:.2f}"


def _grid(arms: list[Arm]) -> Grid:
    """The columns that are empty for every arm are left out."""
    agents, models = (fitted_names(arm[level] for arm in arms) for level in ("agent", "model"))
    lines = [
        {"agent": agent, "model": model or _NOTHING} | dict(_cells(arm, arms))
        for agent, model, arm in zip(agents, models, arms, strict=True)
    ]
    headings = [name for name in lines[0] if any(line[name] != _NOTHING for line in lines)]
    names = sum(name in ("agent", "model") for name in headings)
    return Grid(headings, [[line[name] for name in headings] for line in lines], names)


def _cells(arm: Arm, arms: list[Arm]) -> Iterator[tuple[str, str]]:
    named = [name.removeprefix("score.") for name in arm if name.startswith("score.")]
    yield f"{named[0] if named else 'score'} (95% interval)", _ranged(arm, arms, "score")
    yield "against the first", _ranged(arm, arms, "diff")
    for name in named[1:]:
        yield f"{name} (95% interval)", _ranged(arm, arms, "score", f".{name}")
    yield "per 1,000 rows", _dollars(arm["cost_per_1k_usd"])
    judging = arm["score_cost_per_1k_usd"]
    yield "scoring them", _dollars(judging) if judging else _NOTHING
    latency = arm["latency_p50_s"]
    yield "median latency", _NOTHING if math.isnan(latency) else duration(latency)
    yield "rows", f"{arm['rows']:,}"
    yield "failed", f"{arm['failed']:,}"
    yield "not run", f"{arm['not_run']:,}" if arm["not_run"] else _NOTHING
    yield "models that ran", _NOTHING if arm["models"] in ("", arm["model"]) else arm["models"]


def _ranged(arm: Arm, arms: list[Arm], name: str, suffix: str = "") -> str:
    value, low, high = (f"{name}{end}{suffix}" for end in ("", "_low", "_high"))
    if math.isnan(arm[value]):
        return _NOTHING
    # A column has enough decimals to show its widest interval to two digits, and two at least.
    width = max(each[high] - each[low] for each in arms if not math.isnan(each[value]))
    decimals = min(max(2, 1 - math.floor(math.log10(width))), 9) if width > 1e-12 else 2
    form = f"{'+' if name == 'diff' else ''}z,.{decimals}f"
    return f"{arm[value]:{form}} ({arm[low]:{form}} to {arm[high]:{form}})"


def _dollars(usd: float) -> str:
    return "unknown" if math.isnan(usd) else format_usd(usd_to_nano(max(usd, 0)))

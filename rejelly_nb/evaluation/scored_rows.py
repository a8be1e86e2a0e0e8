"""The rows of a comparison: every arm's answers, with their scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from rejelly_nb.analysis.columns import typed_column
from rejelly_nb.analysis.rows import answer_texts, are_mistakes
from rejelly_nb.evaluation.trial import Trial


def scored_rows(trials: Sequence[Trial]) -> pd.DataFrame:
    frames, keys = [trial.frame for trial in trials], [trial.key for trial in trials]
    rows = pd.concat(frames, keys=keys, names=["run_agent", "run_model"])
    by_score = {name: _columns(trials, name) for name in trials[0].scores}
    first = next(iter(by_score.values()), {"run_score": np.full(len(rows), np.nan)})
    named = {f"{c}.{name}": v for name, each in by_score.items() if name for c, v in each.items()}
    rows = rows.assign(**first, **named)
    return rows.assign(
        run_mistake=are_mistakes(first["run_score"]),
        run_disputed=_are_disputed(rows, len(trials), bool(by_score)),
    )


def _columns(trials: Sequence[Trial], name: str) -> dict[str, Any]:
    scores = [trial.scores[name] for trial in trials]
    columns = {"run_score": np.concatenate([scored.values for scored in scores])}
    if not (labelled := [scored.labelled for scored in scores if scored.labelled]):
        return columns
    labels = [label for each in labelled for label in each.labels]
    answers = [answer for each in labelled for answer in each.answers]
    both = typed_column(labels + answers)  # one dtype, so that they can be compared
    return columns | {"run_label": both[: len(labels)], "run_answer": both[len(labels) :]}


def _are_disputed(rows: pd.DataFrame, arms: int, is_scored: bool) -> Any:
    """Whether the arms that ran a row differ on it, in what the comparison looks at."""
    if "run_answer" in rows:
        looked_at = rows["run_answer"]
    else:
        looked_at = rows["run_score"] if is_scored else answer_texts(rows)
    has_result = rows["run_status"].isin(["ok", "error"]).to_numpy()
    if is_scored and "run_answer" not in rows:
        has_result = looked_at.notna().to_numpy()
    codes = pd.factorize(looked_at)[0]
    lowest = np.where(has_result, codes, np.inf).reshape(arms, -1).min(axis=0)
    highest = np.where(has_result, codes, -np.inf).reshape(arms, -1).max(axis=0)
    return np.tile(lowest < highest, arms)

"""The rows of a job or a comparison as a frame, and how a comparison keeps its own in the store."""

import os
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rejelly_nb.core.budget.account import NO_CAP
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.spans import OpenSpan
from rejelly_nb.core.events.types import RUN, RunStart
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.json import dumps

ARM_LEVELS: list[Any] = ["run_agent", "run_model"]
_COMPARISON = "comparison"
# The columns that a comparison stores. Inputs and errors are in the rows' own traces.
_STORED = (
    *("run_id", "run_status", "run_cost_usd", "run_score", "run_label", "run_answer"),
    *("run_mistake", "run_disputed"),
)


def answers_in(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.loc[:, [not str(name).startswith("run_") for name in rows.columns]]


def are_mistakes(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Whether each is below the best: 1 for scores from 0 to 1, and otherwise the highest given."""
    given = scores[~np.isnan(scores)]
    is_a_share = bool(((given >= 0) & (given <= 1)).all())
    return scores < (1 if is_a_share and given.size else given.max(initial=-np.inf))


def texts_of(column: "pd.Series[Any]") -> list[str]:
    missing = column.isna().tolist()
    return ["" if gone else text_of(v) for v, gone in zip(column.tolist(), missing, strict=True)]


def text_of(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_field_text(item)}" for key, item in value.items())
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else str(value)


def input_text(arguments: Any) -> str:
    """An agent's arguments, with their names if there are several."""
    if isinstance(arguments, dict) and len(arguments) == 1:
        [arguments] = arguments.values()
    return text_of(arguments)


def _field_text(value: Any) -> str:
    return dumps(value).decode() if isinstance(value, dict) else str(value)


def answer_texts(rows: pd.DataFrame) -> "pd.Series[str]":
    """Each row's answer on one line, with the names of its fields if it has several."""
    columns = [(name, texts_of(column)) for name, column in answers_in(rows).items()]
    if len(columns) == 1:
        return pd.Series(columns[0][1], dtype=object)
    named = ([text and f"{name}: {text}" for text in texts] for name, texts in columns)
    lines = [", ".join(filter(None, fields)) for fields in zip(*named, strict=True)]
    return pd.Series(lines or [""] * len(rows), dtype=object)


def index_texts(index: "pd.Index[Any]") -> list[str]:
    return [", ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in index]


def events_of_comparison(rows: pd.DataFrame) -> list[Event]:
    """The events of a made-up run whose value is the rows, to store so that they outlast a restart.

    No listener is told of it.
    """
    columns = {name: rows.index.get_level_values(name).tolist() for name in ARM_LEVELS}
    columns["row"] = index_texts(rows.droplevel([0, 1]).index)
    for name in filter(rows.__contains__, _STORED):
        is_text = name in ("run_label", "run_answer")
        plain = rows[name].astype(object).where(rows[name].notna(), None)
        columns[name] = texts_of(rows[name]) if is_text else plain.tolist()
    start = RunStart(
        run_id=os.urandom(8).hex(), name=_COMPARISON, cell=None, depth=0, cap=NO_CAP.to_json()
    )
    events: list[Event] = []
    span = OpenSpan(RUN, start)
    span.sinks = (events.append,)
    with span:
        span.result["value"] = {_COMPARISON: columns}
    return events


def rows_of(run: Run) -> pd.DataFrame | None:
    """The rows of a job that has ended, or of a stored comparison. Any other run has none."""
    if isinstance(run.value, pd.DataFrame) and run.kind == "job":
        return run.value
    if rows := run.rows:
        names = {"status": "run_status", "error_type": "run_error", "cost_usd": "run_cost_usd"}
        return pd.DataFrame(rows).set_index("position").rename(columns=names)
    if run.name == _COMPARISON and isinstance(run.value, dict) and _COMPARISON in run.value:
        return pd.DataFrame(run.value[_COMPARISON]).set_index([*ARM_LEVELS, "row"])
    return None

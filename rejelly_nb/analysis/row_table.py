"""Searching, filtering and sorting the rows of a job or a comparison."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rejelly_nb.analysis.rows import (
    ARM_LEVELS,
    answer_texts,
    are_mistakes,
    index_texts,
    input_text,
    text_of,
    texts_of,
)
from rejelly_nb.core.events.spans import error_line
from rejelly_nb.core.events.types import AGENT
from rejelly_nb.render.names import fitted_names, short_names
from rejelly_nb.render.rows import rows_still
from rejelly_nb.store.store import open_store, scratch_store

Places = NDArray[np.intp]

_ROWS_AT_ONCE = 500
_MOST_CHARS = 5_000
_ARM_CHARS = 20
_STILL_ROWS = 20
_TEXTS = ("input", "answer")
# The columns of a result that get a column in the table, if it has them.
_COLUMNS = {
    "run_label": "label",
    "run_score": "score",
    "run_source": "source",
    "run_confidence": "confidence",
    "run_status": "status",
    "run_cost_usd": "cost",
}


class Choice(NamedTuple):
    """Which rows to show, and in what order. `only` and `arm` are keys of `filters` and `arms`."""

    query: str = ""
    only: str = ""
    arm: str = ""
    sort: str = "row"
    descending: bool = False

    @property
    def needs_texts(self) -> bool:
        return bool(self.query.strip()) or self.sort in _TEXTS


class _Texts(NamedTuple):
    input: str = ""
    answer: str = ""
    error: str = ""
    searched: str = ""


class RowTable:
    """A result's rows, with the inputs and answers that their traces have.

    Reading every trace takes seconds, so a page reads its own, and `read_more` the others.
    """

    def __init__(self, rows: pd.DataFrame) -> None:
        rows, arms = _with_arms_together(rows.loc[:, ~rows.columns.duplicated()])
        self._frame, self._stores = rows, (open_store(), scratch_store())
        self._run_ids, self._labels = texts_of(rows["run_id"]), index_texts(rows.index)
        self._cells = _cells_of(rows.reset_index(drop=True), arms)
        self._texts: dict[int, _Texts] = {}
        self._next = 0
        self.filters = _filters_of(rows, self._cells)
        self.arms = list(dict.fromkeys(arms))
        self.columns = ["row", *(["arm"] if arms else []), *_TEXTS]
        self.columns += [name for name in self._cells.columns if name != "arm"]

    def __len__(self) -> int:
        return len(self._frame)

    @property
    def unread(self) -> int:
        return len(self) - self._next

    def read_more(self) -> None:
        stop = min(self._next + _ROWS_AT_ONCE, len(self))
        self._read(range(self._next, stop))
        self._next = stop

    def select(self, choice: Choice) -> Places:
        """The places of the chosen rows. Their texts count as empty until they are read."""
        kept = np.ones(len(self), bool) & self.filters.get(choice.only, True)
        if choice.arm in self.arms:
            kept &= self._cells["arm"].eq(choice.arm).to_numpy()
        places = kept.nonzero()[0]
        if needle := choice.query.strip().casefold():
            places = places[[needle in text for text in self._column("searched", places)]]
        if choice.sort in _TEXTS:
            texts = self._column(choice.sort, places)
            keys = pd.Series([text[:200].casefold() or None for text in texts], places, object)
        elif choice.sort in self._cells:
            keys = self._cells[choice.sort].iloc[places]
        else:
            return places[::-1] if choice.descending else places
        return keys.sort_values(ascending=not choice.descending, kind="stable").index.to_numpy()

    def lines(self, places: Sequence[int]) -> list[dict[Any, Any]]:
        """The cells of these rows, and each one's `place`, `run_id`, `error` and `is_mistake`."""
        self._read(places)
        cells = self._cells.iloc[list(places)].astype(object)
        mistakes = self.filters.get("mistakes")
        return [
            {"place": place, "row": self._labels[place], "run_id": self._run_ids[place]}
            | {"is_mistake": mistakes is not None and mistakes[place]}
            | {name: None if pd.isna(cell) else cell for name, cell in line.items()}
            | self._texts[place]._asdict()
            for place, line in zip(places, cells.to_dict("records"), strict=True)
        ]

    def still(self) -> dict[str, str]:
        """The first rows as HTML and text, for where there is no widget."""
        return rows_still(self.lines(range(min(len(self), _STILL_ROWS))), self.columns, len(self))

    def _column(self, name: str, places: Places) -> list[str]:
        unread = _Texts()
        return [getattr(self._texts.get(place, unread), name) for place in places.tolist()]

    def _read(self, places: Sequence[int]) -> None:
        if not (places := [place for place in places if place not in self._texts]):
            return
        rows, traces = self._frame.iloc[places], self._traces(places)
        own = (_texts_under(rows, f"run_{name}") for name in ("input", "answer", "error", "label"))
        answers = _answers_of(rows, traces)
        for place, trace, answer, given, compared, error, label in zip(
            places, traces, answers, *own, strict=True
        ):
            given, error = trace.input or given, trace.error or error
            parts = self._labels[place], given, answer, error, label, self._run_ids[place]
            searched = "\n".join(parts).casefold()
            self._texts[place] = _Texts(given, compared or answer, error, searched)

    def _traces(self, places: list[int]) -> list[_Texts]:
        ids = [self._run_ids[place] for place in places]
        found: dict[str, _Texts] = {}
        for store in self._stores:
            if missing := [id for id in ids if id and id not in found]:
                found |= {id: _texts_in(events) for id, events in store.raw_events(missing)}
        return [found.get(id, _Texts()) for id in ids]


def _answers_of(rows: pd.DataFrame, traces: list[_Texts]) -> list[str]:
    """The traces' answers. Where one is missing, the frame's columns stand in for it.

    They are the second choice, since the user may have added columns of their own.
    """
    answers = [trace.answer for trace in traces]
    statuses = _texts_under(rows, "run_status")
    if silent := [n for n, status in enumerate(statuses) if status == "ok" and not answers[n]]:
        for n, answer in zip(silent, answer_texts(rows.iloc[silent]), strict=True):
            answers[n] = answer
    return [answer[:_MOST_CHARS] for answer in answers]


def _texts_under(rows: pd.DataFrame, name: str) -> list[str]:
    return texts_of(rows[name]) if name in rows else [""] * len(rows)


def _texts_in(events: list[dict[str, Any]]) -> _Texts:
    calls = (event["data"] for event in events if event["type"] == AGENT.start.name)
    arguments, end = next((call.get("arguments") for call in calls), None), events[-1]["data"]
    error = error_line(end["error"]) if end.get("error", {}).get("message") else ""
    return _Texts(input_text(arguments)[:_MOST_CHARS], text_of(end.get("value")), error)


def _with_arms_together(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Put a comparison's answers to each row next to one another, and name the arm of each."""
    if all(level in rows.columns for level in ARM_LEVELS):  # as after a trip through CSV
        rows = rows.set_index(ARM_LEVELS, append=True)
    if not all(level in rows.index.names for level in ARM_LEVELS):
        return rows, []
    agents, models = (texts_of(rows.index.get_level_values(n).to_series()) for n in ARM_LEVELS)
    keys = list(zip(agents, models, strict=True))
    distinct = list(dict.fromkeys(keys))
    names = dict(zip(distinct, fitted_names(short_names(distinct), _ARM_CHARS), strict=True))
    arms, rows = pd.Series([names[key] for key in keys]), rows.droplevel(ARM_LEVELS)
    labels = pd.Series(index_texts(rows.index))
    repeats = labels.groupby([arms, labels]).cumcount()
    order = labels.groupby([labels, repeats], sort=False).ngroup().argsort(kind="stable").to_numpy()
    return rows.iloc[order], arms.iloc[order].tolist()


def _cells_of(rows: pd.DataFrame, arms: list[str]) -> pd.DataFrame:
    if "run_status" not in rows:
        errors = _texts_under(rows, "run_error")
        rows = rows.assign(run_status=["error" if error else "ok" for error in errors])
    cells = rows[[name for name in _COLUMNS if name in rows]].rename(columns=_COLUMNS)
    numbers = [name for name in ("score", "confidence", "cost") if name in cells]
    cells[numbers] = cells[numbers].apply(pd.to_numeric, errors="coerce").astype(float)
    cells = cells.loc[
        :, [name in ("status", "cost") or each.notna().any() for name, each in cells.items()]
    ]
    return cells.assign(arm=arms) if arms else cells


def _filters_of(rows: pd.DataFrame, cells: pd.DataFrame) -> dict[str, NDArray[np.bool_]]:
    filters = {"failures": ~cells["status"].isin(["ok"]).to_numpy()}
    if "score" in cells:
        is_marked = "run_mistake" in rows
        scores = cells["score"].to_numpy()
        filters["mistakes"] = (
            rows["run_mistake"].to_numpy(bool) if is_marked else are_mistakes(scores)
        )
    if "run_disputed" in rows and "arm" in cells and cells["arm"].nunique() > 1:
        filters["disagreements"] = rows["run_disputed"].to_numpy(bool)
    return filters

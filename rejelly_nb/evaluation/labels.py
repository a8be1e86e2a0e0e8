"""Scoring answers against a column of labels."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rejelly_nb.core.agents.agent import Agent, typed_signature
from rejelly_nb.errors import JobInputError
from rejelly_nb.jobs.declared import Converter, converter_to
from rejelly_nb.jobs.inputs import find_column
from rejelly_nb.jobs.results import answer_columns, declared_fields, fields_of, is_record, unwrapped


class Labelled(NamedTuple):
    """For each row, what was wanted and what was given. None is no label, or no answer.

    `misfits` are the labels that the answer's type doesn't allow, one for each such row.
    """

    labels: list[Any]
    answers: list[Any]
    misfits: list[Any]


class Labels:
    """The column that one score compares with. `name` is the score's, and may name a field."""

    def __init__(self, name: str, column: str, data: pd.DataFrame) -> None:
        self._name, self._column = name, column
        if (found := find_column(data, column)) is None:
            raise JobInputError(
                f"score names the column {column!r}, which the data lacks. "
                f"It has: {', '.join(map(repr, data.columns)):.400}."
            )
        if str(found.dtype).lower() == "float32":  # or 1.1 would be read as 1.100000023841858
            found = pd.Series(found.to_numpy("float32", na_value=np.nan).astype(str), dtype=float)
        self._labels = [None if label == "" else label for label in map(_tidy, found.tolist())]
        if self._labels and all(label is None for label in self._labels):
            raise JobInputError(f"score names the column {column!r}, which has no labels in it.")

    def field_in(self, agent: Agent[..., Any], values: Sequence[Any] = ()) -> str:
        """The field to compare, or "" for the whole answer. With no values, the type decides."""
        fields = list(answer_columns(agent, values))
        for name in (self._name, self._column):
            if name in fields:
                return name
        if self._are_records():
            return ""
        if len(fields) == 1:
            return fields[0]
        raise JobInputError(
            f"The answer of {agent.id} has no field {self._column!r} to compare with that column. "
            f"It has: {', '.join(fields):.400}. Name one, as in "
            f"score={{{fields[0]!r}: {self._column!r}}}."
        )

    def _are_records(self) -> bool:
        label = next((label for label in self._labels if label is not None), None)
        return label.startswith("{") if isinstance(label, str) else is_record(label, 0)

    def pair_with(self, agent: Agent[..., Any], values: Sequence[Any]) -> Labelled:
        """Pair each label with its answer, after converting the label to the answer's type.

        If the answers are text and the labels are numbers or bools, the answers are converted.
        """
        field, declared = self.field_in(agent, values), typed_signature(agent).return_annotation
        found = [_field_of(value, declared, field) for value in values]
        labels, answers = self._labels, [_tidy(answer) for answer, _ in found]
        given, kind = next((each for each in found if each[0] is not None), (None, None))
        misfits = []
        if type(given) is str and (convert := converter_to(_number_type(labels))):
            labels, answers = _read_all(labels, convert), _read_all(answers, convert)
        elif convert := (kind and converter_to(kind)) or converter_to(type(given)):
            misfits = [] if given is None else _misfits(labels, convert)
            labels = _read_all(labels, convert)
        # Equal values can be written differently, as 1.1 and 1.10 are. A confusion needs one way.
        pairs = zip(labels, answers, strict=True)
        labels = [answer if answer == label else label for label, answer in pairs]
        return Labelled(labels, answers, misfits)


def _number_type(labels: list[Any]) -> type:
    """The narrowest of bool, int and float that holds them all, or else `object`."""
    given = [label for label in labels if label is not None]
    kinds = set(map(type, given))
    if kinds == {bool}:
        return bool
    if kinds <= {int, float}:
        return int if all(label % 1 == 0 for label in given) else float
    return object


def _field_of(value: Any, declared: Any, path: str) -> tuple[Any, Any]:
    """The value at a path such as `address.city`, and its declared type."""
    if not path or not is_record(record := unwrapped(value), 0):
        return value, declared
    fields = fields_of(record)
    name, _, rest = (path, "", "") if path in fields else path.partition(".")
    kinds = declared_fields(type(record)) or declared_fields(declared)
    return _field_of(fields.get(name), kinds.get(name), rest)


def _read_all(values: list[Any], convert: Converter) -> list[Any]:
    def read(value: Any) -> Any:
        with suppress(ValueError):  # it stays as it is, and nothing will match it
            return _tidy(convert(value))
        return value

    texts = {value: read(value) for value in {each for each in values if isinstance(each, str)}}
    return [texts[value] if isinstance(value, str) else read(value) for value in values]


def _misfits(labels: list[Any], convert: Converter) -> list[Any]:
    def fits(label: Any) -> bool:
        with suppress(ValueError):
            convert(label)
            return True
        return False

    scalars = [label for label in labels if isinstance(label, str | int | float)]
    refused = {label for label in set(scalars) if not fits(label)}
    return [label for label in scalars if label in refused]


def _tidy(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else unwrapped(value)
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, float) and not value.is_integer():
        # Rounding lets 0.1 + 0.2 match 0.3.
        return None if np.isnan(value) else float(f"{value:.15g}")
    return value

"""The outcomes of rows as a frame."""

import dataclasses
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import lru_cache
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import numpy as np
import pandas as pd
from pydantic import BaseModel, RootModel

from rejelly_nb.analysis.columns import text_column, typed_column
from rejelly_nb.core.agents.agent import Agent, typed_signature
from rejelly_nb.core.llm.dumped import with_originals
from rejelly_nb.core.llm.typed import is_numbered
from rejelly_nb.core.values.convert import COLLECTIONS, dataclass_fields, to_plain
from rejelly_nb.core.values.json import SCALARS, clean_text, library_of
from rejelly_nb.jobs.declared import options_of
from rejelly_nb.jobs.row import Outcome

MAX_FIELDS = 200
_MAX_DEPTH = 4
_DATA_LIBRARIES = ("builtins", "datetime", "uuid", "pathlib", "numpy", "pydantic", "pydantic_core")


def result_frame(
    agent: Agent[..., Any],
    outcomes: Sequence[Outcome],
    index: "pd.Index[Any]",
    more_columns: Mapping[str, Any],
) -> pd.DataFrame:
    about = {
        "run_status": text_column([outcome.status for outcome in outcomes]),
        "run_error": text_column([outcome.error for outcome in outcomes]),
        "run_tool_errors": np.array([outcome.tool_errors for outcome in outcomes], np.int64),
        "run_cost_usd": np.array([outcome.cost_usd for outcome in outcomes], float),
        "run_saved_usd": np.array([outcome.saved_usd for outcome in outcomes], float),
        "run_tokens": np.array([outcome.tokens for outcome in outcomes], np.int64),
        "run_seconds": np.array([outcome.seconds for outcome in outcomes], float),
        "run_id": text_column([outcome.run_id for outcome in outcomes]),
        **more_columns,
    }
    answers = answer_columns(agent, [outcome.value for outcome in outcomes])
    taken = {*about, *index.names}  # Parquet has one namespace for columns and index levels
    named = {f"answer.{name}" if name in taken else name: c for name, c in answers.items()}
    return pd.DataFrame(named | about).set_axis(index)


def answer_columns(agent: Agent[..., Any], values: Sequence[Any]) -> dict[str, Any]:
    return _columns("", list(map(unwrapped, values)), typed_signature(agent).return_annotation, 0)


def _columns(path: str, values: list[Any], annotation: Any, depth: int) -> dict[str, Any]:
    """One column for the values or, if they are records, the columns of each of their fields."""
    given = [value for value in values if value is not None]
    kind = next((option for option in options_of(annotation) if option is not NoneType), None)
    declared = declared_fields(type(given[0]) if given else kind)
    if depth < _MAX_DEPTH and all(is_record(value, depth) for value in given):
        records = [{} if value is None else fields_of(value) for value in values]
        names = dict.fromkeys([*declared, *(name for record in records for name in record)])
        if 0 < len(names) <= MAX_FIELDS:
            columns: dict[str, Any] = {}
            for name in names:
                inner = [unwrapped(record.get(name)) for record in records]
                label = f"{path}.{name}" if path else name
                columns |= _columns(label, inner, declared.get(name), depth + 1)
            return columns
    return {path or "value": _column(values, given, kind)}


def _column(values: list[Any], given: list[Any], kind: Any) -> Any:
    if given and (_are_flat_lists(given) or not all(map(_is_data, given))):
        return pd.Series(values, dtype=object).array
    declared = type(get_args(kind)[0]) if get_origin(kind) is Literal else kind
    named = values if SCALARS.issuperset(map(type, given)) else list(map(_with_names, values))
    return typed_column(named, declared if isinstance(declared, type) else str)


def _shown(member: Enum) -> Any:
    """The number that `auto()` gives means nothing. An `IntEnum` is a number, and stays one."""
    is_named = is_numbered(member) and not isinstance(member, int)
    return member.name if is_named and member.name else member.value


def _with_names(value: Any) -> Any:
    """A value that is about to become JSON text, with the enums inside it as `_shown` has them."""
    if isinstance(value, Enum):
        return _shown(value)
    if isinstance(value, Mapping):
        return {_with_names(key): _with_names(item) for key, item in value.items()}
    if isinstance(value, COLLECTIONS):
        return [_with_names(item) for item in value]
    if isinstance(value, BaseModel):
        return _with_names(with_originals(to_plain(value), value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _with_names(dataclass_fields(value))
    return value


def _are_flat_lists(values: list[Any]) -> bool:
    """Whether all are lists of one scalar type, which Parquet can hold unconverted."""
    if not all(type(value) is list for value in values):
        return False
    items = [item for value in values for item in value]
    kinds = set(map(type, items))
    if kinds == {str}:
        return all(clean_text(item) == item for item in items)
    if int in kinds and kinds <= {int, float}:
        return all(abs(item) < 2**53 for item in items)
    return kinds in (set(), {bool}, {float})


def _is_data(value: Any) -> bool:
    """Whether the value can become text or JSON without loss. An image, for one, can't."""
    return library_of(value) in _DATA_LIBRARIES or is_record(value, 0)


def is_record(value: Any, depth: int) -> bool:
    if isinstance(value, Mapping):  # inside an answer, a dict's keys are data rather than fields
        return depth == 0 and all(isinstance(key, str) for key in value)
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(value)


def fields_of(record: Any) -> Mapping[str, Any]:
    if isinstance(record, Mapping):
        return record
    extra = getattr(record, "model_extra", None) or {}
    return {name: getattr(record, name, None) for name in declared_fields(type(record))} | extra


def declared_fields(kind: Any) -> Mapping[str, Any]:
    return _fields_of_class(kind) if isinstance(kind, type) else {}


@lru_cache(maxsize=256)
def _fields_of_class(kind: Any) -> Mapping[str, Any]:
    if issubclass(kind, RootModel):
        return {}
    if issubclass(kind, BaseModel):
        computed = {name: field.return_type for name, field in kind.model_computed_fields.items()}
        return {name: field.annotation for name, field in kind.model_fields.items()} | computed
    if dataclasses.is_dataclass(kind):
        return {field.name: field.type for field in dataclasses.fields(kind)}
    return dict(kind.__annotations__) if hasattr(kind, "__required_keys__") else {}  # a TypedDict


def unwrapped(value: Any) -> Any:
    if type(value) in SCALARS:
        return value
    if isinstance(value, Enum):
        return _shown(value)
    if isinstance(value, RootModel):
        return unwrapped(value.root)
    if isinstance(value, pd.Timestamp):
        return value.to_pydatetime(warn=False)
    if value is pd.NA or value is pd.NaT:
        return None
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value

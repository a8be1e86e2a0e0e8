"""What pydantic's JSON form of a model loses, or fails on."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from rejelly_nb.core.llm.tables import is_pandas
from rejelly_nb.core.llm.typed import mentions_numbered_enum
from rejelly_nb.core.values.convert import (
    COLLECTIONS,
    are_numbers,
    dataclass_fields,
    in_steady_order,
    is_dataclass_object,
)


def with_originals(data: Any, model: BaseModel, exclude: Any = None) -> Any:
    """Put back the enums that a model's JSON has as numbers, and the infinities that are null.

    Its sets are put in a steady order too, or the replay key would differ in each process.
    """
    has_enum, may_differ = _risks_of(type(model))
    if not (has_enum or may_differ):
        return data
    try:
        original = model.model_dump(exclude=exclude, warnings=False)
    except TypeError:  # a set of models has no form in Python
        return data
    with suppress(ValueError, TypeError):  # `==` can't compare an array, but is quick for all else
        if not has_enum and data == original:
            return data
    return _restored(data, original)


@lru_cache(maxsize=512)
def _risks_of(model: type[BaseModel]) -> tuple[bool, bool]:
    schema = model.__pydantic_core_schema__
    return mentions_numbered_enum(schema), _has_any_or_set(schema)


def _has_any_or_set(schema: Any) -> bool:
    if isinstance(schema, dict):
        is_open = "allow" in (schema.get("extra_behavior"), schema.get("extra_fields_behavior"))
        return (
            is_open
            or schema.get("type") in ("any", "set", "frozenset")
            or _has_any_or_set(list(schema.values()))
        )
    return isinstance(schema, list | tuple) and any(map(_has_any_or_set, schema))


def _restored(data: Any, original: Any) -> Any:
    if isinstance(data, dict) and isinstance(original, dict) and len(data) == len(original):
        return {
            member if isinstance(member, Enum) else key: _restored(item, source)
            for (key, item), (member, source) in zip(data.items(), original.items(), strict=True)
        }
    if isinstance(data, list) and isinstance(original, list | tuple) and len(data) == len(original):
        return list(map(_restored, data, original))
    if data is None:
        return original if isinstance(original, float) and math.isinf(original) else None
    if isinstance(original, Enum) and data == original.value:
        return original
    if isinstance(original, set | frozenset) and all(isinstance(item, Enum) for item in original):
        return sorted(original, key=str)
    if isinstance(original, set | frozenset) and isinstance(data, list):
        return data if are_numbers(data) else in_steady_order(data)
    return data


def with_stand_ins(value: Any) -> Any:
    """A copy without the values on which pydantic fails: `pd.NaT`, and bytes that are no text."""
    if is_pandas(value, "NaTType"):
        return None
    if isinstance(value, bytes | bytearray):
        return memoryview(value)  # pydantic doesn't know this type, and leaves it to our fallback
    if isinstance(value, BaseModel):
        return value.model_copy(update=with_stand_ins(dict(iter(value))))
    if isinstance(value, Mapping):
        return {key: with_stand_ins(item) for key, item in value.items()}
    if type(value) in COLLECTIONS:
        return type(value)(with_stand_ins(item) for item in value)
    if is_dataclass_object(value):
        value = copy(value)
        for name, item in dataclass_fields(value).items():
            object.__setattr__(value, name, with_stand_ins(item))  # it may be frozen
    if isinstance(value, Iterator):
        raise ValueError("an iterator in it can be read only once")
    return value

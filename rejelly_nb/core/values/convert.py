"""Any Python value as JSON types, with nothing left out."""

import dataclasses
import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from rejelly_nb.core.values.json import SCALARS, is_pydantic_model, library_of

COLLECTIONS = (list, tuple, set, frozenset, deque)


def to_plain(value: Any) -> Any:
    """Convert all of a value. Missing values and NaN become None."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, Mapping):
        return {plain_key(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset) and not are_numbers(value):
        value = in_steady_order(value)
    if isinstance(value, COLLECTIONS):
        return [to_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if library_of(value) in ("numpy", "pandas"):
        return _array_to_plain(value)
    if is_dataclass_object(value):
        return to_plain(dataclass_fields(value))
    if is_pydantic_model(value):
        return to_plain(value.model_dump(mode="json", fallback=to_plain))
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def in_steady_order(items: Collection[Any]) -> list[Any]:
    """A set's items in an order that is the same in every process, as its own is not."""
    try:
        return sorted(items)
    except TypeError:  # they are of several types, or enums
        return sorted(items, key=repr)


def are_numbers(items: Iterable[Any]) -> bool:
    """A set of numbers has a steady order of its own, on which stored replay keys rest."""
    return all(type(item) in (int, float) for item in items)


def plain_key(key: Any) -> str:
    return key if type(key) is str else str(to_plain(key))


def is_dataclass_object(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def dataclass_fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _array_to_plain(value: Any) -> Any:
    kind = type(value).__name__
    if kind in ("NAType", "NaTType"):
        return None
    if kind == "DataFrame":
        numbered = type(value.index).__name__ == "RangeIndex" and value.index.name is None
        frame = value if numbered else value.reset_index(allow_duplicates=True)
        return to_plain(frame.to_dict("records"))
    if kind == "Series":
        return to_plain(value.to_dict() if value.index.is_unique else list(value.items()))
    if library_of(value) == "numpy" and hasattr(value, "astype") and value.dtype.kind in "mM":
        # At nanosecond precision, tolist() gives bare integers.
        value = value.astype(f"{value.dtype.kind}8[us]")
    if hasattr(value, "tolist"):
        return to_plain(value.tolist())
    return to_jsonable_python(value, fallback=str)

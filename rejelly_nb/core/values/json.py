"""Checking, copying, comparing, encoding and hashing JSON values."""

import json
import math
import sys
from hashlib import blake2b
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeGuard

from pydantic_core import PydanticSerializationError, SchemaSerializer, from_json
from pydantic_core.core_schema import any_schema

from rejelly_nb.errors import NotJsonError

if TYPE_CHECKING:
    from pydantic import BaseModel

MAX_NESTING = 100
SCALARS = frozenset({str, int, bool, type(None)})
_CONTAINERS = (dict, list, tuple)
_EMPTY_HASH = blake2b(digest_size=16)  # copying it is quicker than making one
_to_json = SchemaSerializer(any_schema(), {"ser_json_inf_nan": "null"}).to_json


class _InvalidJsonError(Exception):
    """A value is not JSON. `path` is filled in while unwinding, so valid values don't track it."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str | int] = []


def copy_json(value: Any, name: str = "value") -> Any:
    """Return a deep copy made of JSON types, or raise with the path to what doesn't fit."""
    try:
        return _copy(value, set())
    except _InvalidJsonError as invalid:
        path = "".join(f"[{step!r}]" for step in invalid.path[::-1][:12])
        raise NotJsonError(
            f"{name}{path} {invalid.reason}. Only None, bool, int, finite float, str, lists and "
            "dicts with string keys are allowed: convert it, or pass it as a resource."
        ) from None


def _copy(value: Any, ancestors: set[int]) -> Any:
    if type(value) in SCALARS:
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _InvalidJsonError(f"is {value}")
        return float(value)
    if isinstance(value, _CONTAINERS):
        return _copy_container(value, ancestors)
    if is_numpy_scalar(value):
        return _copy(value.item(), ancestors)
    if isinstance(value, CoroutineType):
        value.close()
        raise _InvalidJsonError("is a coroutine, so an `await` is missing")
    how = ' (use its .model_dump(mode="json"))' if hasattr(value, "model_dump") else ""
    raise _InvalidJsonError(f"is of type {type(value).__name__}{how}")


def _copy_container(
    value: dict[Any, Any] | list[Any] | tuple[Any, ...], ancestors: set[int]
) -> Any:
    if id(value) in ancestors:
        raise _InvalidJsonError("contains itself")
    if len(ancestors) >= MAX_NESTING:
        raise _InvalidJsonError(f"is nested more than {MAX_NESTING} levels deep")
    ancestors.add(id(value))
    copy: Any = dict(value) if isinstance(value, dict) else list(value)
    if type(copy) is dict:
        for key in copy:
            if not isinstance(key, str):
                raise _InvalidJsonError(f"has the key {key!r}, which is not a string")
    for step, item in copy.items() if type(copy) is dict else enumerate(copy):
        if type(item) not in SCALARS:
            try:
                copy[step] = _copy(item, ancestors)
            except _InvalidJsonError as invalid:
                invalid.path.append(step)
                raise
    ancestors.remove(id(value))
    return copy


def same_json(a: Any, b: Any) -> bool:
    """Compare by deep value. Unlike `==`, this tells 1 from True."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(item, b[key]) for key, item in a.items())
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_json, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def library_of(value: object) -> str:
    """Name the package that defines the value's class, so that it need not be imported."""
    return type(value).__module__.partition(".")[0]


def is_pydantic_model(value: object) -> TypeGuard["BaseModel"]:
    """pydantic is slow to import, and no model can exist until something else has done so."""
    return isinstance(value, getattr(sys.modules.get("pydantic.main"), "BaseModel", ()))


def is_numpy_scalar(value: Any) -> bool:
    """Whether it is one NumPy number, boolean or string, which `.item()` makes a Python one."""
    if library_of(value) != "numpy" or not hasattr(value, "item"):
        return False
    return value.ndim == 0 and value.dtype.kind in "biufU" and value.dtype.char != "g"


def clean_text(text: str) -> str:
    """Join surrogate pairs and replace lone halves, so that the text can always be encoded."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def dumps(value: Any) -> bytes:
    """Encode JSON types compactly, as UTF-8."""
    try:
        return _to_json(value)
    except (PydanticSerializationError, UnicodeEncodeError):  # a lone surrogate
        return clean_text(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


def digest(data: bytes) -> str:
    hasher = _EMPTY_HASH.copy()
    hasher.update(data)
    return hasher.hexdigest()


def parse_json(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:  # perhaps half a surrogate pair, which only the slower parser takes
        return json.loads(data.decode(errors="replace"))

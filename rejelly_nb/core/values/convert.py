"""Any Python value as JSON types: whole for a model, or as a bounded preview for a trace."""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rejelly_nb.core.values.json import clean_text, library_of
from rejelly_nb.core.values.secrets import is_secret_name, mask, scrub

PREVIEW_CHARS = 50_000
PREVIEW_VALUES = 1_000
PREVIEW_DEPTH = 12
_SCALARS = frozenset({str, int, bool, type(None)})
_COLLECTIONS = (list, tuple, set, frozenset, deque)


def to_plain(value: Any) -> Any:
    """Convert all of a value. Missing values and NaN become None."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {_key(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, _COLLECTIONS):
        return [to_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if library_of(value) in ("numpy", "pandas"):
        return _array_to_plain(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return to_plain(_fields(value))
    if isinstance(value, BaseModel):
        return to_plain(value.model_dump(mode="json", fallback=to_plain))
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def _key(key: Any) -> str:
    return key if type(key) is str else str(to_plain(key))


def _fields(value: Any) -> dict[str, Any]:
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


def preview(value: Any) -> Any:
    """Describe a value in bounded time and space, with secrets masked. This never raises."""
    if value is None:
        return None
    if type(value) is str and len(value) <= PREVIEW_CHARS:
        return clean_text(value)
    return _Preview().of(value, 0)


@lru_cache(maxsize=4096)
def _label(key: str) -> tuple[str, bool]:
    name = clean_text(key[:200])
    return name, is_secret_name(name)


class _Preview:
    __slots__ = ("chars", "values")

    def __init__(self) -> None:
        self.chars, self.values = PREVIEW_CHARS, PREVIEW_VALUES

    def of(self, value: Any, depth: int) -> Any:
        self.values -= 1
        if type(value) is int:
            return value if (bits := value.bit_length()) <= 4096 else f"<int of {bits:,} bits>"
        if isinstance(value, str):
            return self._text(str.__str__(value))
        if type(value) in _SCALARS:
            return value
        try:
            return self._object(value, depth + 1) if depth < PREVIEW_DEPTH else "…"
        except Exception:  # a user's __repr__ or __iter__ must not fail the run
            return f"<{type(value).__name__}>"

    def _text(self, text: str) -> str:
        room = max(self.chars, 200)
        self.chars -= len(text)
        if len(text) > room:  # scrubbed first, as a secret that is cut in two would be missed
            text = f"{scrub(text[: room + 4096])[:room]}… {len(text) - room:,} more characters"
        return clean_text(text)

    def _object(self, value: Any, depth: int) -> Any:
        if type(value) is dict or isinstance(value, Mapping):
            return self._mapping(value, depth)
        if isinstance(value, _COLLECTIONS):
            return self._collection(value, depth)
        if isinstance(value, BaseModel):
            return self._mapping(dict(iter(value)), depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._mapping(_fields(value), depth)
        if isinstance(value, bytes | bytearray):
            return f"<{len(value):,} bytes>"
        if shape := getattr(value, "shape", None):
            return f"<{type(value).__name__} {' × '.join(map(str, shape))}>"
        if isinstance(value, float) or library_of(value) in ("numpy", "pandas"):
            return self.of(plain, depth) if type(plain := to_plain(value)) is str else plain
        if hasattr(value, "__next__"):  # reading it would use it up
            return f"<{type(value).__name__}>"
        # Not repr: it may hold a secret, and an address in it would differ from run to run.
        return to_jsonable_python(value, fallback=lambda other: f"<{type(other).__name__}>")

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        shown: dict[str, Any] = {}
        for key, item in value.items():
            if self.values <= 0:
                shown["…"] = f"{len(value) - len(shown):,} more"
                break
            name, is_secret = _label(key if type(key) is str else _key(key))
            shown[name] = self.of(mask(name, item) if is_secret else item, depth)
        return shown

    def _collection(self, value: Any, depth: int) -> list[Any]:
        items = islice(value, PREVIEW_VALUES)
        shown = [self.of(item, depth) for item in items if self.values > 0]
        if isinstance(value, set | frozenset):
            shown.sort(key=repr)
        if len(shown) < len(value):
            shown.append(f"… {len(value) - len(shown):,} more")
        return shown

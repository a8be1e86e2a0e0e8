"""Any Python value as a bounded preview for a trace."""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic_core import to_jsonable_python

from rejelly_nb.core.values.convert import (
    COLLECTIONS,
    dataclass_fields,
    is_dataclass_object,
    plain_key,
    to_plain,
)
from rejelly_nb.core.values.json import SCALARS, clean_text, dumps, is_pydantic_model, library_of
from rejelly_nb.core.values.recognise import is_hint, is_secret_name
from rejelly_nb.core.values.secrets import MASK, mask, mask_hinted, note_text, note_url, scrub

PREVIEW_CHARS = 50_000
PREVIEW_VALUES = 1_000
PREVIEW_DEPTH = 12
_URL_WITH_LOGIN = re.compile(r"[\w+]{2,30}://[^\s/:@]*:[^\s/]+@|.{1,300};\s*(?i:password|pwd)=")


def preview(value: Any) -> Any:
    """Describe a value in bounded time and space, with secrets masked. This never raises."""
    if value is None:
        return None
    if type(value) is str and len(value) <= PREVIEW_CHARS:
        note_text(value)
        return clean_text(value)
    return previews(value)[0]


def previews(value: Any) -> tuple[Any, Any]:
    """The preview for a trace, and the one for a replay key, which must never be shown.

    The second keeps the secrets under looser names, as stored replies were addressed with them.
    """
    reader = _Preview()
    for_key = reader.of(value, 0)
    return mask_hinted(for_key) if reader.met_hint else for_key, for_key


def call_key(name: str, arguments: Any) -> bytes:
    """Identify a call by the second of the `previews` of its arguments.

    Whatever is named like a token is left out, secret or not, so that stored replies keep their
    addresses when our idea of a secret changes.
    """
    key = dumps([name, arguments])
    return dumps([name, _without_tokens(arguments)]) if b'token":' in key.lower() else key


def _without_tokens(shown: Any) -> Any:
    if isinstance(shown, list):
        return list(map(_without_tokens, shown))
    if not isinstance(shown, dict):
        return shown
    return {
        name: MASK
        if is_secret_name(name) and not isinstance(item, bool | None)
        else _without_tokens(item)
        for name, item in shown.items()
    }


@lru_cache(maxsize=4096)
def _label(key: str) -> tuple[str, bool, bool, bool]:
    """The key as it is shown, and whether it may name a secret, hint at one, or name a URL."""
    name = clean_text(key[:200])
    return name, is_secret_name(name), is_hint(name), name.lower().endswith(("url", "uri", "dsn"))


class _Preview:
    __slots__ = ("chars", "met_hint", "values")

    def __init__(self) -> None:
        self.chars, self.values = PREVIEW_CHARS, PREVIEW_VALUES
        self.met_hint = False

    def of(self, value: Any, depth: int) -> Any:
        self.values -= 1
        if type(value) is int:
            return value if (bits := value.bit_length()) <= 4096 else f"<int of {bits:,} bits>"
        if isinstance(value, str):
            return self._text(str.__str__(value))
        if type(value) in SCALARS:
            return value
        try:
            return self._object(value, depth + 1) if depth < PREVIEW_DEPTH else "…"
        except Exception:  # a user's __repr__ or __iter__ must not fail the run
            return f"<{type(value).__name__}>"

    def _text(self, text: str) -> str:
        room = max(self.chars, 200)
        self.chars -= len(text)
        note_text(text[: room + 4096])
        if len(text) > room:  # scrubbed first, as a secret that is cut in two would be missed
            text = f"{scrub(text[: room + 4096])[:room]}… {len(text) - room:,} more characters"
        return clean_text(text)

    def _object(self, value: Any, depth: int) -> Any:
        if type(value) is dict or isinstance(value, Mapping):
            return self._mapping(value, depth)
        if isinstance(value, COLLECTIONS):
            return self._collection(value, depth)
        if is_pydantic_model(value):
            return self._mapping(dict(iter(value)), depth)
        if is_dataclass_object(value):
            return self._mapping(dataclass_fields(value), depth)
        if isinstance(value, bytes | bytearray):
            return f"<{len(value):,} bytes>"
        if shape := getattr(value, "shape", None):
            return f"<{type(value).__name__} {' × '.join(map(str, shape))}>"
        if isinstance(value, float) or library_of(value) in ("numpy", "pandas"):
            return self.of(plain, depth) if type(plain := to_plain(value)) is str else plain
        if hasattr(value, "__next__"):  # reading it would use it up
            return f"<{type(value).__name__}>"
        # Avoid repr, which may hold a secret, or a memory address that differs from run to run.
        return to_jsonable_python(value, fallback=lambda other: f"<{type(other).__name__}>")

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        shown: dict[str, Any] = {}
        for key, item in value.items():
            if self.values <= 0:
                shown["…"] = f"{len(value) - len(shown):,} more"
                break
            name, is_secret, hints, is_url = _label(key if type(key) is str else plain_key(key))
            self.met_hint |= hints
            if isinstance(item, str) and (is_url or _URL_WITH_LOGIN.match(item)):
                note_url(item)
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

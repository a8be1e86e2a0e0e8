"""Keeps keys and passwords out of traces, errors and the store."""

import os
import re
from collections.abc import Collection
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

from rejelly_nb.core.values.json import dumps

T = TypeVar("T")

MASK = "••••••"
_SECRET_NAME = re.compile(
    r"(api|access|private|secret)[-_]?key$|passw(or)?d|passphrase|secret$|credentials?$"
    r"|authorization$|(^|[-_])token$|(access|auth|api|bearer|refresh|session)token$",
    re.IGNORECASE,
)
_MAX_SEEN = 64

_keys: tuple[str, ...] = ()
_seen: tuple[str, ...] = ()  # bounded, as a job may bring a new password with every row
# Like `_seen`, but for this task and its subtasks, so that other runs can't evict its secrets.
_seen_here: ContextVar[tuple[str, ...]] = ContextVar("rejelly_secrets", default=())


def _distinctive(value: object) -> bool:
    """Whether the value is unusual enough to mask everywhere. A dummy key may be a common word."""
    if not isinstance(value, str) or len(value) > 4096:
        return False
    return len(value) >= 20 or (len(value) >= 8 and not value.isalpha() and not value.isdigit())


def register_secret(key: str) -> None:
    """From now on, replace this key wherever it turns up in a trace or an error."""
    global _keys
    if _distinctive(key) and key not in _keys:
        _keys = (*_keys, key)


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def mask(name: str, value: Any) -> Any:
    """Hide a value that is stored under a name such as `api_key`, here and in later text."""
    global _seen
    if value is None or isinstance(value, bool) or not is_secret_name(name):
        return value
    if type(value) is dict:  # such as a `credentials` dict that holds a `password`
        for key, item in value.items():
            mask(str(key), None if type(item) is dict else item)
    elif _distinctive(value):
        _seen = _with_latest(_seen, value)
        _seen_here.set(_with_latest(_seen_here.get(), value))
    return MASK


def _with_latest(seen: tuple[str, ...], secret: str) -> tuple[str, ...]:
    return seen if secret in seen else (*seen[1 - _MAX_SEEN :], secret)


def _known() -> Collection[str]:
    return {*_keys, *_seen, *_seen_here.get()} if _seen else _keys


def scrub(value: T) -> T:
    """Return a JSON value without known secrets: the same object, if it holds none."""
    if not (_keys or _seen):
        return value
    encoded = dumps(value)
    for secret in (known := _known()):
        if encoded.find(_as_in_json(secret)) >= 0:
            longest_first = sorted(known, key=len, reverse=True)  # one secret may contain another
            return _replace(value, longest_first)  # type: ignore[no-any-return]
    return value


@lru_cache(maxsize=256)
def _as_in_json(secret: str) -> bytes:
    return dumps(secret)[1:-1]


def _replace(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {_replace(key, secrets): _replace(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace(item, secrets) for item in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    return value


for _name, _value in os.environ.items():
    if _name.upper().endswith(("_API_KEY", "_TOKEN")):
        register_secret(_value)

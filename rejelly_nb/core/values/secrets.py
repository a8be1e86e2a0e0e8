"""Keeps keys and passwords out of traces, errors and the store."""

import os
import re
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

from rejelly_nb.core.values.environment import raw_environment
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.core.values.recognise import (
    embedded_secrets,
    is_distinctive,
    is_hinted_secret,
    is_named_secret,
    is_secret,
    secrets_in_text,
    secrets_in_variable,
)

T = TypeVar("T")

MASK = "••••••"
_MAX_SEEN = 64
_SHORTEST_WITH_A_SECRET = 20
_MIXED = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{6,}", re.DOTALL)

_keys: tuple[str, ...] = ()
_seen: tuple[str, ...] = ()  # bounded, as a job may bring a new password with every row
# Like `_seen`, but for this task and its subtasks, so that other runs can't evict its secrets.
_seen_here: ContextVar[tuple[str, ...]] = ContextVar("rejelly_secrets", default=())
# How to show each key that is a phrase with a weak password in it.
_phrases: dict[str, str] = {}
_environment_read: Mapping[Any, Any] = {}


def register_secret(key: str) -> None:
    """From now on, replace this key wherever it turns up in a trace or an error."""
    if is_distinctive(key):
        _add_key(key)


def _add_key(key: str) -> None:
    global _keys
    if key not in _keys:
        _keys = (*_keys, key)


def _read_environment() -> None:
    """Learn the secrets of the variables that are new or changed."""
    global _environment_read
    present = raw_environment()
    for name, value in present.items() - _environment_read.items():
        for secret in secrets_in_variable(name := os.fsdecode(name), os.fsdecode(value)):
            if len(secret) >= 20 or is_distinctive(secret) or _MIXED.match(secret):
                for spelling in _spellings(secret):
                    _add_key(spelling)
                continue
            # It may be an ordinary word, so it is masked only where it stands as a password.
            for form in (":{}@", "password={}", name + "={}", f"'{name}': '{{}}'"):
                phrase = form.replace("{}", secret)
                _phrases[phrase] = form.replace("{}", MASK)
                _add_key(phrase)
    _environment_read = present


def _spellings(secret: str) -> tuple[str, ...]:
    """A secret as it is, and as a `repr` or a URL in an error's message has it."""
    raw = os.fsencode(secret)
    return secret, repr(secret)[1:-1], quote(raw, safe=""), quote_plus(raw)


def mask(name: str, value: Any) -> Any:
    """Hide a value that is stored under a name such as `api_key`, here and in later text."""
    if not is_named_secret(name, value):
        return value
    if type(value) is dict:  # such as a `credentials` dict that holds a `password`
        for key, item in value.items():
            if isinstance(item, str) and is_secret(str(key), item):
                _remember(item)
    else:
        _remember(value)
    return MASK


def mask_hinted(shown: Any) -> Any:
    """Like `mask`, for all that a JSON value holds under a looser name, such as `pwd`."""
    if isinstance(shown, list):
        return list(map(mask_hinted, shown))
    if not isinstance(shown, dict):
        return shown
    secret = {name: item for name, item in shown.items() if is_hinted_secret(name, item)}
    for item in secret.values():
        for each in item if isinstance(item, list | tuple) else [item]:
            _remember(each)
    return {name: MASK if name in secret else mask_hinted(item) for name, item in shown.items()}


def note_url(url: str) -> None:
    """Hide the password of a URL or a connection string in later text."""
    if "@" in url or ";" in url:
        for secret in embedded_secrets(url):
            _remember(secret)


def note_text(text: str) -> None:
    """Hide the keys and passwords that can be told in this text, here and in later text."""
    if len(text) >= _SHORTEST_WITH_A_SECRET:
        for secret in secrets_in_text(text):
            _remember(secret)


def _remember(secret: Any) -> None:
    global _seen
    if is_distinctive(secret):
        _seen = _with_latest(_seen, secret)
        _seen_here.set(_with_latest(_seen_here.get(), secret))


def _with_latest(seen: tuple[str, ...], secret: str) -> tuple[str, ...]:
    return seen if secret in seen else (*seen[1 - _MAX_SEEN :], secret)


def _known() -> Collection[str]:
    if raw_environment() is not _environment_read:
        _read_environment()
    return {*_keys, *_seen, *_seen_here.get()} if _seen else _keys


def _secrets_in(value: Any) -> list[str]:
    """The known secrets in a JSON value, longest first, as one may contain another."""
    if not (known := _known()):
        return []
    encoded, found = dumps(value), []
    for secret in known:
        if encoded.find(_as_in_json(secret)) >= 0:  # `in` is slower, as it first tries an int
            found.append(secret)
    return sorted(found, key=len, reverse=True) if found else found


def scrub(value: T) -> T:
    """Return a JSON value without known secrets: the same object, if it holds none."""
    if not (found := _secrets_in(value)):
        return value
    return _replace(value, {s: _phrases.get(s, MASK) for s in found})  # type: ignore[no-any-return]


def seal(entry: dict[str, Any], key: str) -> dict[str, Any]:
    """An entry for the store, with a mark in the place of each secret. `unseal` undoes it."""
    if not (marks := {secret: _mark(secret, key) for secret in _secrets_in(entry)}):
        return entry
    return {**_replace(entry, marks), "sealed": list(marks.values())}


def seal_for_trace(entry: dict[str, Any]) -> dict[str, Any]:
    """Like `seal`. Traces are shared, so these marks are too short to confirm a guess."""
    marks = {secret: _hint(secret) for secret in _secrets_in(entry)}
    return {**_replace(entry, marks), "sealed": list(marks.values())}


def unseal(entry: dict[str, Any], key: str) -> dict[str, Any] | None:
    """The entry as it was, or None if this process doesn't know its secrets."""
    if "sealed" not in entry:
        return entry
    secrets = {_mark(secret, key): secret for secret in _known()}
    secrets |= {_hint(secret): secret for secret in _known()}
    if not secrets.keys() >= set(entry["sealed"]):
        return None
    opened: dict[str, Any] = _replace(entry, secrets)
    del opened["sealed"]
    return opened


def _mark(secret: str, key: str) -> str:
    return MASK + digest(dumps([key, secret]))


def _hint(secret: str) -> str:
    return f"{MASK}#{digest(dumps(secret))[:4]}"


@lru_cache(maxsize=256)
def _as_in_json(secret: str) -> bytes:
    return dumps(secret)[1:-1]


def _replace(value: Any, changes: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {_replace(key, changes): _replace(item, changes) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace(item, changes) for item in value]
    if isinstance(value, str):
        for old, new in changes.items():
            value = value.replace(old, new)
    return value


_read_environment()

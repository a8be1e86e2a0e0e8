"""Partial objects from JSON that is still arriving. Each character is parsed once."""

import json
import re
from typing import Any

from rejelly_nb.core.values.json import MAX_NESTING, clean_text

_START = re.compile(r"[\[{]")
_TOKEN = re.compile(r'[\s,:]*+(?:([\[{])|([\]}])|(")|([^\s,:\[\]{}"]++)(?=[\s,\]}])|(\Z))')
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+', re.DOTALL)
_LONGEST_TOKEN = 400
_decode = json.JSONDecoder(strict=False).decode


class PartialJson:
    """Follows the first array or object in a text. If that proves not to be JSON, the next."""

    def __init__(self) -> None:
        self._rest = ""
        self._restart()

    def _restart(self) -> None:
        self._open: list[Any] = []  # containers, outermost first
        self._keys: list[str | None] = []  # for each, the key whose value is arriving
        self._string: list[str] | None = None
        self._whole: Any = None

    def feed(self, delta: str) -> None:
        text, position = self._rest + delta, 0
        while self._whole is None:
            try:
                if (after := self._step(text, position)) == position:
                    self._rest = text[position:]
                    return
                position = after
            except ValueError:
                self._restart()
                position += 1

    def _step(self, text: str, position: int) -> int:
        """Read one token, and return where it ends: `position` if more text is needed."""
        if self._string is not None:
            return self._read_string(self._string, text, position)
        if not self._open:
            if not (start := _START.search(text, position)):
                return len(text)
            position = start.start()
        if not (token := _TOKEN.match(text, position)):
            return self._wait(text, position, _LONGEST_TOKEN)
        opener, closer, quote, word, _ = token.groups()
        if opener:
            if len(self._open) >= MAX_NESTING:
                raise ValueError
            self._open.append({} if opener == "{" else [])
            self._keys.append(None)
        elif closer:
            self._keys.pop()
            self._place(self._open.pop())
        elif quote:
            self._string = []
        elif word:
            self._place(_decode(word))
        return token.end()

    def _read_string(self, pieces: list[str], text: str, position: int) -> int:
        body = _STRING_BODY.match(text, position)
        assert body
        if raw := body[0]:
            pieces.append(_decode(f'"{raw}"') if "\\" in raw else raw)
        if not text.startswith('"', body.end()):
            return body.end() if raw else self._wait(text, position, len(r"\u0000"))
        self._string = None
        self._place(clean_text("".join(pieces)))
        return body.end() + 1

    @staticmethod
    def _wait(text: str, position: int, longest: int) -> int:
        if len(text) - position > longest:
            raise ValueError
        return position

    def _place(self, value: Any) -> None:
        if not self._open:
            self._whole = value
        elif isinstance(container := self._open[-1], list):
            container.append(value)
        elif (key := self._keys[-1]) is not None:
            container[key], self._keys[-1] = value, None
        elif isinstance(value, str):
            self._keys[-1] = value
        else:
            raise ValueError

    def value(self) -> Any:
        """The value so far, or None. Later text never changes it; finished parts are shared."""
        if not self._open:
            return self._whole
        inner: Any = None
        if self._string is not None:
            self._string[:] = ["".join(self._string)]
            inner = clean_text(self._string[0])
        for container, key in zip(reversed(self._open), reversed(self._keys), strict=True):
            copy = container.copy()
            if inner is not None and isinstance(copy, list):
                copy.append(inner)
            elif inner is not None and key is not None:
                copy[key] = inner
            inner = copy
        return inner

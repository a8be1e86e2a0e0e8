"""Finding JSON in a reply, in time linear in its length."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from rejelly_nb.core.values.json import clean_text

_MAX_FALSE_STARTS = 16
_FENCE = re.compile(r"^[ \t]*+```.*+$", re.MULTILINE)
_LONGEST_NUMBER = 64
_BRACKET = re.compile(r"[\[{]")
_UNFINISHED_NUMBER = re.compile(r"[\[:,]\s*(-?\d[\d.eE+-]*)\Z")
_OBJECT_START = re.compile(r'[\[\s]*+\{\s*+"')
_OPENER = re.compile(r'\{\s*+["}]|\[\s*+(?:[-\d"\[\]{]|true|false|null)')
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def json_candidates(text: str) -> Iterator[str]:
    """Yield what may be the answer: all the text, then fenced blocks, then values amid prose.

    Later ones come first, as an example tends to precede the answer. But amid prose, arrays come
    last and by length, as a short one is often a citation: [1]. Nothing inside another value is
    offered, and nothing at all from a reply that breaks off in the middle of one.
    """
    text = clean_text(text)
    yield text
    embedded = _embedded(text)
    if embedded is not None:
        yield from reversed(_FENCE.split(text)[1::2])
        yield from (value for value in reversed(embedded) if value[0] == "{")
        arrays = (value for value in reversed(embedded) if value[0] == "[")
        yield from sorted(arrays, key=len, reverse=True)


def partial_json(text: str) -> Any:
    """The first array or object in a text that is still arriving, as far as it goes, or None."""
    text, position = clean_text(text), 0
    for _ in range(_MAX_FALSE_STARTS):
        if not (bracket := _BRACKET.search(text, position)):
            break
        value = text[bracket.start() :]
        if value[0] == "{" or _begins_as_json(value):  # the parser takes "[0, 1)" for a start
            with suppress(ValueError):
                finished = _without_unfinished_number(value)
                return from_json(finished, allow_partial="trailing-strings")
        if _OBJECT_START.match(value):  # broken JSON, whose parts must not pass for the whole
            break
        position = bracket.end()
    return None


def _begins_as_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError as error:
        return str(error).startswith(("EOF", "trailing characters"))
    return True


def _without_unfinished_number(text: str) -> str:
    """A final 12 may yet become 125."""
    number = _UNFINISHED_NUMBER.search(text, max(0, len(text) - _LONGEST_NUMBER))
    if not number:
        return text
    in_string = text.replace("\\\\", "").replace('\\"', "").count('"') % 2
    return text if in_string else text[: number.start(1)]


def _embedded(text: str) -> list[str] | None:
    """The outermost bracketed values, or None if the last one is, or may be, cut short."""
    found, position, false_starts = [], 0, 0
    while opener := _OPENER.search(text, position):
        start = opener.start()
        if end := _end_of_value(text, start):
            found.append(text[start:end])
            position = end
        elif false_starts == _MAX_FALSE_STARTS or _is_json_prefix(text[start:].partition("```")[0]):
            return None
        else:  # prose, such as "[0, 1)"
            position, false_starts = start + 1, false_starts + 1
    return found


def _end_of_value(text: str, start: int) -> int | None:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        first = text[token.start()]
        depth += (first in "[{") - (first in "]}")
        if depth == 0:
            return token.end()
    return None


def _is_json_prefix(text: str) -> bool:
    try:
        from_json(text)
    except ValueError as error:
        return str(error).startswith(("EOF", "recursion")) or text.startswith(('{"', "[{"))
    return False

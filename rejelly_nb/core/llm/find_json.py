"""Finding JSON in a reply, in time linear in its length."""

import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from rejelly_nb.core.values.json import clean_text

_MAX_FALSE_STARTS = 16
_FENCE = re.compile(r"^[ \t]*+```.*+$", re.MULTILINE)
_LEAD = re.compile(r"\s*+(?:```\w*+\s*+)?")
_CITATION = re.compile(r"\[\d++\](?:,? ?\[\d++\])*+[ :]*+\w")
_WORD_LINE = re.compile(r'(?:true|false|null|"[^"\n]*+")(?=[ \t\r]*+\n)')
_NUMBER_LINE = re.compile(r"-?\d++(?:\.\d++)?(?=[ \t\r]*+\n)")
_FENCED_NUMBER = re.compile(r"-?\d++(?:\.\d++)?(?=\s*+```)")
_LONGEST_NUMBER = 64
_BRACKET = re.compile(r"[\[{]")
_UNFINISHED_NUMBER = re.compile(r"[\[:,]\s*(-?\d[\d.eE+-]*)\Z")
_OBJECT_START = re.compile(r'[\[\s]*+\{\s*+"')
_OPENER = re.compile(r'\{\s*+["}]|\[\s*+(?:[-\d"\[\]{]|true|false|null)')
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def opening_json(text: str) -> str | None:
    """The value that a reply begins with, bare or in a code fence. It may be malformed."""
    lead = _LEAD.match(text)
    start = lead.end() if lead else 0
    if _OPENER.match(text, start):
        end = None if _CITATION.match(text, start) else _end_of_value(text, start)
        return text[start:end] if end else None
    is_fenced = "```" in text[:start]
    scalar = _WORD_LINE.match(text, start) or (is_fenced and _FENCED_NUMBER.match(text, start))
    return scalar[0] if scalar else None


def opening_number(text: str) -> str | None:
    """A number that has the first line to itself. It may be the answer, a step's or a year."""
    number = _NUMBER_LINE.match(text.lstrip())
    return number[0] if number else None


def embedded_json(text: str) -> list[str]:
    """What may be JSON amid prose: each different fenced block and bracketed value.

    Nothing inside another value is offered, and nothing at all from a reply that breaks off in
    the middle of one.
    """
    embedded = _embedded(text)
    return [] if embedded is None else list(dict.fromkeys(_FENCE.split(text)[1::2] + embedded))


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

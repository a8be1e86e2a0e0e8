"""The places in a prompt where a cached prefix may end, and writing a mark at them."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rejelly_nb.core.llm.content import Content, Part
from rejelly_nb.core.llm.messages import Message, notes_on
from rejelly_nb.core.values.json import dumps

TOOLS = -1  # in place of a message's index, since the tools come before all messages
END = sys.maxsize  # in place of an offset, for the end of a part

_LINE_START = re.compile(r"\n(?=[ \t]*\S)")
_TURNS_LOOKED_BACK = 4
_LEAST_STEP = 200
_STEP_SHARE = 1 / 25
_SIZE_OF_A_PAGE = 4_000  # an image or a page counts as so many bytes of text


class Place(NamedTuple):
    """The end of a prefix of about `size` bytes. `offset` counts the characters of a text."""

    size: int
    message: int
    part: int = 0
    offset: int = END


Marks = Mapping[int, Sequence[Place]]
"""The places to mark in each message, in order."""


def prefixes_of(
    tools: Sequence[object], setup: bytes, messages: Sequence[Message], least: int
) -> dict[int, Place]:
    """Prefixes of `least` bytes or more, by their hashes, the shortest first.

    They end in the opening messages or in the latest turns, where other prompts may branch off.
    `setup` is all else that a server's cache depends on. Two prefixes with one hash would only
    waste a mark, so Python's own hash will do, and a string remembers it from turn to turn.
    """
    described = dumps(tools) if tools else b""
    key, size = hash(described), len(described)
    found = {key: Place(size, TOOLS)} if size >= least else {}
    key, size = hash((key, setup)), size + len(setup)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    opening = replies[0] if replies else len(messages)
    latest = replies[-_TURNS_LOOKED_BACK:][0] if replies else 0
    # Nothing before the latest turns changes as a loop goes on, so the walk resumes there.
    notes, subject = notes_on(messages), (prefixes_of, key, least)
    start, key, size, in_opening = notes.get(subject, (0, key, size, {}))
    found |= in_opening
    for index, message in enumerate(messages[start:], start):
        if index == latest:
            notes[subject] = index, key, size, found.copy()
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            key, size = hash((key, call["arguments"])), size + len(call["arguments"])
        # Not every API can mark what the model wrote.
        may_end = role != "assistant" and not opening <= index < latest
        for number, part in enumerate([content] if isinstance(content, str) else content):
            identity, length = _measure(part)
            if index < opening and size + length > least and _is_text(part):
                # A template's fixed lines and its row's values are in one text.
                for offset, digest in _line_starts(identity):
                    if (reached := size + offset * length // len(identity)) >= least:
                        found[hash((key, digest))] = Place(reached, index, number, offset)
            key, size = hash((key, role, identity)), size + length
            if may_end and size >= least:
                found[key] = Place(size, index, number)
    return found


def _is_text(part: str | Part) -> bool:
    return isinstance(part, str) or part["type"] == "text"


def _measure(part: str | Part) -> tuple[str, int]:
    """What identifies a part, and its size."""
    if isinstance(part, str):
        return part, len(part if part.isascii() else part.encode(errors="replace"))
    if part["type"] == "text":
        return _measure(part["text"])
    if part["type"] == "image":
        return part["image"]["url"], _SIZE_OF_A_PAGE
    return part["document"]["url"], _SIZE_OF_A_PAGE * part["document"]["pages"]


@lru_cache(maxsize=32)
def _line_starts(text: str) -> list[tuple[int, int]]:
    """Where some lines start, with a hash of all before. Later ones are ever further apart."""
    starts, start, digest = [], 0, 0
    while line := _LINE_START.search(text, start + max(_LEAST_STEP, int(start * _STEP_SHARE))):
        start, digest = line.end(), hash((digest, text[start : line.end()]))
        starts.append((start, digest))
    return starts


def marked_blocks(
    content: Content,
    places: Sequence[Place],
    to_block: Callable[[Part], dict[str, Any]],
    mark: dict[str, Any],
) -> Iterator[dict[str, Any]]:
    """The content in an API's form, with the mark at each place. A text is split to hold one."""
    parts: list[Part] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for number, part in enumerate(parts):
        ends, start = [place.offset for place in places if place.part == number], 0
        for end in ends:
            yield to_block(_piece(part, start, end)) | mark
            start = end
        if start != END:
            yield to_block(_piece(part, start, END))


def _piece(part: Part, start: int, end: int) -> Part:
    return {"type": "text", "text": part["text"][start:end]} if part["type"] == "text" else part

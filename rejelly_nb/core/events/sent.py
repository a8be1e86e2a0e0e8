"""The messages that a request left with, as pieces of those that the trace already has.

Middleware and adapters change the same messages in the same way on every turn. So a piece points
at the turn's own messages or at those of the last changed request, and a trace stays linear.
"""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import compress, count
from operator import ne
from typing import Any

from rejelly_nb.core.events.types import SentPiece, SentSource
from rejelly_nb.core.llm.content import Part
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.values.secrets import scrub

Sources = Mapping[SentSource, Sequence[Message]]
_Place = tuple[SentSource, int]

_NOWHERE: _Place = ("turn", 0)
_LEAST_SHARED_CHARS = 200
_MAX_SCANS = 6


def to_pieces(messages: Sequence[Message], sources: Sources) -> list[SentPiece]:
    """Where several sources have a message, the first is used."""
    pieces: list[SentPiece] = []
    places: dict[Hashable, _Place] = {}
    position = 0
    while position < len(messages):
        if place := _among_newest(messages, position, sources):
            source, start = place
        # A few scans are quicker than building an index, and a request seldom has more pieces.
        elif len(pieces) < _MAX_SCANS:
            source, start = _scan(messages[position], sources)
        else:
            places = places or _index(sources)
            source, start = places.get(_key(messages[position]), _NOWHERE)
        if equal := _count_equal(messages, position, sources[source], start):
            pieces.append({"source": source, "start": start, "stop": start + equal})
        else:
            pieces.append(_new_piece(messages[position], position, sources))
        position += equal or 1
    return pieces


def _among_newest(messages: Sequence[Message], position: int, sources: Sources) -> _Place | None:
    """What was added since the earlier request is usually as far from the end as in the turn."""
    turn = sources["turn"]
    index = len(turn) - len(messages) + position
    is_new = position >= len(sources["earlier"]) > 0 and index >= 0
    return ("turn", index) if is_new and turn[index] == messages[position] else None


def _scan(message: Message, sources: Sources) -> _Place:
    for source, known in sources.items():
        with suppress(ValueError):
            return source, known.index(message)
    return _NOWHERE


def _index(sources: Sources) -> dict[Hashable, _Place]:
    return {
        _key(known[index]): (source, index)
        for source, known in reversed(list(sources.items()))
        for index in reversed(range(len(known)))
    }


def from_pieces(pieces: Sequence[SentPiece], sources: Sources) -> list[Message]:
    messages: list[Message] = []
    for piece in pieces:
        if "message" not in piece:
            messages += sources[piece["source"]][piece["start"] : piece["stop"]]
        elif "chars" in piece:
            known = sources[piece["source"]][piece["start"] : piece["start"] + 1]
            head = str(known[0]["content"])[: piece["chars"]] if known else ""
            messages.append({**piece["message"], "content": f"{head}{piece['message']['content']}"})
        else:
            messages.append(piece["message"])
    return messages


def split_added(
    message: Message, given: Sequence[Message]
) -> tuple[Message | None, Message | None]:
    """The part of a sent message that was given, and the part that was added to it."""
    if message in given:
        return message, None
    if isinstance(text := message["content"], str):
        texts = (each["content"] for each in given if each["role"] == message["role"])
        heads = (head for head in texts if isinstance(head, str) and text.startswith(head))
        if head := max(heads, key=len, default=""):
            rest = text[len(head) :].lstrip()
            return {**message, "content": head}, {**message, "content": rest} if rest else None
    return None, message


def _key(message: Message) -> Hashable:
    content, calls = message["content"], message.get("tool_calls")
    texts = content if isinstance(content, str) else tuple(map(_spelling, content))
    return texts, message["role"], calls[0]["id"] if calls else message.get("tool_call_id")


def _spelling(part: Part) -> str:
    if part["type"] == "document":
        return part["document"]["url"]
    return part["text"] if part["type"] == "text" else part["image"]["url"]


def _count_equal(one: Sequence[Any], start: int, other: Sequence[Any], other_start: int) -> int:
    most = min(len(one) - start, len(other) - other_start)
    ours = map(one.__getitem__, range(start, start + most))
    theirs = map(other.__getitem__, range(other_start, other_start + most))
    return next(compress(count(), map(ne, ours, theirs)), most)


def _new_piece(message: Message, position: int, sources: Sources) -> SentPiece:
    """A text that only grew, as when middleware joins a history into one, keeps just its end."""
    # Secrets are masked first, as one that is cut in two would be missed.
    if isinstance(text := scrub(message["content"]), str) and len(text) > _LEAST_SHARED_CHARS:
        for source, known in sources.items():
            if position < len(known) and isinstance(before := known[position]["content"], str):
                chars = _shared_chars(scrub(before), text)
                if chars > _LEAST_SHARED_CHARS:
                    rest: Message = {**message, "content": text[chars:]}
                    return {"message": rest, "source": source, "start": position, "chars": chars}
    return {"message": message}


def _shared_chars(before: str, text: str) -> int:
    lengths = range(1, min(len(before), len(text)) + 1)
    return bisect_left(lengths, True, key=lambda length: before[:length] != text[:length])

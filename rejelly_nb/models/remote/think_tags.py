"""Splitting streamed text into `<think>` reasoning and the answer, even if a tag spans deltas."""

from typing import Literal

from rejelly_nb.core.llm.events import ModelEvent, Reasoning, Text
from rejelly_nb.core.values.json import clean_text

_OPEN, _CLOSE = "<think>", "</think>"
_MAX_LEADING_CHARS = 1_000


class _Joiner:
    """Holds the first half of a surrogate pair until the second comes."""

    __slots__ = ("half",)

    def __init__(self) -> None:
        self.half = ""

    def feed(self, delta: str) -> str:
        if not self.half and delta.isascii():
            return delta
        text = self.half + delta
        self.half = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
        return clean_text(text.removesuffix(self.half))


class ThinkTags:
    """A `<think>` block is reasoning only where it leads the reply. Elsewhere it is text."""

    __slots__ = ("_block", "_has_field", "_held", "_reasoning", "_state", "_text")

    def __init__(self) -> None:
        self._text, self._reasoning = _Joiner(), _Joiner()
        self._state: Literal["start", "thinking", "after", "answer"] = "start"
        self._held = ""
        self._block: list[str] = []
        self._has_field = False

    def feed(self, reasoning: str, text: str) -> list[ModelEvent]:
        events: list[ModelEvent] = []
        if reasoning and (reasoning := self._reasoning.feed(reasoning)):
            self._has_field = True
            events.append(Reasoning(reasoning))
        if text and (text := self._text.feed(text)) and self._state != "answer":
            text = self._split(text, events)
        if text:
            events.append(Text(text))
        return events

    def _split(self, text: str, events: list[ModelEvent]) -> str:
        """Append any reasoning to `events`, and return the text that belongs to the answer."""
        if self._state in ("start", "thinking"):
            self._block.append(text)
        text, self._held = self._held + text, ""
        if self._state == "start":
            text = self._look_for_block(text)
        if self._state == "thinking":
            text = self._think(text, events)
        if self._state == "after" and (text := text.lstrip("\r\n")):
            self._state = "answer"
        return text

    def _look_for_block(self, text: str) -> str:
        lead = text.lstrip()
        if len(text) - len(lead) <= _MAX_LEADING_CHARS:
            if lead.startswith(_OPEN):
                self._state = "thinking"
                return lead.removeprefix(_OPEN)
            if _OPEN.startswith(lead):
                self._held = text
                return ""
        self._state = "answer"
        return text

    def _think(self, text: str, events: list[ModelEvent]) -> str:
        thought, closed, rest = text.partition(_CLOSE)
        if closed:
            self._state = "after"
        elif (tag := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[tag:]):
            thought, self._held = thought[:tag], thought[tag:]
        if thought and not self._has_field:  # some servers also send it as a reasoning field
            events.append(Reasoning(thought))
        return rest

    def close(self, is_answer: bool) -> list[ModelEvent]:
        """Flush buffered text. In a complete answer, a `<think>` that never closed is text too."""
        unclosed = self._state == "start" or (self._state == "thinking" and is_answer)
        rest = ("".join(self._block) if unclosed else "") + clean_text(self._text.half)
        return [Text(rest)] if rest else []

"""A model's events, gathered into one reply."""

import math
import secrets
import string
from dataclasses import dataclass, field, replace
from numbers import Number
from operator import attrgetter
from time import perf_counter
from typing import Any

from rejelly_nb.core.budget.usage import LONG_WRITES, TOKEN_FIELDS, Usage
from rejelly_nb.core.llm.events import (
    Extra,
    Finish,
    ModelEvent,
    Note,
    Queued,
    Reasoning,
    Sent,
    Text,
    ToolCallChunk,
)
from rejelly_nb.core.llm.messages import CallDict, Message
from rejelly_nb.core.values.json import clean_text, copy_json
from rejelly_nb.errors import OutputTruncatedError

MAX_REPLY_CHARS = 8_000_000
MAX_TOOL_CALLS = 1_000
_COUNTS = (*TOKEN_FIELDS, LONG_WRITES)
_counts_of = attrgetter(*_COUNTS)
_ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass(slots=True)
class _GrowingCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: dict[str, Any] | None = None


class Reply:
    """The reply so far."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: dict[int, _GrowingCall] = {}
        self.extra: dict[str, Any] = {}
        self.notes: dict[str, Any] = {}
        self.sent: Sent | None = None
        self.usage: Usage | None = None
        self.finish: Finish | None = None
        self.chars = 0
        self.sent_at: float | None = perf_counter()  # None while the request waits its turn
        self.first_token_at: float | None = None

    def add(self, event: ModelEvent) -> None:
        if type(event) is Text:
            self._grow(self.text, event.delta)
        elif type(event) is ToolCallChunk:
            self._add_chunk(event)
        elif type(event) is Usage:
            self.usage = _checked(event)
        elif type(event) is Finish:
            self.finish = event
        elif type(event) is Reasoning:
            self._grow(self.reasoning, event.delta)
        elif type(event) is Note:
            self.notes |= event.data
        elif type(event) is Extra:
            self.extra |= copy_json(event.data, "extra")
        elif type(event) is Queued:
            self.sent_at = None if event.waiting else perf_counter()
        elif type(event) is Sent:
            self.sent = event
        else:
            raise TypeError(
                f"A model yielded {event!r:.60}. It must yield the events in rejelly_nb.models: "
                "Text, Reasoning, ToolCallChunk, Extra, Usage and Finish."
            )

    def _grow(self, pieces: list[str], delta: str) -> None:
        if self.first_token_at is None:
            self.first_token_at = perf_counter()
        pieces.append(delta)
        self.chars += len(delta) or 1  # an empty delta counts too, so an endless stream is stopped
        if self.chars > MAX_REPLY_CHARS:
            raise OutputTruncatedError(
                f"The reply passed {MAX_REPLY_CHARS:,} characters and was stopped. Set max_tokens."
            )

    def _add_chunk(self, chunk: ToolCallChunk) -> None:
        if (call := self.calls.get(chunk.index)) is None:
            if len(self.calls) >= MAX_TOOL_CALLS:
                raise OutputTruncatedError(f"The reply passed {MAX_TOOL_CALLS:,} tool calls.")
            call = self.calls[chunk.index] = _GrowingCall()
        call.id = call.id or chunk.id or ""
        call.name = call.name or chunk.name or ""
        if chunk.extra:
            call.extra = (call.extra or {}) | copy_json(chunk.extra, "extra")
        self._grow(call.arguments, chunk.arguments)

    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": clean_text("".join(self.text))}
        if self.calls:
            message["tool_calls"] = self._tool_calls()
        if self.reasoning:
            message["reasoning"] = clean_text("".join(self.reasoning))
        if self.extra:
            message["extra"] = self.extra
        return message

    def _tool_calls(self) -> list[CallDict]:
        calls: dict[str, CallDict] = {}
        for call in list(self.calls.values()):
            call_id = call.id if call.id and call.id not in calls else _new_call_id()
            arguments = clean_text("".join(call.arguments)).strip() or "{}"
            calls[call_id] = {"id": call_id, "name": clean_text(call.name), "arguments": arguments}
            if call.extra:
                calls[call_id]["extra"] = call.extra
        return list(calls.values())


def _checked(usage: Usage) -> Usage:
    """Refuse what would spoil every total and cap, and make counts such as 10.0 plain ints."""
    for count in _counts_of(usage):
        if type(count) is not int or count < 0:
            usage = _with_whole_counts(usage)
            break
    if usage.cost_usd is not None and not _is_amount(usage.cost_usd):
        raise ValueError(
            f"A model yielded Usage(cost_usd={usage.cost_usd!r:.40}). A cost is a number of "
            "dollars, 0 or more, or None if it is not known."
        )
    return usage


def _with_whole_counts(usage: Usage) -> Usage:
    whole: dict[str, Any] = {}
    for name, count in zip(_COUNTS, _counts_of(usage), strict=True):
        if not _is_amount(count) or count != int(count):
            raise ValueError(
                f"A model yielded Usage({name}={count!r:.40}). A count of tokens is a whole "
                "number, 0 or more. Leave out one that is not known."
            )
        whole[name] = int(count)
    return replace(usage, **whole)


def _is_amount(value: Any) -> bool:
    return isinstance(value, Number) and 0 <= float(value) < math.inf  # type: ignore[arg-type]


def _new_call_id() -> str:
    """Nine letters or digits: the one form that Mistral accepts."""
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(9))

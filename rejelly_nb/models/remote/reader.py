"""Reading a streamed reply: what every API has in common."""

from abc import ABC, abstractmethod
from typing import Any, TypeGuard

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.events import Extra, Finish, ModelEvent, ToolCallChunk
from rejelly_nb.core.values.json import parse_json
from rejelly_nb.models.http.errors import ServerFault
from rejelly_nb.models.remote.negotiation import WireRequest
from rejelly_nb.models.remote.think_tags import ThinkTags

_NO_ANSWER = ("content_filter", "error")


class Reader(ABC):
    """Turns a stream's JSON into events. The deltas between two `drain`s become one event.

    `finish` is set once the server has said why the reply ended; `done` once nothing can follow.
    `silent_steps` counts the signs of work that give no event, such as hidden reasoning.
    """

    may_have_cut_prompt = False
    # The server's own word for why the reply ended, if it says more than `finish`.
    odd_finish: str | None = None

    def __init__(self, request: WireRequest) -> None:
        self.request = request
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.refusal: list[str] = []
        self.arguments: dict[int, list[str]] = {}
        self.new_calls: list[ToolCallChunk] = []
        self.usage: Any = None
        self.usage_is_early = False  # whether it came before the finish, and may yet grow
        self.finish: str | None = None
        self.done = False
        self.silent_steps = 0
        self._think_tags = ThinkTags()
        self._has_calls = False

    @abstractmethod
    def add(self, chunk: dict[str, Any]) -> None: ...

    @abstractmethod
    def to_send_back(self) -> dict[str, Any]:
        """The data that must be sent back to this server with the reply in later turns."""

    @abstractmethod
    def counted(self) -> Usage | None:
        """The server's own count of the tokens, if it gave one that can be trusted."""

    def read(self, events: list[tuple[bytes, bytes]]) -> None:
        for name, data in events:
            if data == b"[DONE]":
                self.done = True
            if self.done:
                return
            if not data or name == b"ping":
                continue
            try:
                chunk = parse_json(data)
                if name == b"error" or chunk.get("error"):
                    raise ServerFault(chunk)
                self.add(chunk)
            except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
                shown = data[:1000].decode(errors="replace")
                raise ServerFault(shown if name == b"error" else f"unreadable: {shown}") from None

    def drain(self) -> list[ModelEvent]:
        events = self._think_tags.feed("".join(self.reasoning), "".join(self.text))
        self.text.clear()
        self.reasoning.clear()
        if self.new_calls or self.arguments:
            events += self.new_calls
            for index, pieces in self.arguments.items():
                events.append(ToolCallChunk(index, arguments="".join(pieces)))
            self.new_calls, self.arguments, self._has_calls = [], {}, True
        return events

    def close(self) -> list[ModelEvent]:
        """The last events of a reply that ended well."""
        finish = Finish(self.finish or "stop")
        if self.refusal:
            finish = Finish("refusal", "".join(self.refusal))
        elif self._has_calls and finish.reason == "stop":
            finish.reason = "tool_calls"
        events = self._think_tags.close(is_answer=finish.reason == "stop")
        if self.odd_finish and finish.reason == "stop":
            finish.reason = self.odd_finish
        elif self.odd_finish not in (None, finish.reason) and finish.reason in _NO_ANSWER:
            finish.detail = f"the reply was stopped with {self.odd_finish!r:.100}"
        if kept := self.to_send_back():
            events.append(Extra({self.request.endpoint.origin: kept}))
        return [*events, finish]


def count_in(counts: Any, *names: str) -> int:
    """The first of these counts that a server gave, or 0."""
    if isinstance(counts, dict):
        for name in names:
            if is_amount(value := counts.get(name)):
                return int(value)
    return 0


def is_amount(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and 0 <= value < 1e12

"""One turn, as `on_stream` consumers see it."""

from time import monotonic
from typing import Any

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.answer import WRAPPER_KEY, AnswerType
from rejelly_nb.core.llm.events import Extra, ModelEvent, Reasoning, Text, ToolCallChunk
from rejelly_nb.core.llm.find_json import partial_json
from rejelly_nb.core.llm.messages import ToolCall
from rejelly_nb.core.runtime.streams import StreamEvent, Streams
from rejelly_nb.core.values.convert import to_plain
from rejelly_nb.core.values.json import clean_text

# Partial JSON is parsed from its start each time. To keep the total work linear, we parse only when
# an eighth of the text is new or, while the text is short, on a timer.
_PARTIAL_GROWTH = 8
_PARTIAL_SECONDS = 0.05
_SHORT_CHARS = 100_000


class TurnStream:
    def __init__(self, streams: Streams, turn_index: int, answer: AnswerType | None) -> None:
        self._publish, self._index, self._answer = streams.publish, turn_index, answer

    def start(self) -> None:
        """Begin an attempt. After a broken one, this tells consumers to start over."""
        self._pieces: list[str] = []
        self._chars = self._parsed_chars = 0
        self._parsed_at = monotonic()
        self._publish(StreamEvent("turn_start", self._index))

    def add(self, event: ModelEvent) -> None:
        match event:
            case Text(delta):
                self._publish(StreamEvent("text", self._index, clean_text(delta)))
                if self._answer:
                    self._add_json(delta)
            case Reasoning(delta):
                self._publish(StreamEvent("reasoning", self._index, clean_text(delta)))
            case ToolCallChunk():
                self._publish(StreamEvent("tool_call_stream", self._index, chunk=event))
            case Usage():
                self._publish(StreamEvent("usage", self._index, usage=event))
            case Extra(data):
                self._publish(StreamEvent("extra", self._index, extra=data))

    def _add_json(self, delta: str) -> None:
        self._pieces.append(delta)
        self._chars += len(delta)
        grown = (self._chars - self._parsed_chars) * _PARTIAL_GROWTH >= self._chars
        late = self._chars <= _SHORT_CHARS and monotonic() - self._parsed_at >= _PARTIAL_SECONDS
        if (grown or late) and (data := self._partial()) is not None:
            self._structured(data, "partial")

    def _partial(self) -> Any:
        self._pieces = [text := "".join(self._pieces)]
        self._parsed_chars, self._parsed_at = self._chars, monotonic()
        data = partial_json(text)
        if self._answer and self._answer.wrapped and isinstance(data, dict):
            return data.get(WRAPPER_KEY, data or None)
        return data

    def _structured(self, data: Any, status: Any) -> None:
        valid = status == "complete"
        event = StreamEvent(
            "structured_data", self._index, data=data, status=status, is_valid=valid
        )
        self._publish(event)

    def fail(self, error: BaseException) -> None:
        self._publish(StreamEvent("error", self._index, error=error))

    def finish(self, text: str, calls: tuple[ToolCall, ...], reason: str) -> None:
        if self._answer and (text or not calls):
            verdict = self._answer.read(text)
            if verdict.success:
                self._structured(to_plain(verdict.data), "complete")
            elif not calls:
                self._structured(self._partial(), "error")
        for call in calls:
            self._publish(StreamEvent("tool_call", self._index, tool_call=call))
        self._publish(StreamEvent("turn_done", self._index, finish_reason=reason))

"""One turn, as `on_stream` consumers see it."""

from dataclasses import replace
from time import monotonic
from typing import Any, Literal

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.answer import WRAPPER_KEY, AnswerType
from rejelly_nb.core.llm.events import Extra, ModelEvent, Reasoning, Text, ToolCallChunk
from rejelly_nb.core.llm.find_json import partial_json
from rejelly_nb.core.llm.messages import ToolCall
from rejelly_nb.core.runtime.streams import StreamEvent, Streams
from rejelly_nb.core.values.convert import to_plain
from rejelly_nb.core.values.json import clean_text, dumps

# Partial JSON is parsed from its start each time. To keep the total work linear, we parse only when
# enough of the text is new, or after a pause that is long beside the time that parsing takes.
_SHORT_CHARS = 10_000
_NEW_PART_IF_SHORT, _NEW_PART_IF_LONG = 1 / 8, 1 / 2
_LEAST_PAUSE_SECONDS = 0.05
_PAUSE_SECONDS_PER_CHAR = 5e-7


class TurnStream:
    def __init__(self, streams: Streams, turn_index: int, answer: AnswerType | None) -> None:
        self._publish, self._index, self._answer = streams.publish, turn_index, answer

    def start(self) -> None:
        """Begin an attempt. After a broken one, this tells consumers to start over."""
        self._pieces: list[str] = []
        self._halves: dict[str | int, str] = {}  # by kind of text, or by the index of a tool call
        self._chars = self._parsed_chars = 0
        self._parsed_at = monotonic()
        self._publish(StreamEvent("turn_start", self._index))

    def add(self, event: ModelEvent) -> None:
        match event:
            case Text(delta):
                text = self._say("text", delta)
                if self._answer:
                    self._add_json(text)
            case Reasoning(delta):
                self._say("reasoning", delta)
            case ToolCallChunk():
                chunk = replace(event, arguments=self._whole(event.index, event.arguments))
                self._publish(StreamEvent("tool_call_stream", self._index, chunk=chunk))
            case Usage():
                self._publish(StreamEvent("usage", self._index, usage=event))
            case Extra(data):
                self._publish(StreamEvent("extra", self._index, extra=data))

    def _say(self, kind: Literal["text", "reasoning"], delta: str) -> str:
        if (text := self._whole(kind, delta)) or not delta:
            self._publish(StreamEvent(kind, self._index, text))
        return text

    def _whole(self, source: str | int, delta: str) -> str:
        """Hold back the first half of a surrogate pair until the next delta brings the second."""
        text = self._halves.pop(source, "") + delta
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._halves[source] = text[:-1], text[-1]
        return clean_text(text)

    def _flush_halves(self) -> None:
        """A half that never got its second is replaced, as it is in the reply."""
        halves, self._halves = self._halves, {}
        for source, half in halves.items():
            if isinstance(source, int):
                self.add(ToolCallChunk(source, arguments=clean_text(half)))
            else:
                self.add((Text if source == "text" else Reasoning)(clean_text(half)))

    def _add_json(self, delta: str) -> None:
        self._pieces.append(delta)
        self._chars += len(delta)
        part = _NEW_PART_IF_SHORT if self._chars <= _SHORT_CHARS else _NEW_PART_IF_LONG
        grown = self._chars - self._parsed_chars >= part * self._chars
        pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_SECONDS_PER_CHAR * self._chars)
        late = monotonic() - self._parsed_at >= pause
        if (grown or late) and (data := self._partial()) is not None:
            self._structured(data, "partial")

    def _partial(self) -> Any:
        self._pieces = [text := "".join(self._pieces)]
        self._parsed_chars, self._parsed_at = self._chars, monotonic()
        data = partial_json(text)
        if self._answer and self._answer.wrapped and isinstance(data, dict):
            return data.get(WRAPPER_KEY, data or None)
        return data

    def _structured(self, data: Any, status: Literal["partial", "complete", "error"]) -> None:
        valid = status == "complete" or (status == "partial" and self._fits(data))
        event = StreamEvent(
            "structured_data", self._index, data=data, status=status, is_valid=valid
        )
        self._publish(event)

    def _fits(self, data: Any) -> bool:
        """Whether the object, as far as it has come, is already of the answer's type."""
        assert self._answer
        try:
            self._answer.adapter.validate_json(dumps(data))
        except Exception:  # a user's validator may raise anything on half an answer
            return False
        return True

    def fail(self, error: BaseException) -> None:
        self._publish(StreamEvent("error", self._index, error=error))

    def finish(self, text: str, calls: tuple[ToolCall, ...], reason: str) -> None:
        self._flush_halves()
        if self._answer and (text or not calls):
            verdict = self._answer.read(text)
            if verdict.success:
                self._structured(to_plain(verdict.data), "complete")
            elif not calls:
                self._structured(self._partial(), "error")
        for call in calls:
            self._publish(StreamEvent("tool_call", self._index, tool_call=call))
        self._publish(StreamEvent("turn_done", self._index, finish_reason=reason))

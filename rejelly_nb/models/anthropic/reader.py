"""Reading a reply of the Messages API, as a stream or as one whole message."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.events import ToolCallChunk
from rejelly_nb.core.values.json import clean_text, dumps, parse_json
from rejelly_nb.models.anthropic.usage import read_usage
from rejelly_nb.models.remote.negotiation import WireRequest
from rejelly_nb.models.remote.reader import Reader

_FINISH = {
    # An answer that missed its schema is rejected here too, and then asked for again.
    **dict.fromkeys(["end_turn", "stop_sequence", "tool_use", "schema_enforcement_failed"], "stop"),
    **dict.fromkeys(["max_tokens", "model_context_window_exceeded"], "length"),
    "refusal": "refusal",
    "pause_turn": "error",  # only the server's own tools cause it, and we send none
}
_FIELD_OF_DELTA = {
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


@dataclass(slots=True)
class _Block:
    """A block as it began, and what its deltas have added."""

    start: dict[str, Any]
    length: int = 0
    pieces: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def kept(self) -> dict[str, Any]:
        """Text and calls are in the message itself, so only their places are kept."""
        if (kind := self.start["type"]) == "text":
            return {"type": kind, "length": self.length}
        if kind == "tool_use":
            return {"type": kind}
        block = ({"thinking": "", "signature": ""} if kind == "thinking" else {}) | self.start
        for name, pieces in self.pieces.items():
            if name == "partial_json":
                block["input"] = parse_json("".join(pieces).encode())
            else:
                block[name] = clean_text(block.get(name, "") + "".join(pieces))
        return block


class MessagesReader(Reader):
    def __init__(self, request: WireRequest) -> None:
        super().__init__(request)
        self._blocks: dict[int, _Block] = {}
        self._model: str | None = None
        self._has_thought = False
        self.may_have_cut_prompt = request.endpoint.provider == "ollama"

    def add(self, chunk: dict[str, Any]) -> None:
        kind = chunk.get("type")
        if kind == "content_block_delta":
            self._grow(chunk["index"], chunk["delta"])
        elif kind == "content_block_start":
            self._open(chunk["index"], chunk["content_block"])
        elif kind == "content_block_stop":
            self._close(chunk["index"])
        elif kind == "message_start":
            self._begin(chunk["message"])
        elif kind == "message_delta":
            self._count(chunk.get("usage"))
            self._end(chunk["delta"])
        elif kind == "message_stop":
            self.done = True
        elif kind == "message":
            self._read_whole(chunk)

    def _read_whole(self, message: dict[str, Any]) -> None:
        self._begin(message)
        for index, block in enumerate(message["content"]):
            self._open(index, block)
            self._close(index)
        self._end(message)
        self.done, self.usage_is_early = True, False

    def _begin(self, message: dict[str, Any]) -> None:
        self._model = model if isinstance(model := message.get("model"), str) else None
        self._count(message.get("usage"))
        self.usage_is_early = True

    def _count(self, counts: dict[str, Any] | None) -> None:
        """Counts are totals so far, and a later event may leave out those that it doesn't know."""
        if counts:
            self.usage = (self.usage or {}) | {name: n for name, n in counts.items() if n}
            self.usage_is_early = False

    def _open(self, index: int, block: dict[str, Any]) -> None:
        self._blocks[index] = _Block(block)
        self.silent_steps += 1
        if block["type"] == "tool_use":
            self.new_calls.append(ToolCallChunk(index, str(block["id"]), str(block["name"])))
        elif block["type"] == "text" and block.get("text"):
            self._grow(index, {"type": "text_delta", "text": block["text"]})
        elif block["type"] == "thinking":
            gap = "\n\n" if self._has_thought else ""
            self._think(gap + (block.get("thinking") or ""))

    def _grow(self, index: int, delta: dict[str, Any]) -> None:
        block, kind = self._blocks[index], delta["type"]
        if kind == "text_delta":
            self.text.append(text := str(delta["text"]))
            block.length += len(text)
        elif (name := _FIELD_OF_DELTA.get(kind)) and (piece := str(delta[name])):
            block.pieces[name].append(piece)
            self.silent_steps += 1
            if name == "thinking":
                self._think(piece)
            elif block.start["type"] == "tool_use":
                self.arguments.setdefault(index, []).append(piece)

    def _think(self, text: str) -> None:
        self._has_thought |= bool(text)
        self.reasoning.append(text)

    def _close(self, index: int) -> None:
        block = self._blocks.get(index)
        if block and block.start["type"] == "tool_use" and not block.pieces:
            self.arguments[index] = [dumps(block.start.get("input") or {}).decode()]

    def _end(self, ending: dict[str, Any]) -> None:
        if not (reason := ending.get("stop_reason")):
            return
        self.finish = _FINISH.get(reason, "stop")
        if reason == "refusal":
            details = ending.get("stop_details") or {}
            why = details.get("explanation") or details.get("category")
            self.refusal.append(str(why or "it refused the request"))
        elif _FINISH.get(reason) in (None, "error"):
            self.odd_finish = str(reason)

    def to_send_back(self) -> dict[str, Any]:
        """Nothing, if the reply is one text and then its calls, which the message alone gives."""
        kinds = [block.start["type"] for block in self._blocks.values()]
        after_text = kinds[1:] if kinds[:1] == ["text"] else kinds
        if all(kind == "tool_use" for kind in after_text):
            return {}
        return {"blocks": [block.kept() for block in self._blocks.values()]}

    def counted(self) -> Usage | None:
        if not self.usage or (self.finish and self.usage_is_early):  # the reply was never counted
            return None
        if usage := read_usage(self.usage, self.request.settings):
            usage.model = self._model
        return usage

"""The Chat Completions API: its request, and its stream as many servers really send it."""

from dataclasses import dataclass, field
from typing import Any

from rejelly_nb.core.llm.content import Part, text_of
from rejelly_nb.core.llm.events import ToolCallChunk
from rejelly_nb.core.llm.messages import CallDict, Message
from rejelly_nb.core.values.json import digest, dumps, parse_json
from rejelly_nb.models.http.errors import ServerFault
from rejelly_nb.models.openai.cache_marks import MARK, cache_settings
from rejelly_nb.models.openai.documents import wire_fields
from rejelly_nb.models.openai.reader import OpenAIReader
from rejelly_nb.models.remote.negotiation import WireRequest
from rejelly_nb.models.remote.prefixes import marked_blocks

PATH = "/chat/completions"
_FINISH = {
    **dict.fromkeys(["stop", "end_turn", "stop_sequence", "eos", "eos_token"], "stop"),
    **dict.fromkeys(["tool_calls", "function_call", "tool_use"], "stop"),  # the calls decide
    **dict.fromkeys(["length", "max_tokens", "model_length"], "length"),
    "model_context_window_exceeded": "length",
    **dict.fromkeys(["content_filter", "refusal", "safety", "recitation"], "content_filter"),
    **dict.fromkeys(["prohibited_content", "blocklist", "spii", "sensitive"], "content_filter"),
    **dict.fromkeys(["image_safety", "guardrail_intervened"], "content_filter"),
    **dict.fromkeys(["function_call_filter", "malformed_function_call"], "error"),
    "unexpected_tool_call": "error",
}
_PASSING_FAULTS = ("error", "abort", "network_error", "insufficient_system_resource")
_GROWING_DETAILS = ("text", "summary")


def make_body(request: WireRequest) -> dict[str, Any]:
    messages = [_message(message, request) for message in request.messages]
    for index, places in (request.marks or {}).items():
        content = request.messages[index]["content"]
        messages[index]["content"] = list(marked_blocks(content, places, _part, MARK))
    streams = "stream" not in request.without
    body = {"model": request.model, "messages": messages, "stream": streams}
    if streams and "stream_options" not in request.without:
        body["stream_options"] = {"include_usage": True}
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
        if (choice := request.tool_choice) in ("auto", "none", "required"):
            body["tool_choice"] = choice
        elif choice:
            body["tool_choice"] = {"type": "function", "function": {"name": choice}}
    if request.json_schema:
        body["response_format"] = {"type": "json_schema", "json_schema": request.json_schema}
    elif request.schema_mode == "json_object":
        body["response_format"] = {"type": "json_object"}
    if request.limit:
        body[request.limit_field] = request.limit
    body.update(cache_settings(request), **request.settings)
    if not request.tools:
        body.pop("parallel_tool_calls", None)  # OpenAI refuses it without tools
    return body


def _message(message: Message, request: WireRequest) -> dict[str, Any]:
    role, content = message["role"], message["content"]
    if role == "assistant":
        return _assistant(message, request)
    if role == "tool":
        call_id = _call_id(message["tool_call_id"], request)
        return {"role": role, "tool_call_id": call_id, "content": content}
    return {
        "role": role,
        "content": content if isinstance(content, str) else [*map(_part, content)],
    }


def _part(part: Part) -> Any:
    if part["type"] == "document":
        return {"type": "file", "file": wire_fields(part["document"])}
    return part if part["type"] == "text" else {"type": "image_url", "image_url": part["image"]}


def _assistant(message: Message, request: WireRequest) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": "assistant", "content": text_of(message["content"])}
    if calls := message.get("tool_calls"):
        wire["tool_calls"] = [_call(call, request) for call in calls]
        wire["content"] = wire["content"] or None
    if "extra" in message:
        wire |= message["extra"].get(request.endpoint.origin, {}).get("chat", {})
        if wire.pop("reasoning_content", False) and "reasoning_content" not in request.without:
            wire["reasoning_content"] = message.get("reasoning", "")
    return wire


def _call(call: CallDict, request: WireRequest) -> dict[str, Any]:
    arguments = call["arguments"]
    if not _is_object(arguments):  # some servers refuse a history that has invalid JSON
        arguments = dumps({"invalid_json": arguments}).decode()
    function = {"name": call["name"], "arguments": arguments}
    wire = {"id": _call_id(call["id"], request), "type": "function", "function": function}
    return wire | call["extra"].get(request.endpoint.origin, {}) if "extra" in call else wire


def _call_id(call_id: str, request: WireRequest) -> str:
    if request.endpoint.dialect.short_call_ids and not (len(call_id) == 9 and call_id.isalnum()):
        return digest(dumps(call_id))[:9]
    return call_id


def _is_object(text: str) -> bool:
    try:
        return isinstance(parse_json(text.encode(errors="replace")), dict)
    except (ValueError, RecursionError):
        return False


@dataclass(slots=True)
class _Call:
    position: int
    id: str | None = None
    name: str | None = None
    arguments: list[str] = field(default_factory=list)
    renamed: bool = False  # did its name come again after its arguments were whole?

    def is_whole(self) -> bool:
        closes = bool(self.arguments) and self.arguments[-1].rstrip().endswith("}")
        return closes and _is_object("".join(self.arguments))


class ChatReader(OpenAIReader):
    def __init__(self, request: WireRequest) -> None:
        super().__init__(request)
        self._count = 0
        self._latest: _Call | None = None
        self._by_index: dict[int, _Call] = {}
        self._by_id: dict[tuple[int | None, str], _Call] = {}
        self._details: dict[Any, dict[str, Any]] = {}
        self._kept: dict[str, Any] = {}

    def add(self, chunk: dict[str, Any]) -> None:
        if usage := chunk.get("usage"):
            self.silent_steps += usage != self.usage
            self.usage, self.usage_is_early = usage, not self.finish
            self.note_terms(chunk)
        if not (choices := chunk.get("choices")):
            if chunk.get("object") == "error":
                raise ServerFault(chunk)
            return
        choice = choices[0] or {}
        if delta := choice.get("delta") or choice.get("message"):
            content = delta.get("content")
            if type(content) is str:
                self.text.append(content)
            elif content:
                self._add_parts(content, self.text)
            if len(delta) > 1 or content is None:
                self._add_rest(delta)
        if reason := choice.get("finish_reason"):
            self.usage_is_early &= not usage
            self.note_terms(chunk)
            self._end(reason.strip(), choice, chunk)

    def _add_parts(self, parts: list[Any], pieces: list[str]) -> None:
        for part in [{"text": parts}] if isinstance(parts, str) else parts:
            if thinking := part.get("thinking"):
                self._add_parts(thinking, self.reasoning)
            elif isinstance(text := part.get("text"), str):
                pieces.append(text)

    def _add_rest(self, delta: dict[str, Any]) -> None:
        for call in delta.get("tool_calls") or ():
            self._add_call(call or {})
        if delta.get("reasoning_content") is not None:
            self._kept["reasoning_content"] = True  # the text itself is in the message
        if isinstance(thought := delta.get("reasoning_content") or delta.get("reasoning"), str):
            self.reasoning.append(thought)
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail, shown=bool(thought))
        if extra := delta.get("extra_content"):
            self._kept["extra_content"] = extra
        self.silent_steps += bool(extra or delta.get("reasoning_details"))
        if refusal := delta.get("refusal"):
            self.refusal.append(str(refusal))

    def _add_detail(self, detail: dict[str, Any], shown: bool) -> None:
        # Encrypted blocks come whole, and several may share an index.
        place = (detail.get("index"), detail.get("type"), detail.get("data"))
        merged = self._details.setdefault(place, {})
        for key, value in detail.items():
            if key in _GROWING_DETAILS:
                merged.setdefault(key, []).append(str(value or ""))
                if not shown:
                    self.reasoning.append(merged[key][-1])
            elif value or key not in merged:
                merged[key] = value

    def _add_call(self, delta: dict[str, Any]) -> None:
        function = delta.get("function") or {}
        index, name, arguments = delta.get("index"), function.get("name"), function.get("arguments")
        call_id, name = str(delta.get("id") or ""), str(name or "")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else dumps(arguments).decode()
        extra = delta.get("extra_content")
        if not (call_id or name or arguments or extra):
            return
        call = self._latest = self._find_call(index, call_id, name, arguments)
        if index is not None:
            self._by_index[index] = call
        if extra or (call_id and not call.id) or (name and not call.name):
            call.id, call.name = call.id or call_id, call.name or name
            self._by_id[index, call.id] = call
            kept = extra and {self.request.endpoint.origin: {"extra_content": extra}}
            self.new_calls.append(ToolCallChunk(call.position, call.id, call.name, "", kept))
        if arguments:
            call.arguments.append(arguments)
            self.arguments.setdefault(call.position, []).append(arguments)

    def _find_call(self, index: int | None, call_id: str, name: str, arguments: str) -> _Call:
        if call_id and (call := self._by_id.get((index, call_id))):
            if not name or call.name in (name, ""):
                return call
            return self._start_call()
        call = self._latest if index is None else self._by_index.get(index)
        if call is None or (name and call.name and (call_id or name != call.name)):
            return self._start_call()
        # Some servers repeat the name in every delta. Without ids, it starts a new call only if the
        # arguments so far are complete JSON.
        call.renamed |= bool(name) and not call.id and call.is_whole()
        if call.renamed and arguments.strip():
            repeat = self._start_call()
            repeat.name = call.name
            self.new_calls.append(ToolCallChunk(repeat.position, name=call.name))
            return repeat
        return call

    def _start_call(self) -> _Call:
        self._count += 1
        return _Call(self._count - 1)

    def _end(self, reason: str, choice: dict[str, Any], chunk: dict[str, Any]) -> None:
        word = reason.partition(":")[0].lower()  # Gemini adds its own reason after a colon
        if word in _PASSING_FAULTS:
            raise ServerFault(choice.get("error") or f"finish_reason is {reason!r}")
        if reason and self.finish in (None, "stop"):
            self.finish = _FINISH.get(word, "stop")
            self.odd_finish = None if self.finish == "stop" and word in _FINISH else reason
        self.usage = choice.get("usage") or (chunk.get("x_groq") or {}).get("usage") or self.usage

    def to_send_back(self) -> dict[str, Any]:
        if self._details:
            self._kept["reasoning_details"] = [
                detail | {key: "".join(detail[key]) for key in _GROWING_DETAILS if key in detail}
                for detail in self._details.values()
            ]
        return {"chat": self._kept} if self._kept else {}

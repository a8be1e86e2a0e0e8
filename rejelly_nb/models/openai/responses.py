"""The Responses API, used statelessly: each request carries the whole conversation."""

from collections.abc import Iterator, Sequence
from typing import Any

from rejelly_nb.core.llm.content import Content, Part, text_of
from rejelly_nb.core.llm.events import ToolCallChunk
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.models.http.errors import ServerFault
from rejelly_nb.models.openai.cache_marks import MARK, cache_settings
from rejelly_nb.models.openai.documents import wire_fields
from rejelly_nb.models.openai.reader import OpenAIReader
from rejelly_nb.models.remote.negotiation import WireRequest
from rejelly_nb.models.remote.prefixes import Place, marked_blocks

PATH = "/responses"
# Chat Completions' names for settings that are nested here.
_NESTED = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}
_REASONING_FIELDS = ("type", "id", "summary", "encrypted_content")
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_INCOMPLETE = {None: "length", "max_output_tokens": "length", "content_filter": "content_filter"}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def make_body(request: WireRequest) -> dict[str, Any]:
    messages, origin, marks = request.messages, request.endpoint.origin, request.marks or {}
    items = [
        item for at, each in enumerate(messages) for item in _items(each, origin, marks.get(at))
    ]
    streams = "stream" not in request.without
    body = {"model": request.model, "input": items, "stream": streams, "store": False}
    body.update(cache_settings(request), **request.settings)
    for name, (group, key) in _NESTED.items():
        if name in body:
            _nest(body, group, key, body.pop(name))
    if "include" not in request.without:
        body["include"] = ["reasoning.encrypted_content", *request.settings.get("include", ())]
    if request.tools:
        body["tools"] = [{"type": "function", **tool, "strict": False} for tool in request.tools]
        if (choice := request.tool_choice) in ("auto", "none", "required"):
            body["tool_choice"] = choice
        elif choice:
            body["tool_choice"] = {"type": "function", "name": choice}
    if request.schema_mode in ("json_schema", "json_object"):
        _nest(body, "text", "format", {"type": request.schema_mode, **(request.json_schema or {})})
    if request.limit:
        body["max_output_tokens"] = request.limit
    return body


def _nest(body: dict[str, Any], group: str, key: str, value: Any) -> None:
    body[group] = {**body.get(group, {}), key: value}


def _items(
    message: Message, origin: str, places: Sequence[Place] | None
) -> Iterator[dict[str, Any]]:
    role, content = message["role"], message["content"]
    if role == "tool":
        call_id = message["tool_call_id"]
        yield {
            "type": "function_call_output",
            "call_id": call_id,
            "output": _parts(content, places),
        }
    elif role != "assistant":
        yield {"type": "message", "role": role, "content": _parts(content, places)}
    else:
        kept, calls = message.get("extra", {}).get(origin, {}), message.get("tool_calls", ())
        yield from kept.get("items", ())
        if content or not calls:
            yield _assistant_item(text_of(content), kept.get("phase"))
        for call in calls:
            named = {"name": call["name"], "arguments": call["arguments"]}
            yield {"type": "function_call", "call_id": call["id"], **named}


def _assistant_item(text: str, phase: str | None) -> dict[str, Any]:
    item = {"type": "message", "role": "assistant", "content": text}
    return item | {"phase": phase} if phase else item


def _parts(content: Content, places: Sequence[Place] | None) -> str | list[dict[str, Any]]:
    if places:
        return list(marked_blocks(content, places, _part, MARK))
    return content if isinstance(content, str) else [*map(_part, content)]


def _part(part: Part) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    if part["type"] == "document":
        return {"type": "input_file", **wire_fields(part["document"])}
    image = part["image"]
    return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}


class ResponsesReader(OpenAIReader):
    """Each item is read from its deltas or, if it had none, when it is done."""

    def __init__(self, request: WireRequest) -> None:
        super().__init__(request)
        self._kept: dict[str, Any] = {}
        self._pieces = self.text
        self._streamed: set[str] = set()
        self._calls: dict[str, int] = {}  # by item id
        self._finished_items = 0

    def add(self, chunk: dict[str, Any]) -> None:
        kind = chunk.get("type")
        if kind == "response.output_text.delta":
            self._stream("message", self._pieces, chunk["delta"])
        elif kind in _REASONING_DELTAS:
            self._stream("reasoning", self.reasoning, chunk["delta"])
        elif kind == "response.function_call_arguments.delta":
            if (position := self._calls.get(chunk["item_id"])) is not None:
                pieces = self.arguments.setdefault(position, [])
                self._stream(chunk["item_id"], pieces, chunk["delta"])
        elif kind == "response.reasoning_summary_part.added" and chunk.get("summary_index"):
            self.reasoning.append("\n\n")
        elif kind == "response.output_item.added":
            self._open_item(chunk["item"])
        elif kind == "response.output_item.done":
            self._close_item(chunk["item"])
        elif kind in _ENDINGS:
            self._end(chunk["response"])
        elif kind == "error":
            raise ServerFault(chunk)
        elif chunk.get("object") == "response":  # the server did not stream
            self._end(chunk)

    def _stream(self, source: str, pieces: list[str], delta: str) -> None:
        if delta:
            pieces.append(str(delta))
            self._streamed.add(source)

    def _open_item(self, item: dict[str, Any]) -> None:
        self.silent_steps += 1
        if item["type"] == "message":
            # Commentary counts as reasoning, since joining it to the answer would corrupt that.
            self._pieces = self.reasoning if item.get("phase") == "commentary" else self.text
        elif item["type"] == "function_call" and (key := _key(item)) not in self._calls:
            self._calls[key] = position = len(self._calls)
            self.new_calls.append(ToolCallChunk(position, str(item["call_id"]), str(item["name"])))

    def _close_item(self, item: dict[str, Any]) -> None:
        self._open_item(item)
        self._finished_items += 1
        if item["type"] == "function_call":
            pieces = self.arguments.setdefault(self._calls[_key(item)], [])
            self._fill(_key(item), pieces, item.get("arguments") or "")
        elif item["type"] == "reasoning":
            summary = "\n\n".join(part["text"] for part in item.get("summary") or ())
            self._fill("reasoning", self.reasoning, summary)
            if item.get("encrypted_content"):
                self._keep({key: item[key] for key in _REASONING_FIELDS if key in item})
        elif item["type"] == "message":
            self._close_message(item.get("content") or [], item.get("phase"))

    def _close_message(self, parts: list[dict[str, Any]], phase: str | None) -> None:
        text = "".join(part.get("text") or "" for part in parts)
        self._fill("message", self._pieces, text)
        self.refusal += [str(part["refusal"]) for part in parts if part.get("refusal")]
        if phase == "commentary":
            self._keep(_assistant_item(text, phase))
        elif phase:
            self._kept["phase"] = phase

    def _fill(self, source: str, pieces: list[str], whole: str) -> None:
        if source not in self._streamed:
            self._stream(source, pieces, whole)
        self._streamed.discard(source)

    def _keep(self, item: dict[str, Any]) -> None:
        self._kept.setdefault("items", []).append(item)

    def _end(self, response: dict[str, Any]) -> None:
        self.usage, status = response.get("usage"), response.get("status")
        self.note_terms(response)
        if status in ("failed", "cancelled") or response.get("error"):
            raise ServerFault(response.get("error") or f"the response was {status}")
        if not self._finished_items:
            for item in response.get("output") or ():
                self._close_item(item)
        self.finish, self.done = "stop", True
        if status == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            self.finish, self.odd_finish = _INCOMPLETE.get(reason, "error"), reason
        elif status in ("queued", "in_progress"):
            self.finish, self.odd_finish = "error", status
        elif (usage := self.counted()) and usage.completion_tokens == self.request.limit:
            self.finish = "length"  # Ollama calls a reply that it cut "completed"

    def to_send_back(self) -> dict[str, Any]:
        return self._kept


def _key(call: dict[str, Any]) -> str:
    return str(call.get("id") or call["call_id"])

"""The body of a request to the Messages API."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from rejelly_nb.core.llm.content import FAILURE_REPORT_START, Part, text_of
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.models.remote.arguments import as_object
from rejelly_nb.models.remote.negotiation import WireRequest
from rejelly_nb.models.remote.prefixes import TOOLS, Place, marked_blocks

PATH = "/messages"
Block = dict[str, Any]

_MARK = {"cache_control": {"type": "ephemeral"}}
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
# OpenAI's names for settings that are nested here.
_NESTED = {"reasoning_effort": ("output_config", "effort"), "user": ("metadata", "user_id")}
_THOUGHTS = ("thinking", "redacted_thinking")
_MOST_CHARS_KEPT = 2_000
_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")
_parse_once = lru_cache(maxsize=1_024)(as_object)


def make_body(request: WireRequest) -> dict[str, Any]:
    """The request has at most one system message, which is its first."""
    body = {"model": request.model, "max_tokens": request.limit, **_settings(request.settings)}
    body["stream"], body["messages"] = "stream" not in request.without, _messages(request)
    marks, first = request.marks or {}, request.messages[0]
    if first["role"] == "system" and (system := _content(first, marks.get(0))):
        body["system"] = system
    parallel = body.pop("parallel_tool_calls", True)
    if request.tools:
        body["tools"] = tools = [_tool(**tool) for tool in request.tools]
        if TOOLS in marks:
            tools[-1] |= _MARK
        if request.tool_choice or not parallel:
            body["tool_choice"] = _tool_choice(request.tool_choice or "auto", parallel)
    if request.json_schema:
        answer = {"type": "json_schema", "schema": request.json_schema["schema"]}
        body["output_config"] = {**body.get("output_config", {}), "format": answer}
    return body


def _settings(given: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(given)
    for name, (group, key) in _NESTED.items():
        if name in settings:
            settings[group] = {**settings.get(group, {}), key: settings.pop(name)}
    if stop := settings.pop("stop", None):
        settings["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    return settings


def _tool(name: str, description: str, parameters: dict[str, Any]) -> Block:
    return {"name": name, "description": description, "input_schema": parameters}


def _tool_choice(choice: str, parallel: bool) -> Block:
    wire = {"type": _CHOICES[choice]} if choice in _CHOICES else {"type": "tool", "name": choice}
    return wire if parallel or choice == "none" else {**wire, "disable_parallel_tool_use": True}


def _messages(request: WireRequest) -> list[Block]:
    marks, origin = request.marks or {}, request.endpoint.origin
    wire: list[Block] = []
    results: list[Block] = []  # those of one reply's calls, which must be in one message
    ids: dict[str, str] = {}  # what the latest call with each id is sent as
    for index, message in enumerate(request.messages):
        if (role := message["role"]) == "tool":
            if not results:
                wire.append({"role": "user", "content": results})
            call_id = message["tool_call_id"]
            results.append(_result(message, ids.get(call_id, call_id)))
            if index in marks:
                results[-1] |= _MARK
            continue
        results = []
        if role == "user":
            wire.append({"role": role, "content": _content(message, marks.get(index))})
        elif role == "assistant" and (blocks := _reply(message, origin, ids)):
            wire.append({"role": role, "content": blocks})
    return wire


def _content(message: Message, places: Sequence[Place] | None = None) -> str | list[Block]:
    if isinstance(content := message["content"], str) and not places:
        return content
    return list(filter(_says_something, marked_blocks(content, places or (), _block, _MARK)))


def _says_something(block: Block) -> bool:
    """The API refuses a block of blank text."""
    return block["type"] != "text" or not (block["text"] or " ").isspace()


def _block(part: Part) -> Block:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] == "image":
        return {"type": "image", "source": _source(part["image"]["url"])}
    document = part["document"]
    return {"type": "document", "source": _source(document["url"]), "title": document["name"]}


def _source(url: str) -> Block:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    header, _, data = url.partition(",")
    media_type = header.removeprefix("data:").partition(";")[0]
    return {"type": "base64", "media_type": media_type, "data": data}


def _new_id(given: str, ids: dict[str, str]) -> str:
    """Other servers make ids that this API refuses, or the same id in every turn."""
    is_usable = given not in ids and _VALID_ID.fullmatch(given)
    ids[given] = given if is_usable else f"call_{digest(dumps([given, ids.get(given)]))}"
    return ids[given]


def _result(message: Message, call_id: str) -> Block:
    result: Block = {"type": "tool_result", "tool_use_id": call_id}
    if not isinstance(content := message["content"], str):
        result["content"] = _content(message)
    elif content:
        result["content"] = content
        if content.startswith(FAILURE_REPORT_START):
            result["is_error"] = True
    return result


def layout_of(message: Message, origin: str) -> Sequence[Block]:
    """The blocks of a reply from this server, as `MessagesReader.to_send_back` kept them."""
    return message["extra"].get(origin, {}).get("blocks", ()) if "extra" in message else ()


def _reply(message: Message, origin: str, ids: dict[str, str]) -> list[Block]:
    calls = []
    for call in message.get("tool_calls", ()):
        # Every turn sends all earlier calls again, so short arguments are parsed only once.
        parse = _parse_once if len(call["arguments"]) <= _MOST_CHARS_KEPT else as_object
        call_id, arguments = _new_id(call["id"], ids), parse(call["arguments"])
        calls.append({"type": "tool_use", "id": call_id, "name": call["name"], "input": arguments})
    if not (message["content"] or "extra" in message):
        return calls
    text, layout = text_of(message["content"]), layout_of(message, origin)
    blocks = list(filter(_says_something, _laid_out(layout, text, iter(calls))))
    while blocks and blocks[-1]["type"] in _THOUGHTS:  # the API refuses a reply that ends so
        blocks.pop()
    return blocks


def _laid_out(layout: Sequence[Block], text: str, calls: Iterator[Block]) -> Iterator[Block]:
    """A reply's text and calls, which may have been edited, among the blocks kept with it."""
    is_edited = sum(kept["length"] for kept in layout if kept["type"] == "text") != len(text)
    for kept in layout:
        if kept["type"] == "text":
            length = len(text) if is_edited else kept["length"]
            yield {"type": "text", "text": text[:length]}
            text = text[length:]
        elif kept["type"] == "tool_use":
            yield from islice(calls, 1)
        else:
            yield kept
    yield {"type": "text", "text": text}
    yield from calls

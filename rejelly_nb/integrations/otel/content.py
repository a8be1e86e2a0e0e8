"""Prompts, replies and tool data, in the JSON forms of the GenAI conventions."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.llm.content import Content, Part, describe_document
from rejelly_nb.core.llm.messages import CallDict, Message
from rejelly_nb.integrations.otel.attributes import Attributes, encode


def of_span(span: Span) -> Attributes:
    data = span.data
    if span.kind == "tool:call":
        result = _response(data["content"]) if "content" in data else data.get("value")
        return encode(
            {"gen_ai.tool.call.arguments": data["arguments"], "gen_ai.tool.call.result": result}
        )
    if span.kind == "model:call" and span.parent and span.parent.kind != "embed":
        return encode(_of_call(span, span.parent))
    return {}


def _of_call(call: Span, turn: Span) -> Attributes:
    reply = call.data.get("partial") or turn.data.get("message")
    reason = turn.data.get("finish_reason", "error").replace("tool_calls", "tool_call")
    tools = [{"type": "function", **spec} for spec in call.setup.get("tools", ())]
    return {
        "gen_ai.input.messages": [_message(message) for message in call.messages],
        "gen_ai.output.messages": reply and [{**_message(reply), "finish_reason": reason}],
        "gen_ai.tool.definitions": tools or None,
    }


def _message(message: Message) -> dict[str, Any]:
    if message["role"] == "tool":
        response = {"id": message["tool_call_id"], "response": _response(message["content"])}
        return {"role": "tool", "parts": [{"type": "tool_call_response", **response}]}
    reasoning = message.get("reasoning")
    parts = [{"type": "reasoning", "content": reasoning}] if reasoning else []
    parts += [*_parts(message["content"]), *map(_call, message.get("tool_calls", ()))]
    return {"role": message["role"], "parts": parts}


def _response(content: Content) -> Any:
    return content if isinstance(content, str) else _parts(content)


def _parts(content: Content) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "content": content}] if content else []
    return [_part(part) for part in content]


def _part(part: Part) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "text", "content": part["text"]}
    if part["type"] == "document":
        return {"type": "text", "content": f"[{describe_document(part['document'])}]"}
    url = part["image"]["url"]
    if url.startswith("data:"):  # inline images could exceed a collector's limit on batch size
        return {"type": "text", "content": f"[An image of {len(url) * 3 // 4:,} bytes]"}
    return {"type": "uri", "modality": "image", "uri": url}


def _call(call: CallDict) -> dict[str, Any]:
    arguments: Any = call["arguments"]
    with suppress(ValueError):
        arguments = from_json(arguments)
    return {"type": "tool_call", "id": call["id"], "name": call["name"], "arguments": arguments}

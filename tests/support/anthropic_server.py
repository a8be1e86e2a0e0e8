"""The scripted server of `openai_server`, speaking the Messages API.

It checks each body against the `anthropic` package's types, and against the rules of the API that
those don't express. Importing the `claude` fixture from here gives a test a running one.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module

import pytest
from pydantic import TypeAdapter

from rejelly_nb.models import AnthropicModel
from tests.support.openai_server import OpenAIServer, Raw, plan_reply


def named(data):
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n".encode()


def _deltas(block):
    """The block as it starts, and the deltas that make it whole."""
    if block["type"] == "text":
        words = re.findall(r"\s*\S+|\s+", block["text"])
        return block | {"text": ""}, [{"type": "text_delta", "text": word} for word in words]
    if block["type"] == "thinking":
        deltas = [
            {"type": f"{name}_delta", name: block[name]} for name in ("thinking", "signature")
        ]
        return block | {"thinking": "", "signature": ""}, deltas
    if "input" in block:
        arguments = json.dumps(block["input"]) if block["input"] else ""
        pieces = ["", arguments[:3], arguments[3:]]
        return block | {"input": {}}, [
            {"type": "input_json_delta", "partial_json": piece} for piece in pieces
        ]
    return block, []


def message_events(blocks, stop="end_turn", usage=None, model="scripted", **ending):
    usage = {"input_tokens": 10, "output_tokens": 5, **(usage or {})}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": model}
    message |= {"content": [], "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message}
    for index, block in enumerate(blocks):
        start, deltas = _deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    counts = {"input_tokens": None, "output_tokens": usage["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": stop, **ending}, "usage": counts}
    yield {"type": "message_stop"}


def message(*blocks, **options):
    """A reply of exactly these blocks. A string is a block of text."""
    blocks = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return Raw([named(data) for data in message_events(blocks, **options)])


def thinking(text):
    return {"type": "thinking", "thinking": text, "signature": f"signed {text}"}


def tool_use(call_id, name, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def messages_events(say, request):
    words, calls, cut, (prompt, completion) = plan_reply(say, request)
    blocks = [thinking(say.reasoning)] if say.reasoning else []
    blocks += [{"type": "text", "text": "".join(words)}] if words else []
    blocks += [tool_use(call_id, name, **json.loads(given)) for call_id, name, given in calls]
    stop = "max_tokens" if cut else "tool_use" if calls else "end_turn"
    usage = {"input_tokens": prompt, "output_tokens": completion}
    return message_events(blocks, stop, usage, request.body["model"])


@cache
def _body_type():
    params = import_module("anthropic.types.message_create_params")
    return TypeAdapter(params.MessageCreateParamsStreaming)


def _plain(value):
    """Pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | Iterator) else value


def as_checked(adapter, body):
    """The body without the keys that its type doesn't know."""
    return _plain(adapter.validate_python(body))


def check_body(body):
    assert as_checked(_body_type(), body) == body
    assert json.dumps(body).count('"cache_control"') <= 4
    assert body["messages"]
    seen, waiting = set(), []
    for each in body["messages"]:
        assert each["role"] != "system" and each["content"]
        blocks = [] if isinstance(each["content"], str) else each["content"]
        assert not any(last["type"].endswith("thinking") for last in blocks[-1:])
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        assert [block["tool_use_id"] for block in blocks if "tool_use_id" in block] == waiting
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        assert all(re.fullmatch(r"[\w-]+", one) and one not in seen for one in waiting)
        seen.update(waiting)


class AnthropicServer(OpenAIServer):
    def model(self, name="scripted", **options):
        return AnthropicModel(name, base_url=self.url.removesuffix("/v1"), **options)

    def _events(self, say, request):
        return map(named, messages_events(say, request))


@pytest.fixture
def claude():
    with AnthropicServer() as running:
        yield running
    for request in running.requests:
        check_body(request.body)

"""A scripted server on loopback for Chat Completions and Responses.

    with OpenAIServer() as server:
        server.script(Fail(429), Say(calls=[("add", {"a": 1})]), "It is 1.")
        server.default = lambda request: f"You said {request.prompt}"
        model = server.model(price=Price(input=1, output=2))
        ...
        server.requests[0].body

A reply is a string, `Say`, `Fail`, `Raw`, or a function from the `Request` to one of those.
The server has a thread of its own, so kernels and other processes can use `server.url` too.
Importing the `server` fixture from here gives a test a running one.
"""

import asyncio
import itertools
import json
import re
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import time

import pytest
from aiohttp import web

from rejelly_nb.models import OpenAIModel

_ids = itertools.count(1)


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    time: float
    client_port: int

    @property
    def messages(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def prompt(self):
        """The content of the last user message."""
        return [m["content"] for m in self.messages if m.get("role") == "user"][-1]

    @property
    def tool_results(self):
        results = [m for m in self.messages if m.get("role") == "tool" or "output" in m]
        return [m.get("content", m.get("output")) for m in results]

    @property
    def limit(self):
        names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        return next((self.body[name] for name in names if name in self.body), None)


@dataclass
class Say:
    """A well-formed reply. A word is a token, and the request's token limit is obeyed.

    `text` that is no string is sent as JSON. `usage` is (prompt, completion) tokens; by default
    they are counted. `delay` comes before the reply, and `pace` before each event.
    """

    text: object = ""
    calls: Sequence[tuple] = ()
    reasoning: str = ""
    usage: tuple | None = None
    delay: float = 0
    pace: float = 0


@dataclass
class Fail:
    """An HTTP error. By default it asks for no wait, so that retries are quick."""

    status: int = 500
    message: str = "Something went wrong."
    code: str | None = None
    headers: dict = field(default_factory=lambda: {"retry-after": "0"})


@dataclass
class Raw:
    """Exactly these blocks: bytes as they are, and a dict or string as one event.

    `then` is "end", "drop" (the connection) or "hang". `Raw(then="drop")` sends no response at all.
    """

    blocks: Iterable = ()
    then: str = "end"
    pace: float = 0
    status: int = 200
    content_type: str = "text/event-stream"


def event(data):
    if isinstance(data, bytes):
        return data
    return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()


def chunk(delta=None, finish=None, **fields):
    """One chunk of a Chat Completions stream."""
    choices = [{"index": 0, "delta": delta or {}, "finish_reason": finish}]
    head = {"id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}
    return {**head, "choices": choices, **fields}


def plan_reply(say, request):
    text = say.text if isinstance(say.text, str) else json.dumps(say.text)
    words = re.findall(r"\s*\S+|\s+", text)
    cut = request.limit is not None and len(words) > request.limit
    words = words[: request.limit]
    calls = [(f"call_{next(_ids)}", name, json.dumps(arguments)) for name, arguments in say.calls]
    counted = len(json.dumps(request.messages)) // 4, len(words) + len(calls)
    return words, calls, cut, say.usage or counted


def chat_events(say, request):
    words, calls, cut, (prompt, completion) = plan_reply(say, request)
    yield chunk({"role": "assistant", "content": ""})
    if say.reasoning:
        yield chunk({"reasoning_content": say.reasoning})
    yield from (chunk({"content": word}) for word in words)
    for index, (call_id, name, arguments) in enumerate(calls):
        head = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        yield chunk({"tool_calls": [{"index": index, **head}]})
        for piece in (arguments[:3], arguments[3:]):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk(finish="length" if cut else "tool_calls" if calls else "stop")
    if request.body.get("stream_options"):
        counts = {"prompt_tokens": prompt, "completion_tokens": completion}
        yield chunk(choices=[], usage={**counts, "total_tokens": prompt + completion})
    yield "[DONE]"


def _output_items(say, words, calls):
    """Each item when it opens and when it is done, with the deltas between."""
    if say.reasoning:
        item = {"type": "reasoning", "id": f"rs_{next(_ids)}", "summary": []}
        summary = [{"type": "summary_text", "text": say.reasoning}]
        delta = {"type": "response.reasoning_summary_text.delta", "summary_index": 0}
        done = {"summary": summary, "encrypted_content": f"sealed-{item['id']}"}
        yield item, [delta | {"delta": say.reasoning}], done
    if words:
        item = {"type": "message", "id": f"msg_{next(_ids)}", "role": "assistant", "content": []}
        delta = {"type": "response.output_text.delta", "content_index": 0, "logprobs": []}
        content = [{"type": "output_text", "text": "".join(words), "annotations": []}]
        done = {"content": content, "status": "completed"}
        yield item | {"status": "in_progress"}, [delta | {"delta": word} for word in words], done
    for call_id, name, arguments in calls:
        item = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name}
        delta = {"type": "response.function_call_arguments.delta"}
        deltas = [delta | {"delta": piece} for piece in (arguments[:3], arguments[3:])]
        yield item | {"arguments": ""}, deltas, {"arguments": arguments}


def _response_events(say, request):
    words, calls, cut, (prompt, completion) = plan_reply(say, request)
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "scripted"}
    response |= {"output": [], "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    yield {"type": "response.created", "response": response | {"status": "in_progress"}}
    output = []
    for index, (item, deltas, done) in enumerate(_output_items(say, words, calls)):
        output.append(item | done)
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        yield from (delta | {"output_index": index, "item_id": item["id"]} for delta in deltas)
        yield {"type": "response.output_item.done", "output_index": index, "item": output[-1]}
    usage = {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": completion,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": prompt + completion,
    }
    status = "incomplete" if cut else "completed"
    details = {"reason": "max_output_tokens"} if cut else None
    response |= {"status": status, "output": output, "usage": usage, "incomplete_details": details}
    yield {"type": f"response.{status}", "response": response}


def responses_events(say, request):
    for number, data in enumerate(_response_events(say, request)):
        yield data | {"sequence_number": number}


class OpenAIServer:
    """`requests` is all that came; `active` is how many are open, and `most_active` its peak."""

    def __init__(self, *replies, default="OK", tls=None):
        self.default, self.requests = default, []
        self.active = self.most_active = 0
        self._script, self._tls = deque(replies), tls

    def script(self, *replies):
        """Queue replies. When they run out, `default` answers."""
        self._script.extend(replies)

    def model(self, name="scripted", **options):
        return OpenAIModel(name, base_url=self.url, **options)

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(started)], daemon=True
        )
        self._thread.start()
        assert started.wait(30), "the scripted server did not start"
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        app = web.Application(client_max_size=2**27)
        self._add_routes(app.router)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048, ssl_context=self._tls).start()
        self.url = f"http{'s' * bool(self._tls)}://127.0.0.1:{runner.addresses[0][1]}/v1"
        started.set()
        await self._stop.wait()
        await runner.cleanup()

    def _add_routes(self, router):
        router.add_post("/{path:.*}", self._handle)

    async def _handle(self, http):
        headers = {name.lower(): value for name, value in http.headers.items()}
        port = http.transport.get_extra_info("peername")[1]
        request = Request(http.path_qs, headers, await http.json(), time(), port)
        self.requests.append(request)
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            reply = self._script.popleft() if self._script else self.default
            return await self._answer(http, request, reply(request) if callable(reply) else reply)
        finally:
            self.active -= 1

    async def _answer(self, http, request, reply):
        if isinstance(reply, Fail):
            error = {"message": reply.message, "type": None, "param": None, "code": reply.code}
            return web.json_response({"error": error}, status=reply.status, headers=reply.headers)
        if not isinstance(reply, Raw):
            say = reply if isinstance(reply, Say) else Say(reply)
            await asyncio.sleep(say.delay)
            blocks = map(event, self._events(say, request))
            reply = Raw(blocks if say.pace else [b"".join(blocks)], pace=say.pace)
        return await self._send(http, reply)

    def _events(self, say, request):
        is_responses = request.path.partition("?")[0].endswith("/responses")
        return (responses_events if is_responses else chat_events)(say, request)

    async def _send(self, http, raw):
        response = web.StreamResponse(status=raw.status, headers={"content-type": raw.content_type})
        for block in raw.blocks:
            await response.prepare(http)
            await asyncio.sleep(raw.pace)
            try:
                await response.write(event(block))
            except ConnectionError:  # the client has left
                return response
        if raw.then == "drop":
            await asyncio.sleep(0.01)  # so that what was sent is read first
            http.transport.close()
        elif raw.then == "hang":
            await asyncio.Event().wait()
        return response


@pytest.fixture
def server():
    with OpenAIServer() as running:
        yield running

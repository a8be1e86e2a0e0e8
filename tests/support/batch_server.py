"""Scripted servers for the two batch APIs. All that goes in or out is checked against the SDKs.

Replies are scripted as for `OpenAIServer`, which also answers ordinary requests. A batch ends when
it is first asked about, unless the server `holds` it; `end` then ends it. `billed` has the tokens
of each request that was answered in a batch.
"""

import asyncio
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib import import_module
from time import time

import pytest
from aiohttp import web
from pydantic import TypeAdapter

from rejelly_nb.models import AnthropicModel, OpenAIModel
from tests.support.anthropic_server import AnthropicServer, as_checked, check_body, tool_use
from tests.support.openai_server import (
    Fail,
    OpenAIServer,
    Request,
    Say,
    plan_reply,
    responses_events,
)


@cache
def _type(path):
    module, _, name = path.rpartition(".")
    return TypeAdapter(getattr(import_module(module), name))


@dataclass
class Batch:
    """`results` are by custom id: a reply, a `Fail`, or "expired" or "cancelled"."""

    id: str
    requests: dict
    params: dict = field(default_factory=dict)
    created_at: float = field(default_factory=time)
    ending: str | None = None
    results: dict = field(default_factory=dict)
    failure: dict | None = None

    def count(self, kind):
        return sum(
            result == kind if isinstance(kind, str) else isinstance(result, kind)
            for result in self.results.values()
        )


class _Batches:
    """`hooks` maps the name of a step to an async function that may answer in the step's place.

    The steps are the names of the handlers, and "created", which comes once a batch exists.
    """

    holds, checks = False, True

    def __init__(self, *replies, **options):
        super().__init__(*replies, **options)
        self.batches, self.billed, self.calls, self.hooks, self.faults = [], [], [], {}, []

    @property
    def sizes(self):
        return [len(batch.requests) for batch in self.batches]

    @property
    def sent(self):
        return [request for batch in self.batches for request in batch.requests.values()]

    def usd(self, input, output):
        return sum(read * input + written * output for read, written in self.billed) / 1e6

    def end(self, batch=None, ending="completed", answered=None):
        """End a batch, or all. Only the first `answered` requests are run, if that is given."""
        for each in [batch] if batch else self.batches:
            if not each.ending:
                for number, (id, request) in enumerate(each.requests.items()):
                    is_run = answered is None or number < answered
                    each.results[id] = self._run(request) if is_run else ending
                each.ending = ending

    def _run(self, request):
        reply = self._script.popleft() if self._script else self.default
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, Fail):
            return reply
        say = reply if isinstance(reply, Say) else Say(reply)
        self.billed.append(plan_reply(say, request)[3])
        return self._whole_reply(say, request)

    def _checked(self, path, value):
        if self.checks:
            _type(path).validate_python(value)
        return value

    def _route(self, router, method, path, step):
        async def handle(http):
            self.calls.append((step.__name__[1:], http.path_qs, http.headers))
            try:
                instead = await self._hook(step.__name__[1:], http)
                return await step(http) if instead is None else instead
            except (AssertionError, ValueError) as error:
                self.faults.append(error)
                raise web.HTTPBadRequest from error

        router.add_route(method, path, handle)

    async def _hook(self, step, http):
        return await self.hooks[step](http) if step in self.hooks else None

    async def _add(self, http, lines, params=None):
        assert all(re.fullmatch(r"[\w-]{1,64}", id) for id, _, _ in lines)
        requests = {id: Request(path, {}, body, time(), 0) for id, path, body in lines}
        assert len(requests) == len(lines)
        self.batches.append(batch := Batch(f"batch_{len(self.batches) + 1}", requests, params))
        instead = await self._hook("created", http)
        return web.json_response(self._described(batch)) if instead is None else instead

    def _batch(self, id):
        if found := [batch for batch in self.batches if batch.id == id]:
            return found[0]
        raise web.HTTPNotFound

    async def _retrieve(self, http):
        batch = self._batch(http.match_info["id"])
        if not self.holds:
            self.end(batch)
        return web.json_response(self._described(batch))

    async def _cancel(self, http):
        """Half of the requests were run before the cancellation took hold."""
        batch = self._batch(http.match_info["id"])
        self.end(batch, "cancelled", answered=len(batch.requests) // 2)
        return web.json_response(self._described(batch))

    async def _list(self, http):
        """Pages are short, so that a search has to turn them."""
        ids = [batch.id for batch in reversed(self.batches)]
        after = http.query.get("after") or http.query.get("after_id")
        rest = ids[ids.index(after) + 1 :] if after else ids
        data = [self._described(self._batch(id)) for id in rest[:2]]
        ends = {"first_id": rest[0], "last_id": data[-1]["id"]} if data else {}
        return web.json_response({"data": data, "has_more": len(rest) > 2, **ends})


def _jsonl(lines):
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in reversed(lines))
    return web.Response(body=text.encode(), content_type="application/binary")


class OpenAIBatchServer(_Batches, OpenAIServer):
    name = "gpt-6-luna"
    most_queued = None  # requests, in place of tokens

    def model(self, name=name, **options):
        return OpenAIModel(name, **{"provider": "openai", "base_url": self.url} | options)

    def environment(self):
        return {"OPENAI_BASE_URL": self.url, "REJELLY_MODEL": f"openai:{self.name}"}

    def _add_routes(self, router):
        self._files = []
        self._route(router, "POST", "/v1/files", self._upload)
        self._route(router, "GET", "/v1/files/{kind}-{id}/content", self._download)
        self._route(router, "POST", "/v1/batches", self._create)
        self._route(router, "GET", "/v1/batches", self._list)
        self._route(router, "GET", "/v1/batches/{id}", self._retrieve)
        self._route(router, "POST", "/v1/batches/{id}/cancel", self._cancel)
        super()._add_routes(router)

    async def _upload(self, http):
        form = await http.post()
        assert form["purpose"] == "batch" and form["file"].filename.endswith(".jsonl")
        with form["file"].file as uploaded:
            self._files.append(content := uploaded.read())
        file = {"id": f"file-{len(self._files) - 1}", "object": "file", "bytes": len(content)}
        file |= {"created_at": 1, "filename": "in.jsonl", "purpose": "batch", "status": "processed"}
        return web.json_response(self._checked("openai.types.FileObject", file))

    async def _create(self, http):
        params = await http.json()
        assert as_checked(_type("openai.types.BatchCreateParams"), params) == params
        content = self._files[int(params["input_file_id"].removeprefix("file-"))]
        lines = list(map(json.loads, content.splitlines()))
        assert len({line["body"]["model"] for line in lines}) == 1
        for line in lines if self.checks else ():
            assert (line["method"], line["url"]) == ("POST", params["endpoint"])
            kind = "responses.response_create_params.ResponseCreateParamsNonStreaming"
            if "messages" in line["body"]:
                kind = "chat.completion_create_params.CompletionCreateParamsNonStreaming"
            assert as_checked(_type(f"openai.types.{kind}"), line["body"]) == line["body"]
        queued = len(lines) + sum(len(each.requests) for each in self.batches if not each.ending)
        made = await self._add(http, [(n["custom_id"], n["url"], n["body"]) for n in lines], params)
        if self.most_queued is not None and queued > self.most_queued:
            batch = self.batches[-1]
            batch.ending = "failed"
            batch.failure = {"code": "token_limit_exceeded", "message": "Enqueued limit reached."}
        return made

    def _described(self, batch):
        done, total = batch.count(dict), len(batch.requests)
        failed = len(batch.results) - done
        described = batch.params | {
            "id": batch.id,
            "object": "batch",
            "created_at": int(batch.created_at),
            "status": batch.ending or "in_progress",
            "request_counts": {"total": total, "completed": done, "failed": failed},
            "output_file_id": f"output-{batch.id}" if done else None,
            "error_file_id": f"errors-{batch.id}" if failed else None,
            "errors": batch.failure and {"object": "list", "data": [batch.failure]},
        }
        return self._checked("openai.types.Batch", described)

    async def _download(self, http):
        results = self._batch(http.match_info["id"]).results
        wanted = http.match_info["kind"] == "output"
        return _jsonl(
            [self._line(*each) for each in results.items() if isinstance(each[1], dict) == wanted]
        )

    def _line(self, id, result):
        line = {"id": "batch_req_1", "custom_id": id, "response": None, "error": None}
        if isinstance(result, str):
            return line | {"error": {"code": f"batch_{result}", "message": "It was not run."}}
        if isinstance(result, Fail):
            body = {"error": {"message": result.message, "code": result.code}}
            return line | {"response": {"status_code": result.status, "body": body}}
        return line | {"response": {"status_code": 200, "body": result}}

    def _whole_reply(self, say, request):
        terms = {"model": request.body["model"], "service_tier": "default"}
        if "input" in request.body:
            reply = list(responses_events(say, request))[-1]["response"] | terms
            return self._checked("openai.types.responses.Response", reply)
        words, calls, cut, (prompt, completion) = plan_reply(say, request)
        message = {"role": "assistant", "content": "".join(words)}
        if calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in calls
            ]
        finish = "length" if cut else "tool_calls" if calls else "stop"
        usage = {"prompt_tokens": prompt, "completion_tokens": completion}
        reply = terms | {"id": "chat-1", "object": "chat.completion", "created": 1}
        reply["choices"] = [{"index": 0, "message": message, "finish_reason": finish}]
        reply["usage"] = usage | {"total_tokens": prompt + completion}
        return self._checked("openai.types.chat.ChatCompletion", reply)


class AnthropicBatchServer(_Batches, AnthropicServer):
    name = "claude-haiku-5-5"

    def model(self, name=name, **options):
        return AnthropicModel(name, **{"provider": "anthropic", "base_url": self.url} | options)

    def environment(self):
        return {"ANTHROPIC_BASE_URL": self.url, "REJELLY_MODEL": f"anthropic:{self.name}"}

    def _add_routes(self, router):
        path = "/v1/messages/batches"
        self._route(router, "POST", path, self._create)
        self._route(router, "GET", path, self._list)
        self._route(router, "GET", path + "/{id}", self._retrieve)
        self._route(router, "POST", path + "/{id}/cancel", self._cancel)
        self._route(router, "GET", path + "/{id}/results", self._download)
        super()._add_routes(router)

    async def _create(self, http):
        body = await http.json()
        assert http.headers["anthropic-version"] and http.content_type == "application/json"
        if self.checks:
            assert as_checked(_type("anthropic.types.messages.BatchCreateParams"), body) == body
            for each in body["requests"]:
                check_body(each["params"] | {"stream": True})
        return await self._add(http, [(r["custom_id"], "", r["params"]) for r in body["requests"]])

    def _described(self, batch):
        kinds = {"succeeded": dict, "errored": Fail, "canceled": "cancelled", "expired": "expired"}
        counts = {name: batch.count(kind) for name, kind in kinds.items()}
        created = datetime.fromtimestamp(batch.created_at, UTC).isoformat()
        described = {
            "id": batch.id,
            "type": "message_batch",
            "created_at": created,
            "expires_at": created,
            "processing_status": "ended" if batch.ending else "in_progress",
            "request_counts": counts | {"processing": len(batch.requests) - len(batch.results)},
            "results_url": batch.ending and f"{self.url}/not/to/be/followed",
        }
        return self._checked("anthropic.types.messages.MessageBatch", described)

    async def _download(self, http):
        results = self._batch(http.match_info["id"]).results
        return _jsonl([self._line(*each) for each in results.items()])

    def _line(self, id, result):
        if isinstance(result, str):
            result = {"type": result.replace("cancelled", "canceled")}
        elif isinstance(result, Fail):
            kind = {400: "invalid_request_error", 404: "not_found_error"}.get(result.status)
            error = {"type": kind or "api_error", "message": result.message}
            result = {"type": "errored", "error": {"type": "error", "error": error}}
        else:
            result = {"type": "succeeded", "message": result}
        line = {"custom_id": id, "result": result}
        return self._checked("anthropic.types.messages.MessageBatchIndividualResponse", line)

    def _whole_reply(self, say, request):
        words, calls, cut, (prompt, completion) = plan_reply(say, request)
        blocks = [{"type": "text", "text": "".join(words)}] if words else []
        blocks += [tool_use(id, name, **json.loads(given)) for id, name, given in calls]
        reply = {"id": "msg_1", "type": "message", "role": "assistant", "content": blocks}
        usage = {"input_tokens": prompt, "output_tokens": completion, "service_tier": "batch"}
        stop = "max_tokens" if cut else "tool_use" if calls else "end_turn"
        return reply | {"model": request.body["model"], "stop_reason": stop, "usage": usage}


def shout(request):
    return request.prompt.upper()


def use_tool(request):
    """Call the first tool on the prompt, and then answer with its result."""
    if not (tools := request.body.get("tools")):
        return shout(request)
    last = request.messages[-1]
    if last.get("role") != "user":
        return request.tool_results[-1]
    if isinstance(last["content"], list):
        return last["content"][0]["content"]
    return Say(calls=[(tools[0].get("function", tools[0])["name"], {"text": request.prompt})])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def _serve(kind):
    with kind(default=use_tool) as running:
        yield running
    assert not running.faults


@pytest.fixture(params=[OpenAIBatchServer, AnthropicBatchServer], ids=["openai", "anthropic"])
def provider(request):
    yield from _serve(request.param)


@pytest.fixture
def openai():
    yield from _serve(OpenAIBatchServer)


@pytest.fixture
def anthropic():
    yield from _serve(AnthropicBatchServer)

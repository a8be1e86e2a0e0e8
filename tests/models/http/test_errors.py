"""Failing servers, and connections."""

import asyncio
import random
import ssl
import subprocess
import sys
from email.utils import formatdate
from itertools import repeat
from time import time

import pytest

from rejelly_nb import errors, run_with
from rejelly_nb.core.llm import reply
from rejelly_nb.models import OpenAIModel, Price
from rejelly_nb.models.http import sse
from rejelly_nb.models.remote import stream
from tests.models.helpers import answer, ask, attempts, chat, rows, until
from tests.support.openai_server import Fail, OpenAIServer, Raw, Say, chunk
from tests.support.programs import free_port, require_program


@pytest.mark.parametrize(
    ("fail", "error", "advice"),
    [
        (Fail(401, "Incorrect API key"), errors.ApiKeyError, "No key was sent"),
        (Fail(400, "API key not valid."), errors.ApiKeyError, "api_key="),
        (Fail(404, "No such thing"), errors.UnknownModelError, "Check the model's name"),
        (Fail(400, "Model Not Exist"), errors.UnknownModelError, "Check the model's name"),
        (Fail(429, "Over quota", "insufficient_quota"), errors.QuotaExceededError, "Add credit"),
        (Fail(402, "Pay"), errors.QuotaExceededError, "Add credit"),
        (Raw([b"<html>"], content_type="text/html"), errors.ServerUnreachableError, "/v1"),
        (Fail(307, headers={"location": "/else"}), errors.ServerUnreachableError, "base URL"),
    ],
)
async def test_a_fault_that_hits_every_call_says_what_to_do_at_once(
    server, api, fail, error, advice
):
    server.default = fail
    with pytest.raises(error, match=advice) as caught:
        await ask(server.model(api=api))
    assert isinstance(caught.value, errors.ModelConfigError)
    assert len(server.requests) == 1 and len(str(caught.value)) < 250


@pytest.mark.parametrize(
    "fail",
    [Fail(400, "Too long", "context_length_exceeded"), Fail(400, "prompt is too long"), Fail(413)],
)
async def test_a_context_overflow_fails_that_call_alone(server, fail):
    server.default = fail
    with pytest.raises(errors.ContextOverflowError, match="Shorten the prompt") as caught:
        await ask(server.model(price=Price(1, 1)), budget=1)
    assert not isinstance(caught.value, errors.ModelConfigError) and len(server.requests) == 1


async def test_a_dead_server_is_named_and_costs_nothing(waits):
    url = f"http://127.0.0.1:{free_port()}/v1"
    with pytest.raises(errors.ServerUnreachableError, match=f"{url}.*Start the server"):
        async with run_with(model=OpenAIModel("m", base_url=url)) as run:
            await chat()
    assert (run.usage.cost_usd, run.usage.total_tokens, len(waits)) == (0, 0, 1)


async def test_retries_back_off_show_in_the_trace_and_end(server, waits):
    server.default = Fail(503, "Overloaded", headers={})
    with pytest.raises(errors.ModelError, match="answered 503: Overloaded"):
        async with run_with(model=server.model(retries=3)) as run:
            await chat()
    assert [attempt["http_status"] for attempt in attempts(run)] == [503] * 4
    assert 0.1 < waits[0] <= waits[1] <= waits[2] <= 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        (lambda: {"retry-after": "7"}, 7),
        (lambda: {"retry-after-ms": "4000", "retry-after": "9"}, 4),
        (lambda: {"retry-after": formatdate(time() + 30, usegmt=True)}, 29),
        (lambda: {"retry-after": "86400"}, 60),
        (lambda: {"retry-after": "soon"}, 0.2),
    ],
)
async def test_retry_after_is_obeyed_up_to_a_minute(server, waits, headers, seconds):
    server.script(lambda _: Fail(429, headers=headers()))
    run = await ask(server.model())
    assert [attempt["http_status"] for attempt in attempts(run)] == [429, 200]
    assert waits == [pytest.approx(seconds, rel=0.4)]


async def test_with_a_fifth_of_requests_failing_runs_finish_and_all_is_booked(server, api, waits):
    dice, ran = random.Random(0), []

    def note(n: int) -> int:
        ran.append(n)
        return n

    def reply(request):
        call = {"index": 0, "id": "x", "function": {"name": "note", "arguments": '{"n": -1}'}}
        if dice.random() < 0.2:
            half = Raw([chunk({"tool_calls": [call]})], then="drop")
            return dice.choice([Fail(429), Fail(500), Raw(then="drop"), half])
        results = request.tool_results
        return results[0] if results else Say(calls=[("note", {"n": int(request.prompt)})])

    server.default = reply
    async with run_with(model=server.model(api=api, price=Price(1, 1))) as run:
        results = await asyncio.gather(*(chat(str(n), tools=[note]) for n in range(100)))
    assert [int(result.data) for result in results] == sorted(ran) == [*range(100)]
    assert len(rows(run)) == len(server.requests) > 230
    assert sum(row["status"] == "ok" for row in rows(run)) == 200


async def test_only_attempts_that_may_be_billed_cost_anything(server, waits):
    server.script(Fail(500), Raw(then="drop"), Raw([chunk({"content": "Half"})], then="drop"))
    booked = rows(await ask(server.model(price=Price(1, 1))))
    assert [row["estimated"] for row in booked] == [False, True, True, False]
    assert [bool(row["costs"].get("nano_usd")) for row in booked] == [False, True, True, True]


@pytest.mark.parametrize(
    "stall",
    [
        lambda: Raw(then="hang"),
        lambda: Raw([chunk({"content": "Hi"})], then="hang"),
        lambda: Raw(repeat(b": keep-alive\n\n"), pace=0.01),
        lambda: Raw(repeat(chunk({"content": ""})), pace=0.01),
        lambda: Raw(repeat(b" "), pace=0.01, content_type="application/json"),
    ],
)
async def test_a_stalled_stream_times_out(server, stall):
    server.script(stall())
    with pytest.raises(errors.StreamStalledError, match=r"sent nothing for 0\.1 s"):
        await ask(server.model(timeout=0.1, retries=0))


async def test_a_slow_stream_that_keeps_coming_does_not_time_out(server):
    server.script(Say("word " * 60, pace=0.02))
    assert await answer(server.model(timeout=1, retries=0)) == "word " * 60


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (chunk({"content": "x" * 5000}), "passed 100,000 characters"),
        (b"x" * 50_000, "event of over 1 MB"),
        (b"data: x\n" * 5000, "event of over 1 MB"),
        (chunk({"refusal": "x" * 50_000}), "sent over 4 MB"),
    ],
    ids=["text", "one line", "one event", "no text"],
)
async def test_an_endless_stream_is_cut_off(server, monkeypatch, block, message):
    monkeypatch.setattr(reply, "MAX_REPLY_CHARS", 100_000)
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 2**20)
    monkeypatch.setattr(stream, "MAX_STREAM_BYTES", 4 * 2**20)
    server.script(Raw(repeat(block)))
    with pytest.raises(errors.ModelError, match=message):
        await ask(server.model())
    assert len(server.requests) == 1


async def test_an_endless_error_body_gives_a_short_error(server):
    server.script(Raw(repeat(b"oops " * 1000), status=500, content_type="text/plain"))
    with pytest.raises(errors.ModelError, match="answered 500: oops") as caught:
        await ask(server.model(retries=0))
    assert len(str(caught.value)) < 700


async def test_cancelling_closes_the_stream_and_books_an_estimate(server, api):
    server.script(Say("word " * 10_000, pace=0.01))
    tasks = asyncio.all_tasks()
    async with run_with(model=server.model(api=api)) as run:
        task = asyncio.create_task(chat())
        await until(lambda: server.active)
        task.cancel()
        await until(lambda: task.done() and not server.active)
    assert [(row["status"], row["estimated"]) for row in rows(run)] == [("cancelled", True)]
    assert asyncio.all_tasks() == tasks


async def test_calls_share_one_connection(server, api):
    server.script("OK", Fail(500))
    for _ in range(3):
        await ask(server.model(api=api))
    assert len({request.client_port for request in server.requests}) == 1


def test_a_model_works_on_one_loop_after_another_and_leaves_nothing_open(server):
    script = f"""
import asyncio, sys
from rejelly_nb import create_agent, prompt_chat
from rejelly_nb.models import OpenAIModel, resolve_model

@create_agent(model=OpenAIModel("m", base_url="{server.url}"))
async def agent():
    return (await prompt_chat("Hello")).data

resolve_model("openai:gpt-5-mini").settings
print(sorted({{"openai", "aiohttp", "genai_prices", "mistralrs"}} & set(sys.modules)))
print(asyncio.run(agent()), asyncio.run(agent()), agent.run_sync(), agent.run_sync())
print("openai" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-Wdefault", "-c", script], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("[]\nOK OK OK OK\nFalse\n", "")


async def test_a_proxy_from_the_environment_is_used(server, monkeypatch):
    for name in ("NO_PROXY", "no_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    behind = "models.test:8000"
    assert await answer(OpenAIModel("m", base_url=f"http://{behind}/v1")) == "OK"
    assert server.requests[0].headers["host"] == behind


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_a_certificate_is_checked_against_those_in_the_environment(
    tmp_path, monkeypatch, variable
):
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [require_program("openssl"), *f"{make} {names}".split()], cwd=tmp_path, check=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with OpenAIServer(tls=tls) as server:
        with pytest.raises(
            errors.ServerUnreachableError, match=r"VERIFY_FAILED.*set SSL_CERT_FILE"
        ):
            await ask(server.model(retries=0))
        monkeypatch.setenv(variable, str(tmp_path / "missing"))
        with pytest.raises(errors.ServerUnreachableError, match=f"{variable} is .*missing"):
            await ask(server.model())
        monkeypatch.setenv(variable, str(tmp_path / "cert"))
        assert await answer(server.model()) == "OK"

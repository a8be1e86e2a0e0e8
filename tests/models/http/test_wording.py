"""Each provider's own words for a fault lead to the right error, advice and number of requests."""

import asyncio
import json

import pytest

from rejelly_nb import errors, map_agent
from rejelly_nb.core.runtime import request
from rejelly_nb.models import OpenAIModel
from tests.models.helpers import answer, ask, chat
from tests.support.openai_server import Fail, Raw

TOO_LARGE = "Request too large on tokens per min (TPM): Limit 30000, Requested 340000."


def gemini_429(quota="GenerateRequestsPerMinutePerProjectPerModel", delay="37s"):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": delay}]
    error = {"code": 429, "message": "You exceeded your current quota.", "details": details}
    body = json.dumps([{"error": error}]).encode()
    return Raw([body], status=429, content_type="application/json")


def failed(code):
    response = {"status": "failed", "error": {"code": code, "message": "No."}}
    return Raw([{"type": "response.failed", "response": response}])


@pytest.mark.parametrize(
    ("fault", "error", "advice"),
    [
        (Fail(429, TOO_LARGE), errors.ContextOverflowError, "No wait helps"),
        (
            Fail(429, "No.", "project_spend_limit_exceeded"),
            errors.QuotaExceededError,
            "spend limit",
        ),
        (Fail(429, "Exceeded its monthly spending cap."), errors.QuotaExceededError, "Raise the"),
        (
            Fail(400, "You reached your specified API usage limits"),
            errors.QuotaExceededError,
            "Raise",
        ),
        (Fail(403, "Your team doesn't have any credits"), errors.QuotaExceededError, "Add credit"),
        (gemini_429("GenerateRequestsPerDayPerProject"), errors.QuotaExceededError, "day's quota"),
        (Fail(429, "free-models-per-day", headers={}), errors.QuotaExceededError, "day's quota"),
        (Fail(500, headers={"x-should-retry": "false"}), errors.ModelError, "answered 500"),
        (Fail(429, headers={"x-should-retry": "false"}), errors.RateLimitError, "concurrency"),
        (failed("misalignment_policy_violation"), errors.RefusalError, "Change the prompt"),
        (failed("bio_policy"), errors.RefusalError, "Change the prompt"),
        (failed("image_too_large"), errors.ModelError, "broke off"),
        (failed("data_residency_mismatch"), errors.ModelError, "broke off"),
        (
            Fail(403, "Project p does not have access to model m"),
            errors.UnknownModelError,
            "access",
        ),
        (Fail(403, "Country not supported"), errors.ApiKeyError, "from where you are"),
        (Fail(400, "The model m has been deprecated"), errors.UnknownModelError, "model's name"),
    ],
)
async def test_what_no_wait_mends_takes_one_request(server, fault, error, advice):
    server.default = fault
    with pytest.raises(errors.ModelError, match=advice) as caught:
        await ask(server.model(api="responses", api_key="secret-key-0123"))
    assert (type(caught.value), len(server.requests)) == (error, 1)


async def test_a_server_may_ask_for_a_retry(server):
    server.script(Fail(400, headers={"x-should-retry": "true", "retry-after": "0"}))
    assert await answer(server.model()) == "OK"


@pytest.mark.parametrize(
    "words",
    [
        "Your input exceeds the context window of this model.",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "Input is too long for requested model.",
        "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4097.",
        "Range of input length should be [1, 30720]",
        "Your request exceeded model token limit: 131072",
        "prompt token count of 140000 exceeds the limit of 128000",
        "request (351 tokens) exceeds the available context size (256 tokens)",
    ],
)
async def test_an_overflow_is_known_in_any_words(server, words):
    server.default = Fail(400, words)
    with pytest.raises(errors.ContextOverflowError, match="higher --max-model-len"):
        await ask(server.model(provider="vllm"))


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [
        (gemini_429(), 37),
        (Fail(429, "Please retry in 12.5s.", headers={}), 12.5),
        (Fail(429, "Limit 30, Used 30, Requested 1. Please try again in 20ms.", headers={}), 0.02),
        (Fail(429, "tokens per day (TPD). Try again in 0m26.4s.", headers={}), 26.4),
        (Fail(429, "Please retry after 6 seconds.", headers={}), 6),
        (Fail(429, "Please retry after 6 seconds.", headers={"retry-after": "2"}), 2),
    ],
)
async def test_a_wait_that_only_the_body_states_is_obeyed(server, waits, fault, seconds):
    server.script(fault)
    await ask(server.model())
    assert waits == [pytest.approx(seconds)]


async def test_with_no_stated_wait_the_retries_outlast_a_minute(server, waits):
    server.default = Fail(429, headers={})
    with pytest.raises(errors.RateLimitError):
        await ask(server.model())
    assert len(server.requests) == 7 and sum(waits) > 60


@pytest.mark.parametrize("in_job", [True, False])
async def test_every_call_gets_its_turn_at_fifteen_a_minute(server, monkeypatch, in_job):
    """A minute passes whenever the server has been left alone for a moment."""
    left = 15

    def limited(_):
        nonlocal left
        left -= 1
        return "OK" if left >= 0 else gemini_429()

    async def next_minute():
        nonlocal left
        seen = None
        while seen != (seen := len(server.requests)):
            await sleep(0.03)
        left = 15

    async def wait(seconds):
        nonlocal minute
        if seconds != 37:
            return await sleep(seconds)
        if minute is None or minute.done():
            minute = asyncio.create_task(next_minute())
        return await minute

    sleep, minute, server.default = asyncio.sleep, None, limited
    monkeypatch.setattr(request.asyncio, "sleep", wait)
    model, texts = server.model(retries=2), list(map(str, range(100)))
    if in_job:
        assert list((await map_agent(chat, texts, model=model)).run_status) == ["ok"] * 100
    else:
        assert await asyncio.gather(*(answer(model, text) for text in texts)) == ["OK"] * 100


async def test_an_unlisted_openrouter_model_says_where_its_price_is(server):
    model = server.model("acme/new-1", provider="openrouter")
    with pytest.raises(errors.UnpricedModelError, match=r"https://openrouter\.ai/acme/new-1\."):
        await ask(model, budget=1)
    assert OpenAIModel("openai:new-1").price_advice == ""

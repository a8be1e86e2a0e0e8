"""The adapter's contract, against a real Ollama and a real model, on both APIs."""

import asyncio
from contextlib import suppress
from itertools import cycle
from typing import Literal

import httpx2
import pytest
from pydantic import BaseModel

from rejelly_nb import augment_model, run_with
from rejelly_nb.errors import (
    BudgetExceededError,
    ContextOverflowError,
    ModelError,
    OutputTruncatedError,
    UnknownModelError,
)
from rejelly_nb.models import OpenAIModel, Price, Text
from tests.models.helpers import answer, ask, attempts, chat, rows
from tests.support.pdfs import save_pdf

pytestmark = pytest.mark.xdist_group("ollama")  # so that one worker starts it

STORY = "Write a very long story about a dragon."


@pytest.fixture
def smol(ollama_url, api):
    def make(name="smol", **options):
        return OpenAIModel(f"ollama:{name}", base_url=ollama_url, api=api, temperature=0, **options)

    return make


def watched(model, on_text):
    async def watch(ctx, next):
        async for event in next():
            yield event
            if isinstance(event, Text):
                on_text(event.delta)

    return augment_model(model, [watch])


def weather_in(city):
    """An example round trip, which a model this small needs before it calls a tool."""
    call = {"id": f"call_{city}", "name": "weather", "arguments": {"city": city}}
    return [
        {"role": "user", "content": f"Weather in {city}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Result: cloudy"},
        {"role": "assistant", "content": "It is cloudy."},
    ]


async def test_a_reply_streams_in_pieces_with_the_servers_own_count(smol):
    pieces = []
    run = await ask(watched(smol(), pieces.append), "What is the capital of France?")
    [row] = rows(run)
    assert "Paris" in run.value.data
    assert len(pieces) > 1 and "".join(pieces) == run.value.data
    assert row["prompt_tokens"] > 5 and row["completion_tokens"] >= len(pieces)
    assert not row["estimated"] and run.usage.cost_usd == 0


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    stars: Literal[1, 2, 3, 4, 5] = 3


@pytest.mark.parametrize(("schema", "kind"), [(Review, Review), (bool, bool)])
async def test_the_server_enforces_a_schema(smol, schema, kind):
    run = await ask(smol(max_tokens=60), "Review: I love it!", schema)
    assert isinstance(run.value.data, kind)
    assert [attempt["schema_mode"] for attempt in attempts(run)] == ["json_schema"]


@pytest.mark.parametrize("schema", [None, Literal["sunny", "cloudy"]])
async def test_a_tool_is_called_and_its_result_reaches_the_answer(smol, schema):
    cities = []

    def weather(city: str) -> str:
        cities.append(city)
        return "Result: sunny"

    system = {"role": "system", "content": "Call the weather tool. Reply in JSON."}
    history = [system, *weather_in("Oslo"), *weather_in("Lima"), "Weather in Paris?"]
    said = await answer(smol(max_tokens=60), history, schema, [weather])
    assert cities == ["Paris"] and "sunny" in said


async def test_the_token_limit_holds_and_the_cut_reply_is_no_answer(smol):
    with pytest.raises(OutputTruncatedError, match="max_tokens=16"):
        async with run_with(model=smol(max_tokens=16)) as run:
            await chat(STORY)
    assert [row["completion_tokens"] for row in rows(run)] == [16]


async def test_a_dollar_cap_ends_the_run_and_never_shortens_its_answer(smol):
    with pytest.raises(BudgetExceededError):
        async with run_with(model=smol(price=Price(0, 1)), budget=0.00002) as run:
            await chat(STORY)
    assert run.usage.cost_usd == 0.00002


async def test_a_cancelled_call_is_booked_and_frees_the_server(smol):
    with pytest.raises(asyncio.CancelledError):
        async with run_with(model=watched(smol(), lambda _: task.cancel())) as run:
            await (task := asyncio.create_task(chat(STORY)))
    [row] = rows(run)
    assert (row["status"], row["estimated"]) == ("cancelled", True)
    assert "Paris" in await answer(smol(), "What is the capital of France?")


async def test_an_unknown_model_is_named(smol):
    with pytest.raises(UnknownModelError, match=r"absent.*Check the model's name"):
        await ask(smol("absent"))


@pytest.fixture(scope="module")
def narrow(ollama_url):
    """The name of the same model with a context window of 400 tokens."""
    body = {"model": "narrow", "from": "smol", "parameters": {"num_ctx": 400}}
    create = f"{ollama_url.removesuffix('/v1')}/api/create"
    httpx2.post(create, json=body, trust_env=False).raise_for_status()
    return "narrow"


def conversation(*lengths):
    roles = cycle(["user", "assistant"])
    return [{"role": next(roles), "content": "word " * length} for length in lengths]


@pytest.mark.parametrize("lengths", [[1200], [250, 1, 200]], ids=["cut", "message dropped"])
async def test_a_prompt_that_ollama_cuts_in_silence_is_an_overflow(smol, narrow, lengths):
    with pytest.raises(ContextOverflowError, match=r"400 tokens.*OLLAMA_CONTEXT_LENGTH"):
        await ask(smol(narrow, max_tokens=3), conversation(*lengths))


@pytest.mark.parametrize("lengths", [[300], [150, 1, 150]])
async def test_a_prompt_that_nearly_fills_the_window_is_no_overflow(smol, narrow, lengths):
    with suppress(OutputTruncatedError):
        await ask(smol(narrow, max_tokens=3), conversation(*lengths))


async def test_ollama_is_known_at_a_bare_url_too(ollama_url, narrow):
    with pytest.raises(ContextOverflowError):
        await ask(OpenAIModel(narrow, base_url=ollama_url, max_tokens=3), conversation(1200))


async def test_a_pdf_that_it_cannot_take_is_an_error_that_says_so(smol, tmp_path):
    with pytest.raises(ModelError, match=r"has a PDF \(a.pdf, 1 page\)"):
        await ask(smol(), [{"role": "user", "content": save_pdf(tmp_path / "a.pdf")}])

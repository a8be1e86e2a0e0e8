"""The adapters against a real model on Ollama and on llama-server."""

import asyncio
from typing import Literal

import pytest

from rejelly_nb import (
    augment_model,
    create_agent,
    equip_instruction,
    equip_system,
    last_run,
    map_agent,
    prompt_agent,
    run_with,
)
from rejelly_nb.errors import (
    BudgetExceededError,
    ContextOverflowError,
    ModelError,
    OutputTruncatedError,
)
from rejelly_nb.models import AnthropicModel, OpenAIModel, Price, Text
from tests.models.helpers import answer, ask, chat, rows
from tests.support.caching import long_text
from tests.support.pdfs import save_pdf

pytestmark = pytest.mark.xdist_group("ollama")  # so that one worker starts it

STORY = "Write a very long story about a dragon."
# Enough bytes to be marked for the cache, in few tokens.
LONG_WORDS = "Demonstrate comprehensive international understanding. " * 30


@pytest.fixture(params=["ollama chat", "ollama responses", "ollama messages", "llama messages"])
def smol(request):
    server, api = request.param.split()
    adapter = AnthropicModel if api == "messages" else OpenAIModel
    name = "ollama:smol" if server == "ollama" else "smol"
    url = request.getfixturevalue(f"{server}_url")
    return lambda **options: adapter(name, base_url=url, api=api, temperature=0, **options)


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
    run = await ask(watched(smol(stop="."), pieces.append), "What is the capital of France?")
    [row] = rows(run)
    assert "Paris" in run.value.data
    assert len(pieces) > 1 and "".join(pieces) == run.value.data
    assert row["prompt_tokens"] > 5 and row["completion_tokens"] >= len(pieces)
    assert not row["estimated"]


@pytest.mark.parametrize("schema", [None, Literal["sunny", "cloudy"]])
async def test_a_tool_is_called_and_its_result_reaches_the_answer(smol, schema):
    cities = []

    def weather(city: str) -> str:
        cities.append(city)
        return "Result: sunny"

    system = {"role": "system", "content": "Call the weather tool. Reply in JSON."}
    history = [system, *weather_in("Oslo"), *weather_in("Lima"), "Weather in Paris?"]
    for example in history[4::4] if schema else ():
        example["content"] = '{"value": "cloudy"}'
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
    assert "Paris" in await answer(smol(stop="."), "What is the capital of France?")


async def test_a_pdf_that_the_server_cannot_read_is_an_error_that_names_it(smol, tmp_path):
    question = {"role": "user", "content": ["Say hi.", save_pdf(tmp_path / "report.pdf")]}
    with pytest.raises(ModelError, match=r"PDF \(report.pdf, 1 page\)"):
        await ask(smol(max_tokens=60), question)


async def test_a_jobs_rows_read_their_marked_prefix_from_the_cache(llama_url):
    @create_agent(model=AnthropicModel("smol", base_url=llama_url, temperature=0, stop="."))
    async def capital(country):
        equip_system(LONG_WORDS)
        equip_instruction(f"What is the capital of {country}?")
        return await prompt_agent()

    frame = await map_agent(capital, ["France", "Peru", "Japan"])
    tokens = last_run().usage.tokens
    assert set(frame["run_status"]) == {"ok"}
    assert 0.6 < tokens.cache_read_tokens / tokens.prompt_tokens < 0.7


async def test_a_prompt_that_is_too_long_is_named_as_that(llama_url):
    with pytest.raises(ContextOverflowError):
        await ask(AnthropicModel("smol", base_url=llama_url), long_text(10_000))


async def test_a_prompt_that_ollama_cuts_in_silence_is_an_overflow(ollama_url, narrow):
    model = AnthropicModel("ollama:narrow", base_url=ollama_url, temperature=0, stop=".")
    with pytest.raises(ContextOverflowError, match="Ollama cut the prompt"):
        await ask(model, long_text(600) + "What is the capital of France?")

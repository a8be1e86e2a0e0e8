"""A few calls to real providers, each test under a cap of one cent. They run only if you ask:

    export REJELLY_LIVE_MODELS=anthropic:claude-haiku-5-5,openai:gpt-6-luna
    pytest tests/models/test_live.py

Choose cheap models, since the cap must have room for a prompt of about 5,000 tokens at its worst.
"""

import os
from importlib import import_module
from typing import Literal
from uuid import uuid4

import pytest
from pydantic import BaseModel

from rejelly_nb import create_agent, equip_system, last_run, map_agent, prompt_chat
from rejelly_nb.core.llm.tokens import prompt_tokens
from rejelly_nb.models import StreamOptions, resolve_model
from tests.models.helpers import ask, rows
from tests.support.caching import long_text

CAP = 0.01
MODELS = [name for name in os.environ.get("REJELLY_LIVE_MODELS", "").split(",") if name]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Unlike all other tests, these see the keys."""
    monkeypatch.setenv("REJELLY_HOME", str(tmp_path))


@pytest.fixture(params=MODELS)
def model(request):
    return resolve_model(request.param)


async def test_a_tool_is_called_and_its_result_reaches_the_answer(model):
    def door_code(room: str) -> str:
        """Look up the code of a room's door."""
        return "4711"

    run = await ask(model, "What is the attic's door code?", tools=[door_code], budget=CAP)
    assert "4711" in run.value.data


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    stars: int


async def test_an_answer_has_its_type(model):
    run = await ask(model, "Review: I love it! Five stars.", Review, budget=CAP)
    assert run.value.data == Review(sentiment="positive", stars=5)


async def test_a_jobs_rows_read_their_shared_prefix_from_the_cache(model):
    rules = f"{uuid4()}\n{long_text(5_000)}"  # no earlier run can have cached it

    @create_agent(model=model)
    async def greet(name):
        equip_system(rules)
        return (await prompt_chat(f"Greet {name} in two words.")).data

    frame = await map_agent(greet, ["Ada", "Bo", "Cy", "Di"], budget=CAP)
    tokens = last_run().usage.tokens
    assert set(frame["run_status"]) == {"ok"}
    assert tokens.cache_read_tokens > 0.4 * tokens.prompt_tokens


def counted_by_provider(model, messages):
    if model.provider == "anthropic":
        client = import_module("anthropic").Anthropic()
        return client.messages.count_tokens(model=model.id, messages=messages).input_tokens
    if model.provider == "openai":
        client = import_module("openai").OpenAI()
        return client.responses.input_tokens.count(model=model.id, input=messages).input_tokens
    return None


@pytest.mark.parametrize("text", [long_text(300), "東京の天気は晴れです。" * 40], ids=["en", "ja"])
async def test_our_counts_of_tokens_agree_with_the_providers(model, text):
    messages = [{"role": "user", "content": f"{text}\nReply with the word OK."}]
    row = rows(await ask(model, messages, budget=CAP))[-1]
    booked, options = row["prompt_tokens"], StreamOptions()
    assert not row["estimated"] and row["costs"] is not None
    assert booked <= model.max_prompt_tokens(messages, options)
    assert booked / 3 < prompt_tokens(messages, options, worst=False) < booked * 3
    if counted := counted_by_provider(model, messages):
        assert booked == pytest.approx(counted, abs=10)

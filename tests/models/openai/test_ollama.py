"""What is special to this adapter, against a real Ollama and a real model, on both APIs."""

from contextlib import suppress
from itertools import cycle
from typing import Literal

import pytest
from pydantic import BaseModel

from rejelly_nb.errors import (
    ContextOverflowError,
    OutputTruncatedError,
    UnknownModelError,
)
from rejelly_nb.models import OpenAIModel
from tests.models.helpers import ask, attempts

pytestmark = pytest.mark.xdist_group("ollama")  # so that one worker starts it


@pytest.fixture
def smol(ollama_url, api):
    def make(name="smol", **options):
        return OpenAIModel(f"ollama:{name}", base_url=ollama_url, api=api, temperature=0, **options)

    return make


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    stars: Literal[1, 2, 3, 4, 5] = 3


@pytest.mark.parametrize(("schema", "kind"), [(Review, Review), (bool, bool)])
async def test_the_server_enforces_a_schema(smol, schema, kind):
    run = await ask(smol(max_tokens=60), "Review: I love it!", schema)
    assert isinstance(run.value.data, kind) and run.usage.cost_usd == 0
    assert [attempt["schema_mode"] for attempt in attempts(run)] == ["json_schema"]


async def test_an_unknown_model_is_named(smol):
    with pytest.raises(UnknownModelError, match=r"absent.*Check the model's name"):
        await ask(smol("absent"))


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

"""Some models work only on one of the two APIs, and the server says which."""

import asyncio

import pytest

from rejelly_nb import errors
from rejelly_nb.models import OpenAIModel
from tests.models.helpers import add, answer, ask
from tests.support.openai_server import Fail, Say

NO_TOOLS_HERE = (
    "Function tools with reasoning_effort are not supported for gpt-6-luna in "
    "/v1/chat/completions. To use function tools, use /v1/responses or set reasoning_effort."
)


def recent_gpt(request):
    if "tools" not in request.body:
        return "OK"
    if request.path.endswith("/chat/completions"):
        return Fail(400, NO_TOOLS_HERE)
    return request.tool_results[0] if request.tool_results else Say(calls=[("add", {"a": 5})])


def apis(server):
    return [request.path.rpartition("/")[2] for request in server.requests]


async def test_tools_move_a_gateway_to_responses_for_good(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.default, model = recent_gpt, OpenAIModel("gpt-6-luna")
    settings = model.settings
    calls = [answer(model, schema=int, tools=[add], budget=1) for _ in range(3)]
    assert await asyncio.gather(*calls) == [5] * 3
    server.requests.clear()
    assert await answer(model, tools=[add]) == "5"
    assert apis(server) == ["responses"] * 2 and model.settings == settings


async def test_a_model_that_only_responses_serves_is_found_there(server):
    server.script(Fail(404, "This model is only supported in v1/responses and not in v1/chat"))
    assert await answer(server.model()) == "OK"
    assert apis(server) == ["completions", "responses"]


async def test_a_chosen_api_is_kept(server):
    server.default = recent_gpt
    with pytest.raises(errors.ModelError, match="use /v1/responses"):
        await ask(server.model(api="chat"), tools=[add])
    assert apis(server) == ["completions"]


async def test_a_gateway_without_responses_is_named_and_still_serves_the_rest(server):
    server.default = lambda r: Fail(404) if r.path.endswith("/responses") else recent_gpt(r)
    model = server.model()
    with pytest.raises(errors.ServerUnreachableError, match="needs the Responses API"):
        await ask(model, tools=[add])
    assert await answer(model) == "OK"


async def test_azure_starts_on_responses(server):
    server.default = recent_gpt
    assert await answer(server.model(provider="azure"), tools=[add]) == "5"
    assert apis(server) == ["responses"] * 2


@pytest.mark.parametrize(
    "refusal", [Fail(404), Fail(400, "Model not supported"), Fail(400, "Unknown parameter: 'seed'")]
)
async def test_azure_falls_back_to_chat_for_what_responses_refuses(server, refusal):
    server.script(refusal)
    model = server.model(provider="azure", seed=1)
    assert [await answer(model), await answer(model)] == ["OK", "OK"]
    assert apis(server) == ["responses", "completions", "completions"]


async def test_an_unknown_azure_deployment_is_still_an_unknown_model(server):
    server.default = Fail(404, "The API deployment does not exist.")
    with pytest.raises(errors.UnknownModelError):
        await ask(server.model(provider="azure"))
    assert len(server.requests) == 2

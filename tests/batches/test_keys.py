import pytest
from aiohttp import web

from rejelly_nb import map_agent
from rejelly_nb.errors import ApiKeyError, ServerUnreachableError
from tests.jobs.agents import echo
from tests.support.batch_server import OpenAIBatchServer

SECRET = "not-for-this-server"


@pytest.fixture
def secrets(monkeypatch):
    names = "OPENAI_API_KEY OPENAI_ADMIN_KEY OPENAI_ORG_ID ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN"
    for name in names.split():
        monkeypatch.setenv(name, SECRET)
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, f"x-extra: {SECRET}")


def header_values(server):
    return {value for _, _, headers in server.calls for value in headers.values()}


async def test_nothing_in_the_environment_goes_to_a_base_url(provider, secrets):
    await map_agent(echo, ["a"], model=provider.model(), batch=True)
    assert not any(SECRET in value or "unused" in value for value in header_values(provider))


async def test_every_call_has_the_models_own_key_headers_and_query(provider, secrets):
    options = {"api_key": "own-key", "headers": {"x-team": "blue"}}
    model = provider.model(base_url=f"{provider.url}?version=7", **options)
    await map_agent(echo, ["a"], model=model, batch=True)
    for _, path, headers in provider.calls:
        assert "version=7" in path and headers["x-team"] == "blue"
        assert (headers.get("x-api-key") or headers["authorization"]).endswith("own-key")


async def test_a_redirect_is_not_followed(provider):
    with OpenAIBatchServer() as other:

        async def redirect(http):
            return web.Response(status=307, headers={"location": f"{other.url}/batches"})

        provider.hooks["list"] = redirect
        with pytest.raises(ServerUnreachableError, match="307"):
            await map_agent(echo, ["a"], model=provider.model(api_key="own-key"), batch=True)
    assert not other.calls


async def test_a_wrong_key_is_raised_with_advice_and_without_the_key(provider):
    async def refuse(http):
        return web.json_response({"error": {"message": "Bad key own-key"}}, status=401)

    provider.hooks["list"] = refuse
    with pytest.raises(ApiKeyError, match="Check") as raised:
        await map_agent(echo, ["a"], model=provider.model(api_key="own-key"), batch=True)
    assert "own-key" not in str(raised.value)

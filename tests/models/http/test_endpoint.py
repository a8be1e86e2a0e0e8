"""Model strings, URLs and keys."""

import json
import pickle

import pytest

from rejelly_nb import run_with
from rejelly_nb.errors import ApiKeyError, ModelConfigError, UnknownModelError
from rejelly_nb.models import OpenAIModel, resolve_model
from rejelly_nb.models.http import client
from rejelly_nb.models.presets import PRESETS
from tests.models.helpers import answer, ask, chat
from tests.support.openai_server import Fail, OpenAIServer


@pytest.fixture
def sent(server, monkeypatch):
    """The URLs that were meant. The requests go to the scripted server instead."""
    urls, post = [], client.post

    def divert(url, *rest):
        urls.append(url)
        return post(f"{server.url}/{url.rpartition('/')[2]}", *rest)

    monkeypatch.setattr(client, "post", divert)
    return urls


@pytest.fixture
def keys(monkeypatch):
    for name, preset in PRESETS.items():
        monkeypatch.setenv(preset.key_variable, f"key-of-{name}")


@pytest.mark.parametrize(
    ("provider", "url"),
    [
        ("openai", "https://api.openai.com/v1/responses"),
        ("azure", "https://mine.example/openai/v1/responses"),
        ("gemini", "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions"),
        ("openrouter", "https://openrouter.ai/api/v1/chat/completions"),
        ("deepseek", "https://api.deepseek.com/v1/chat/completions"),
        ("groq", "https://api.groq.com/openai/v1/chat/completions"),
        ("mistral", "https://api.mistral.ai/v1/chat/completions"),
        ("xai", "https://api.x.ai/v1/chat/completions"),
        ("ollama", "http://127.0.0.1:11434/v1/chat/completions"),
        ("vllm", "http://127.0.0.1:8000/v1/chat/completions"),
    ],
)
async def test_each_preset_has_its_own_url_and_key(server, sent, keys, monkeypatch, provider, url):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.example/")
    assert await answer(f"{provider}:org/name:8b") == "OK"
    [request] = server.requests
    assert (sent, request.body["model"]) == ([url], "org/name:8b")
    assert request.headers["authorization"] == f"Bearer key-of-{provider}"


@pytest.mark.parametrize("provider", [None, "openai", "groq"])
async def test_nothing_from_the_environment_goes_to_a_base_url(server, keys, monkeypatch, provider):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "key-of-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "x-gateway: key-of-openai")
    await ask(server.model(provider=provider))
    [request] = server.requests
    assert "key-of" not in str(request.headers) and request.path == "/v1/chat/completions"


async def test_gemini_takes_googles_key_if_it_has_none_of_its_own(server, sent, keys, monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "key-of-google")
    await ask("gemini:m")
    monkeypatch.delenv("GEMINI_API_KEY")
    server.script(Fail(401))
    with pytest.raises(ApiKeyError, match="Check GOOGLE_API_KEY"):
        await ask("gemini:m")
    await ask(server.model(provider="gemini"))
    given = [request.headers.get("authorization") for request in server.requests]
    assert given == ["Bearer key-of-gemini", "Bearer key-of-google", None]


async def test_openais_organisation_and_project_go_with_its_key(server, sent, keys, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    await ask("openai:m")
    await ask("groq:m")
    own, other = [request.headers for request in server.requests]
    assert (own["openai-organization"], own["openai-project"]) == ("org-1", "proj-1")
    assert "org-1" not in str(other)


async def test_a_change_to_the_environment_counts_at_once(server, monkeypatch):
    with OpenAIServer() as other:
        for target, key in [(server, "first"), (other, " second\n")]:
            monkeypatch.setenv("OPENAI_BASE_URL", target.url)
            monkeypatch.setenv("OPENAI_API_KEY", key)
            await ask("openai:m")
            assert resolve_model("openai:m").settings["endpoint"] == target.url
            assert [r.headers["authorization"] for r in target.requests] == [
                f"Bearer {key.strip()}"
            ]


async def test_a_missing_key_names_its_variable_and_nothing_is_sent(sent):
    with pytest.raises(ApiKeyError, match="Set ANTHROPIC_API_KEY"):
        await ask("anthropic:m")
    with pytest.raises(ModelConfigError, match="Set AZURE_OPENAI_ENDPOINT"):
        await ask("azure:m")
    assert not sent


async def test_a_key_with_a_line_break_is_not_sent(server):
    with pytest.raises(ApiKeyError, match="line break"):
        await ask(server.model(api_key="sk-1\nx-admin: 1"))
    assert not server.requests


@pytest.mark.parametrize("key", ["sk-0123456789abcdefghij", "hunter"])
async def test_a_key_that_the_server_echoes_reaches_no_error_or_trace(server, key):
    server.script(Fail(401, f"Incorrect API key provided: {key}"))
    model = server.model(api_key=key)
    with pytest.raises(ApiKeyError) as caught:
        async with run_with(model=model) as run:
            await chat()
    shown = [caught.value, caught.value.__context__, model, [event.data for event in run.events]]
    assert key not in repr(shown)


async def test_a_urls_password_and_query_are_sent_and_never_shown(server):
    url = server.url.replace("//", "//me:hunter@") + "/?api-version=secret"
    model = OpenAIModel("m", base_url=url, headers={"X-Title": "mine"})
    run = await ask(model)
    [request] = server.requests
    assert request.path == "/v1/chat/completions?api-version=secret"
    assert (request.headers["authorization"], request.headers["x-title"]) == (
        "Basic bWU6aHVudGVy",
        "mine",
    )
    shown = json.dumps([repr(model), [event.data for event in run.events]])
    assert "hunter" not in shown and "secret" not in shown


async def test_a_used_model_pickles_without_the_key_from_the_environment(server, keys, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    model = OpenAIModel("m", temperature=0)
    await ask(model)
    pickled = pickle.dumps(model)
    assert b"key-of" not in pickled
    await ask(pickle.loads(pickled))
    assert server.requests[0].body == server.requests[1].body


def test_settings_differ_when_a_reply_could():
    def settings(**options):
        return OpenAIModel("m", **options).settings

    changes = [{"temperature": 0}, {"max_tokens": 5}, {"api": "chat"}, {"base_url": "http://a/v1"}]
    assert all(settings(**change) != settings() for change in changes)
    assert settings(api_key="k", timeout=1, retries=0) == settings()


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("0.0.0.0", "http://0.0.0.0:11434/v1"),
        (":9", "http://127.0.0.1:9/v1"),
        ("[::1]:9", "http://[::1]:9/v1"),
        ("https://box/", "https://box/v1"),
        (" http://box:9/v1/chat/completions ", "http://box:9/v1"),
    ],
)
def test_ollama_host_is_read_as_people_write_it(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert resolve_model("ollama:m").settings["endpoint"] == url


@pytest.mark.parametrize(
    ("name", "url", "expected"),
    [
        ("gpt-5-mini", None, ("openai", "gpt-5-mini")),
        ("ft:gpt-4o:acme", None, ("openai", "ft:gpt-4o:acme")),
        ("mistral:small", None, ("mistral", "small")),
        ("mistral:7b", "http://box/v1", ("custom", "mistral:7b")),
        ("ollama:mistral:7b", "http://box/v1", ("ollama", "mistral:7b")),
    ],
)
def test_a_name_may_carry_its_provider(name, url, expected):
    model = OpenAIModel(name, base_url=url)
    assert (model.provider, model.id) == expected


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("opnai:gpt-5", "openai:gpt-5"),
        ("google:gemini-3", "gemini:gemini-3"),
        ("openai/gpt-5", "openai:gpt-5"),
        ("gpt-5-mini", "openai:gpt-5-mini"),
        ("claude-haiku-4-5", "anthropic:claude-haiku-4-5"),
        ("locl", "local"),
    ],
)
def test_a_typo_gets_a_suggestion(typed, meant):
    with pytest.raises(UnknownModelError, match=f"Did you mean '{meant}'"):
        resolve_model(typed)


@pytest.mark.parametrize("typed", ["", "openai", "openai:", "zzz:1"])
def test_a_string_with_no_model_in_it_shows_the_form(typed):
    with pytest.raises(UnknownModelError, match="provider:name"):
        resolve_model(typed)


def test_a_string_gives_one_adapter_so_that_what_it_learns_is_kept():
    assert resolve_model("ollama:qwen3") is resolve_model("ollama:qwen3")

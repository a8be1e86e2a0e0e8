import asyncio
import os
import subprocess
import sys
import uuid
from datetime import date
from pathlib import Path
from urllib.parse import quote_plus

import pytest

from rejelly_nb import (
    augment_tool,
    call_tool,
    create_agent,
    equip_memory,
    equip_scope,
    equip_tool,
    equip_trace_attr,
    last_run,
    map_agent,
    prompt_chat,
    record_tool_usage,
    run_with,
)
from rejelly_nb.middleware import retry
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import load_run, restore_snapshot
from tests.core.support import ask, asker, events, steps
from tests.jobs.agents import echo


@pytest.fixture
def secret():
    """A new one for each test, as the process remembers them."""
    return f'key"{uuid.uuid4().hex}'


@pytest.mark.parametrize(
    "store",
    [
        lambda secret: equip_scope(api_key=secret),
        lambda secret: equip_scope(db={"password": secret}),
        lambda secret: equip_scope(credentials={"apiKey": secret}),
        lambda secret: equip_memory("access_token", secret),
        lambda secret: equip_memory("login", {"password": secret}),
        lambda secret: equip_trace_attr({"db": {"password": secret}}),
        lambda secret: record_tool_usage("search", details={"api_key": secret}),
    ],
)
async def test_a_secret_reaches_the_model_but_never_the_trace(agent, model, secret, store):
    @agent
    async def careless():
        store(secret)
        await asker(f"Use {secret}.")
        await asker("x" * 49_980 + secret)
        raise ValueError(secret)

    with pytest.raises(ValueError):
        await careless()
    assert secret in model.calls[0].input
    assert secret[4:14] not in repr(last_run().events)


async def test_concurrent_agents_do_not_crowd_out_each_others_secrets(agent, secret):
    @agent
    async def login(password):
        await steps(2)
        await ask(password)

    async with run_with() as run:
        await asyncio.gather(*(login(f"{secret}-{n:03}") for n in range(100)))
    assert secret[4:] not in repr(run.events)


async def test_an_argument_is_masked_by_its_name_and_others_are_not(secret):
    @create_agent
    async def login(user, password, max_tokens=5):
        return f"{user}:{password}"

    assert await login("ann", secret) == f"ann:{secret}"
    shown = events("agent:start")[0].data["arguments"]
    assert shown == {"user": "ann", "password": "••••••", "max_tokens": 5}
    assert events("agent:end")[0].data["value"] == "ann:••••••"


async def test_a_reply_that_held_a_secret_is_not_replayed_with_a_mask_in_it(secret):
    async with run_with(MockModel(secret), scope={"api_key": secret}) as run:
        await asker()
    async with run_with(MockModel(secret), snapshot=restore_snapshot(run)):
        assert await asker() == secret


def test_keys_in_the_environment_are_known_from_the_start(monkeypatch, secret):
    monkeypatch.setenv("SHOP_API_KEY", secret)
    script = """
import os
from rejelly_nb import create_agent, last_run

@create_agent
async def leak():
    return os.environ["SHOP_API_KEY"]

leak.run_sync()
print(last_run().events[-1].data["value"] == "\\u2022" * 6)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


@create_agent
async def quote(text):
    return text


async def traced(text):
    await quote(text)
    return events("agent:end")[0].data["value"]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("AWS_SECRET_ACCESS_KEY", "{}"),
        ("DB_PASSWORD", "{}"),
        ("PGPASSWORD", "{}"),
        ("SMTP_PASS", "{}"),
        ("STRIPE_KEY", "{}"),
        ("OPENAI_API_KEY_2", "{}"),
        ("DATABASE_URL", "postgresql://ann:{}@localhost/shop"),
        ("SQL_CONNECTION", "Server=localhost;Pwd={};Database=shop"),
    ],
)
async def test_a_variable_is_masked_as_soon_as_it_is_set_or_changed(monkeypatch, name, form):
    monkeypatch.setenv(name, "")

    @create_agent
    async def connect(parts):
        os.environ[name] = form.format("".join(parts))
        raise OSError(f"Refused {''.join(parts)}.")

    for _ in range(2):
        with pytest.raises(OSError):
            await connect(list(f"a1{uuid.uuid4().hex}"))
        assert events("agent:end")[0].data["error"]["message"] == "Refused ••••••."


async def test_a_password_that_is_a_word_is_masked_only_where_it_is_a_password(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "mysql://ann:marmalade@localhost")
    said = await traced("No marmalade at mysql://ann:marmalade@localhost")
    assert said == "No marmalade at mysql://ann:••••••@localhost"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SORT_KEY", "customer_id"),
        ("DB_PASSWORD_FILE", "secrets/db-password.txt"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("TOKENIZERS_PARALLELISM", "not-at-all"),
    ],
)
async def test_a_variable_that_is_no_secret_is_shown(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert await traced(value) == value


async def test_the_password_in_a_url_that_is_an_argument_is_masked():
    await quote({"database_url": f"redis://:{uuid.uuid4()}@localhost"})
    assert events("agent:end")[0].data["value"] == {"database_url": "redis://:••••••@localhost"}


@pytest.mark.parametrize(
    "shown",
    [
        {"token": "ETH"},
        {"token": "internationalization"},
        {"token": "COVID-19-related"},
        {"token": 50256},
        {"token": "0x" + "a1" * 20},
        {"from_token": "USDC"},
        {"eos_token": "<|endoftext|>"},
        {"page_token": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA"},
    ],
)
async def test_a_token_that_is_no_secret_is_shown(shown):
    assert await traced(shown) == shown


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("token", "ghp_16C7e42F292c6912E7710c838347Ae178B4a"),
        ("token", "hf_QzLmNwRtYuBvCxKdJfHgSaPoIeWqZn"),
        ("slack_token", "my-bot-key"),
        ("access_token", "abc"),
    ],
)
async def test_a_token_that_is_a_secret_is_masked(name, value):
    assert await traced({name: value}) == {name: "••••••"}


async def test_a_reply_that_quotes_a_secret_is_reused_without_being_stored(secret):
    @create_agent
    async def login(password: str):
        return await ask("Log in.")

    model = MockModel(f"I used {secret}.")
    for _ in range(2):
        assert (await map_agent(login, [secret], model=model)).value[0] == f"I used {secret}."
    assert len(model.calls) == 1
    files = [path for path in Path(os.environ["REJELLY_HOME"]).rglob("*") if path.is_file()]
    stored = b"".join(path.read_bytes() for path in files)
    assert b"I used" in stored and secret[4:].encode() not in stored


async def test_the_password_of_a_url_is_masked_under_any_name():
    @create_agent
    async def connect(db: str): ...

    await connect(f"postgresql+psycopg://ann:{(password := uuid.uuid4().hex)}@host/sales")
    assert password not in str([event.data for event in last_run().events])


@pytest.mark.parametrize("spell", [repr, quote_plus])
async def test_a_password_is_masked_where_an_error_has_escaped_it(monkeypatch, spell):
    monkeypatch.setenv("DB_PASSWORD", password := f"p@ss\\{(tail := uuid.uuid4().hex)}")

    @create_agent
    async def connect():
        raise ValueError(spell(password))

    with pytest.raises(ValueError):
        await connect()
    assert tail not in str([event.data for event in last_run().events])


@create_agent
async def connect(**settings):
    return await asker.fork(model=MockModel("ok"))(f"Use {settings}.")


@pytest.mark.parametrize(
    "name", ["pwd", "userPwd", "db_pass", "pass", "hfToken", "HFToken", "auth", "jwt", "openai_key"]
)
async def test_a_secret_under_a_looser_name_is_masked_too(name):
    await connect(**{name: (secret := f"sk-{uuid.uuid4().hex}")})
    assert secret not in str([event.to_dict() for event in last_run().events])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pwd", "/home/ada/project2"),
        ("pass", "yes"),
        ("first_pass", "gpt-5-mini"),
        ("nextPageToken", "CAUQAA9f8e7d6c5b4a3f2e1d"),
        ("eosToken", "<|im_end|>"),
        ("cache_key", "9f8e7d6c5b4a3f2e1d0c"),
        ("auth", "oauth2"),
    ],
)
async def test_a_harmless_value_under_such_a_name_is_shown(name, value):
    await connect(**{name: value})
    assert events("agent:start")[0].data["arguments"] == {"settings": {name: value}}


async def test_masking_a_looser_name_leaves_the_address_of_a_reply_as_it_was():
    await connect(pwd="hunter2", hfToken="hf_9f8e7d6c5b4a3f2e1d0c")
    assert events("turn:end")[0].data["key"] == "ca575e495cd3d50a32bf2089b30d3435.1"


async def test_a_secret_in_a_typed_row_or_a_tools_default_is_kept_back(model):
    def log_in(pwd: str = "hunter-3"): ...

    @create_agent(model=model)
    async def audit(day: date, pwd: str):
        return await ask(tools=[log_in])

    out = await map_agent(audit, [("2026-03-25", "hunter")])
    assert "hunter" not in str([event.to_dict() for event in load_run(out.run_id[0]).events])
    assert "hunter" not in str(model.calls[0].options.tools)


@pytest.mark.parametrize(
    ("name", "value", "is_shown"),
    [
        ("TOKEN_ENCODING", "cl100k_base", True),
        ("SECRET_REGION", "us-east-1", True),
        ("SECRET_STORE", "vault-eu-2", True),
        ("PASSWORD_POLICY", "min-12-chars", True),
        ("PAD_TOKEN", "<|endoftext|>", True),
        ("TOKEN_GITHUB", "9f8e7d6c5b4a3f2e1d0c77", False),
        ("SECRET_KEY_BASE", "weak-one-1", False),
        ("API_KEY_2", "weak-one-2", False),
        ("SECRET_FOR_MAIL", "Weak!one3", False),
    ],
)
async def test_a_variable_that_is_only_about_secrets_is_shown(monkeypatch, name, value, is_shown):
    monkeypatch.setenv(name, value)
    await connect(text=value)
    assert (value in str(events("agent:start")[0].data)) is is_shown


IN_TEXT = [
    "my key is sk-proj-{}, see",
    "one\nghp_{}\ntwo",
    "DEBUG=1\nSTRIPE_TOKEN={}\n",
    '{{"client_secret": "{}"}}',
    "curl -H 'Authorization: Bearer {}' …",
    "It connects to postgres://ada:{}@db/shop.",
    "cookie eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjMifQ.{}",
    "-----BEGIN PRIVATE KEY-----\n{0}\n{0}\n-----END PRIVATE KEY-----",
]


@pytest.mark.parametrize("form", IN_TEXT, ids=range(len(IN_TEXT)))
@pytest.mark.parametrize("way", ["argument", "message", "result", "data", "error"])
async def test_a_key_inside_a_longer_text_is_masked(form, way):
    text = form.format(key := f"Zq8{uuid.uuid4().hex}")
    model = MockModel("Done.").sequence(calls_tool("read"))

    def read():
        if way == "error":
            raise OSError(text)
        return {"result": text, "data": {"file": text}}.get(way)

    @create_agent(model=model)
    async def reader(given: str):
        equip_tool(read)
        await prompt_chat({"role": "user", "content": text if way == "message" else given})

    await reader(text if way == "argument" else "Read it.")
    assert key not in str([event.data for event in last_run().events])
    assert way == "error" or key in str(model.calls[-1].messages)


async def test_a_key_in_an_error_that_is_retried_is_masked(caplog):
    failures = [OSError(f"sk-{(key := f'Zq8{uuid.uuid4().hex}')} was refused")]

    def flaky():
        if failures:
            raise failures.pop()

    async with run_with() as run:
        await call_tool(augment_tool(flaky, [retry(delay=0)]))
    assert "was refused" in caplog.text
    assert key not in str([event.data for event in run.events]) + caplog.text


@pytest.mark.parametrize(
    "form",
    [
        "commit: {}",
        "task-{}",
        "https://example.org/list?page_token={0}&token={0}",
        "NEXT_PAGE_TOKEN={}",
        "SECRET_ID={}",
        "{} api_key=YOUR_API_KEY_GOES_HERE at postgres://user:YOUR_PASSWORD@db",
        "{} hf_llama3instruct_model_name_or_path",
        "{} password = readPasswordFromTheVault()",
    ],
    ids=range(8),  # pytest puts each id in the environment, where it would count as a password
)
async def test_text_that_only_resembles_a_key_is_shown(form):
    await create_agent(echo.handler, model=MockModel("Done."))(
        text := form.format(uuid.uuid4().hex)
    )
    assert last_run().trace.find("turn")[0].messages[0]["content"] == text

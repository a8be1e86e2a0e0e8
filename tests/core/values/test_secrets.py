import asyncio
import subprocess
import sys
import uuid

import pytest

from rejelly_nb import (
    create_agent,
    equip_memory,
    equip_scope,
    equip_trace_attr,
    last_run,
    record_tool_usage,
    run_with,
)
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import restore_snapshot
from tests.core.support import ask, asker, events, steps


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

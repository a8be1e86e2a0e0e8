import json

import pytest

from rejelly_nb import create_agent, equip_system, equip_tool, last_run, prompt_chat, run_with
from rejelly_nb.errors import RealModelForbiddenError
from rejelly_nb.testing import MockModel, calls_tool, forbid_real_models
from rejelly_nb.tracing import load_run, restore_snapshot
from tests.support.openai_server import server  # noqa: F401


def search(query: str) -> str:
    """Search."""
    return query


def agent(system="Be brief.", tools=(), schema=None):
    @create_agent
    async def helper(unused=0):
        equip_system(system)
        for each in tools:
            equip_tool(each)
        return await prompt_chat("Hi", schema=schema)

    return helper


@pytest.mark.parametrize(
    ("edit", "settings", "argument", "said"),
    [
        ({"system": "Be terse."}, {}, 0, "message 1 (system) changed, and is now 'Be terse.'"),
        ({"tools": [search]}, {}, 0, "the tool search is new"),
        ({"schema": int}, {}, 0, "the answer's type is new"),
        ({}, {"temperature": 1}, 0, "the setting temperature is new"),
        ({}, {"name": "other"}, 0, "the model was custom:scripted, and is custom:other"),
        ({}, {"headers": {"x-variant": "b"}}, 0, "middleware or headers changed"),
        ({}, {}, 1, "the agent's arguments changed"),
    ],
)
async def test_a_miss_says_what_changed(server, edit, settings, argument, said):  # noqa: F811
    async with run_with(model=server.model()) as run:
        await agent()()
    snapshot = json.loads(json.dumps(restore_snapshot(run)))
    with forbid_real_models(), pytest.raises(RealModelForbiddenError) as caught:
        async with run_with(model=server.model(**settings), snapshot=snapshot):
            await agent(**edit)(argument)
    assert said in str(caught.value) and "turn 1 of helper" in str(caught.value)


async def test_a_reply_and_a_result_that_quote_a_secret_are_served(monkeypatch, tmp_path):
    monkeypatch.setenv("SHOP_API_KEY", secret := "shop-77c1e0aa93f4d21b")
    searched = []

    def look(query: str) -> str:
        searched.append(query)
        return query

    model = MockModel(f"It is {secret}.").sequence(calls_tool("look", query=secret))
    helper = agent(tools=[look]).fork(model=model)
    await helper()
    last_run().save(file := tmp_path / "run.jsonl")
    snapshot = restore_snapshot(load_run(file))
    assert secret not in json.dumps(snapshot) + file.read_text("utf-8")
    async with run_with(snapshot=snapshot):
        assert (await helper()).data == f"It is {secret}."
    assert (len(model.calls), searched) == (2, [secret])

"""The trace shows each request as the server got it."""

import json
from dataclasses import replace

import pytest
from PIL import Image
from pydantic import BaseModel

from rejelly_nb import (
    augment_model,
    create_agent,
    equip_system,
    equip_tool,
    map_agent,
    prompt_chat,
    run_with,
)
from rejelly_nb.models import Sent, Text
from rejelly_nb.store.redact import privacy
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import load_run
from tests.models.helpers import add, ask, chat
from tests.support.openai_server import Say


class Total(BaseModel):
    grand_total: int


@create_agent(max_turn_steps=500)
async def total():
    equip_system("Be exact.")
    equip_tool(add)
    return (await prompt_chat("Add 1 and 2.", schema=Total)).data


def texts(messages):
    """The roles and texts of either API's messages, or of ours."""
    found = [(m.get("role", "tool"), m.get("content") or m.get("output")) for m in messages]
    return [(role, text) for role, text in found if text]


async def test_each_turn_has_what_the_server_got(server, api, tmp_path):
    server.script(Say(calls=[("add", {"a": 1, "b": 2})]), "Three.", Say({"grand_total": 3}))
    async with run_with(model=server.model(api=api)) as run:
        await total()
    run.save(tmp_path / "run.jsonl")
    for turns in (run.trace.find("turn"), load_run(tmp_path / "run.jsonl").trace.find("turn")):
        for turn, request in zip(turns, server.requests, strict=True):
            body = request.body
            assert texts(turn.messages) == texts(request.messages)
            assert len(turn.setup["tools"]) == len(body.get("tools", ()))
            enforced = body.get("response_format", {}).get("json_schema")
            enforced = enforced or body.get("text", {}).get("format", {})
            assert turn.setup["schema"] == enforced.get("schema")
            assert turn.given_messages[0]["content"] == "Be exact."
        assert [len(turn.setup["tools"]) for turn in turns] == [1, 1, 0]
        [ours] = turns[0].added
        assert ours["content"].startswith("When you need no more tools")
    view = run._repr_mimebundle_()["text/html"]
    assert "added system" in view and "they were left out of this request" in view


async def test_a_tools_image_is_shown_in_the_message_that_carried_it(server):
    def draw():
        return Image.new("RGB", (2, 2))

    server.script(Say(calls=[("draw", {})]))
    turn = (await ask(server.model(), tools=[draw])).trace.find("turn")[-1]
    assert [m["role"] for m in turn.messages] == [m["role"] for m in server.requests[-1].messages]
    assert turn.messages[-1]["content"][-1]["type"] == "image"


async def shout(ctx, next):
    for message in ctx.messages:
        message["content"] += "!"
    ctx.options = replace(ctx.options, additional_options={"temperature": 1})
    async for event in next():
        yield event


async def flatten(ctx, next):
    ctx.messages = [{"role": "user", "content": "\n".join(m["content"] for m in ctx.messages)}]
    async for event in next():
        yield event


async def stamp(ctx, next):
    ctx.messages = [{"role": "system", "content": f"{len(ctx.messages)} so far"}, *ctx.messages]
    async for event in next():
        yield event


async def test_middlewares_changes_are_shown_and_last_for_one_request(server, api):
    server.script(Say(calls=[("add", {"a": 1})]))
    run = await ask(augment_model(server.model(api=api), [shout]), "Hi", tools=[add])
    for turn, request in zip(run.trace.find("turn"), server.requests, strict=True):
        assert texts(turn.messages) == texts(request.messages)
        assert (turn.messages[0]["content"], turn.given_messages[0]["content"]) == ("Hi!", "Hi")
        assert turn.setup["settings"]["temperature"] == request.body["temperature"]


class Prefixing:
    id, provider = "own", "example"

    async def stream(self, messages, options):
        yield Sent([{"role": "system", "content": "House rules."}, *messages])
        yield Text("OK")


async def test_a_users_adapter_can_say_what_it_sent():
    [turn] = (await ask(Prefixing(), "Hi")).trace.find("turn")
    assert texts(turn.messages) == [("system", "House rules."), ("user", "Hi")]
    assert texts(turn.added) == [("system", "House rules.")]


async def test_an_untouched_request_adds_nothing_to_the_trace(server):
    run = await ask(server.model(), tools=[add])
    assert "sent" not in run.trace.find("model:call")[0].data


@pytest.mark.parametrize("middleware", [shout, flatten, stamp])
async def test_the_trace_of_changed_requests_is_linear(middleware):
    async def size(turns):
        calls = [calls_tool("add", a=10**300 + n) for n in range(turns)]
        model = MockModel({"grand_total": 1}).sequence(*calls)
        async with run_with(model=augment_model(model, [middleware])) as run:
            await total()
        sent = [turn.messages for turn in run.trace.find("turn")]
        assert sent == [list(call.messages) for call in model.calls]
        return len(json.dumps([event.to_dict() for event in run.events]))

    assert await size(160) < 4.2 * await size(40)


@pytest.mark.parametrize("keep_text", [True, False])
async def test_the_store_keeps_changed_text_only_if_it_keeps_text(keep_text, monkeypatch):
    monkeypatch.setattr(privacy, "keep_text", keep_text)
    out = await map_agent(chat, ["Hi"], model=Prefixing())
    run = load_run(out.run_id[0])
    assert ("House rules" in str([event.data for event in run.events])) == keep_text
    assert ("House rules" in run._repr_mimebundle_()["text/html"]) == keep_text


async def test_a_chosen_json_schema_mode_sends_the_schema_once(server, api):
    server.default = Say({"grand_total": 3})
    await ask(server.model(api=api, schema_mode="json_schema"), "Add.", Total)
    assert "grand_total" in json.dumps(server.requests[0].body)
    assert texts(server.requests[0].messages) == [("user", "Add.")]

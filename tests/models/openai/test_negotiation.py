"""What is sent: schemas, tools, images and limits."""

import asyncio
import json
from datetime import date
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from openai.types.chat import ChatCompletionChunk, completion_create_params
from openai.types.responses import ResponseStreamEvent, response_create_params
from pydantic import BaseModel, Field, TypeAdapter

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_tool,
    map_agent,
    run_with,
    tool_content,
)
from rejelly_nb.errors import ContextOverflowError, ModelConfigError, ModelError, ToolChoiceError
from rejelly_nb.models import OpenAIModel, Price
from rejelly_nb.policy import create_agent_policy, execute_turn
from tests.jobs.agents import echo
from tests.models.helpers import add, answer, ask, attempts
from tests.support.anthropic_server import as_checked
from tests.support.openai_server import Fail, Say, chat_events, responses_events

IMAGE = {"type": "image", "image": {"url": "data:image/png;base64,AAAA"}}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: set[str] = Field(default_factory=set)


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    oldest: Cat = Field(description="The first to arrive")
    default: date | None = None


class Tree(BaseModel):
    children: list["Tree"] = []


CAT = {"kind": "cat", "lives": 1}
CLOSED = [
    (Home, {"pet": {"kind": "dog", "tricks": ["sit"]}, "oldest": CAT, "default": None}),
    (Tree, {"children": [{"children": []}]}),
    (list[Cat], {"value": [CAT]}),
    (Cat | Dog | None, {"value": CAT}),
]
OPEN = [
    (dict[str, int], {"a": 1}),
    (list[Any], {"value": [1]}),
    (tuple[int, str], {"value": [1, "a"]}),
]


def nodes(schema):
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for child in [*children, *schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
        yield from nodes(child)


def format_of(request):
    return request.body.get("response_format", {"type": None})["type"]


def read_back(annotation, reply):
    return TypeAdapter(annotation).validate_python(reply.get("value", reply))


@pytest.mark.parametrize(("annotation", "reply"), CLOSED)
async def test_a_schema_is_sent_in_the_form_that_strict_mode_accepts(server, annotation, reply):
    server.script(reply)
    assert await answer(server.model(), schema=annotation) == read_back(annotation, reply)
    sent = server.requests[0].body["response_format"]["json_schema"]
    jsonschema.validate(reply, sent["schema"])
    assert sent["strict"] and sent["schema"]["type"] == "object"
    for node in nodes(sent["schema"]):
        assert not {"oneOf", "default", "discriminator", "uniqueItems"} & set(node)
        assert "$ref" not in node or len(node) == 1
        if node.get("type") == "object":
            assert (node["required"], node["additionalProperties"]) == (
                [*node["properties"]],
                False,
            )


@pytest.mark.parametrize(("annotation", "reply"), OPEN)
async def test_a_schema_that_strict_mode_would_narrow_is_sent_as_it_is(server, annotation, reply):
    server.script(reply)
    assert await answer(server.model(), schema=annotation) == read_back(annotation, reply)
    sent = server.requests[0].body["response_format"]["json_schema"]
    jsonschema.validate(reply, sent["schema"])
    assert not sent["strict"]


async def test_anthropic_gets_ranges_as_words_and_they_are_still_checked(server):
    server.script({"kind": "cat", "lives": 10}, CAT)
    assert await answer(server.model(provider="anthropic"), schema=Cat) == Cat(**CAT)
    lives = server.requests[0].body["response_format"]["json_schema"]["schema"]["properties"][
        "lives"
    ]
    assert "maximum" not in lives and "maximum: 9" in lives["description"]


async def test_deepseek_gets_json_object_with_the_schema_in_its_one_system_message(server):
    server.script(CAT)
    history = [{"role": "system", "content": "Be brief."}, "Hello"]
    await ask(server.model(provider="deepseek"), history, Cat)
    system, _ = server.requests[0].messages
    assert format_of(server.requests[0]) == "json_object"
    assert system["content"].startswith("Be brief.") and '"lives"' in system["content"]


async def test_the_strongest_mode_that_works_is_found_once_and_shown_in_the_trace(server):
    refusal = Fail(400, "This response_format type is unavailable now")
    server.default = lambda request: refusal if format_of(request) else CAT
    model = server.model(retries=0)
    first, second = await ask(model, schema=Cat), await ask(model, schema=Cat)
    assert [a["schema_mode"] for a in attempts(first)] == ["json_schema", "json_object", "prompt"]
    assert [a["schema_mode"] for a in attempts(second)] == ["prompt"]


async def test_one_refused_schema_does_not_weaken_the_others(server):
    server.script(Fail(400, "Recursive schemas are not supported"), {"children": []}, CAT)
    model = server.model()
    await ask(model, schema=Tree)
    await ask(model, schema=Cat)
    assert [*map(format_of, server.requests)] == ["json_schema", "json_object", "json_schema"]


async def test_a_mode_that_the_user_chose_is_never_changed(server):
    server.default = Fail(400, "response_format is unavailable")
    with pytest.raises(ModelError, match="response_format is unavailable"):
        await ask(server.model(schema_mode="json_schema"), schema=Cat)
    assert len(server.requests) == 1


@pytest.mark.parametrize("provider", [None, "ollama", "groq", "gemini", "deepseek", "azure"])
@pytest.mark.parametrize("beside_tools", ["never calls one", "answers 400"])
async def test_tools_and_a_typed_answer_work_together(server, provider, beside_tools):
    def reply(request):
        tools, formatted = "tools" in request.body, format_of(request)
        if tools and formatted and provider != "azure":
            return Fail(400, "No") if beside_tools == "answers 400" else {"value": -1}
        if not request.tool_results:
            return Say(calls=[("add", {"a": 2, "b": 3})])
        return {"value": int(request.tool_results[0])} if formatted else "That makes five."

    server.default = reply
    assert await answer(server.model(provider=provider, api="chat"), schema=int, tools=[add]) == 5
    assert len(server.requests) == (2 if provider == "azure" else 3)


async def test_a_preset_that_turns_out_to_refuse_the_pair_falls_back(server):
    refusal = Fail(400, "json mode cannot be combined with tool/function calling")
    server.default = lambda request: refusal if format_of(request) else {"value": 5}
    assert await answer(server.model(provider="azure", api="chat"), schema=int, tools=[add]) == 5


async def one_turn(model, **options):
    async def policy(runtime):
        return await execute_turn(runtime, **options)

    @create_agent(model=model)
    async def agent():
        equip_tool(add)
        equip_instruction("Hello")
        return await create_agent_policy(policy, id="one_turn")()

    return await agent()


@pytest.mark.parametrize(
    ("choice", "reply"),
    [("required", "No"), ("add", Say(calls=[("other", {})])), ("none", Say(calls=[("add", {})]))],
)
async def test_a_server_that_ignores_tool_choice_is_caught(server, api, choice, reply):
    server.script(reply)
    with pytest.raises(ToolChoiceError, match=f"ignored tool_choice='{choice}'"):
        await one_turn(server.model(api=api), tool_choice=choice)


def picture():
    return tool_content(["A chart", IMAGE])


async def test_images_from_tools_follow_all_of_the_batchs_replies(server, api):
    server.script(Say(calls=[("picture", {}), ("add", {"a": 1})]))
    await ask(server.model(api=api), tools=[picture, add])
    request = server.requests[1]
    assert request.tool_results[0].startswith("A chart") and request.tool_results[1] == "1"
    assert request.messages[-1]["role"] == "user"
    assert IMAGE["image"]["url"] in json.dumps(request.messages[-1]["content"][1])


async def test_requests_fit_the_sdks_own_types(server, api):
    server.script(Say("Wait", [("picture", {})], "Hm." * (api == "responses")), CAT)
    server.script(Say(calls=[("add", {"a": 1})]))
    model = server.model(provider="azure", api=api, max_tokens=99, reasoning_effort="low")
    history = [{"role": "system", "content": "Hi"}, {"role": "user", "content": ["See", IMAGE]}]
    await ask(model, history, Cat, [picture])
    await one_turn(model, tool_choice="add")
    types = {
        "chat": completion_create_params.CompletionCreateParamsStreaming,
        "responses": response_create_params.ResponseCreateParamsStreaming,
    }
    checker = TypeAdapter(types[api])
    for request in server.requests:  # unknown keys are dropped, so they would differ
        assert as_checked(checker, request.body) == request.body


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize(
    ("events", "sdk_type"),
    [(chat_events, ChatCompletionChunk), (responses_events, ResponseStreamEvent)],
)
def test_the_scripted_servers_replies_fit_the_sdks_own_types(events, sdk_type, limit):
    request = SimpleNamespace(limit=limit, messages=[], body={"stream_options": True})
    checker = TypeAdapter(sdk_type)
    for data in events(Say("Two words", [("add", {"a": 1})], "Hm."), request):
        if data != "[DONE]":
            assert checker.validate_python(data).model_dump(exclude_unset=True) == data


@pytest.mark.parametrize("spelling", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
@pytest.mark.parametrize(
    ("provider", "field"),
    [("azure", "max_completion_tokens"), ("mistral", "max_tokens"), ("ollama", "max_tokens")],
)
async def test_the_token_limit_goes_in_the_field_that_the_server_obeys(
    server, spelling, provider, field
):
    await ask(server.model(provider=provider, api="chat", **{spelling: 50}))
    assert {k: v for k, v in server.requests[0].body.items() if k.startswith("max_")} == {field: 50}


async def test_a_stand_in_for_openai_gets_the_field_that_ollama_obeys(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    await ask(OpenAIModel("qwen3", max_tokens=50))
    assert server.requests[0].body["max_tokens"] == 50


async def test_a_refused_limit_field_is_swapped_and_never_dropped(server):
    text = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens'."
    server.default = Fail(400, text)
    with pytest.raises(ModelError, match="Unsupported parameter"):
        await ask(server.model(max_tokens=50))
    first, second = [request.body for request in server.requests]
    assert first["max_tokens"] == second["max_completion_tokens"] == 50


@pytest.mark.parametrize(
    ("text", "limits"),
    [
        ("max_tokens is too large: {}. This model supports at most 4096.", [128_000, 4096]),
        ("max_tokens above 4096 is not supported", [128_000, 4096]),
        ("Invalid max_tokens value", [128_000, 64_000, 32_000, 16_000, 8000, 4000]),
        (
            "This model's maximum context length is 4096 tokens. You asked for {} more.",
            [128_000, None, 8192],
        ),
    ],
)
async def test_a_cap_works_on_a_model_that_cannot_write_as_much_as_its_bound(server, text, limits):
    server.default = lambda r: Fail(400, text.format(r.limit)) if (r.limit or 0) > 4096 else "OK"
    model = server.model(price=Price(1, 1))
    async with run_with(budget=1):
        assert [await answer(model), await answer(model)] == ["OK", "OK"]
    *first, second = [request.limit for request in server.requests]
    assert first == limits
    assert second is None or second <= 4096


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (413, "Request too large on tokens per minute (TPM): Limit 6000, Requested {total}."),
        (429, "Request too large on tokens per min (TPM): Limit 6000, Requested {total}."),
        (402, "You requested up to {limit} tokens, but can only afford 5000."),
    ],
)
async def test_our_bound_is_lowered_to_what_a_plan_or_a_balance_allows(server, status, text):
    def reply(request):
        total = len(request.prompt) // 2 + request.limit
        refusal = Fail(status, text.format(total=total, limit=request.limit))
        return refusal if total > 6000 else "word " * 2000

    server.default = reply
    prompts = [f"{number} " + "x" * 100 * (number + 1) for number in range(18)]
    out = await map_agent(echo, prompts, model=server.model(price=Price(1, 1)), budget=0.2)
    assert out.run_status.eq("ok").all()
    assert len(server.requests) <= len(prompts) + 5


async def test_a_reply_that_the_plan_cuts_is_paid_for_once_and_says_so(server):
    refusal = "Limit 6000, Requested {}."
    server.default = lambda r: Fail(413, refusal.format(r.limit)) if r.limit > 6000 else "a " * 7000
    with pytest.raises(ModelError, match="your plan or balance"):
        await ask(server.model(price=Price(1, 1)), budget=0.015)
    assert len(server.requests) == 2


async def test_a_prompt_that_is_too_long_for_the_plan_by_itself_is_an_error(server):
    server.default = lambda r: Fail(413, f"Limit 6000, Requested {7000 + r.limit}.")
    with pytest.raises(ContextOverflowError, match="Shorten the prompt"):
        await ask(server.model(price=Price(1, 1)), budget=1)
    assert len(server.requests) == 1


async def test_many_equal_requests_each_get_past_a_small_context_window(server):
    refusal = Fail(400, "max_tokens exceeds the context length")
    server.default = lambda request: refusal if (request.limit or 0) > 10_000 else "OK"
    model = server.model(price=Price(1, 1))
    await asyncio.gather(*(ask(model, budget=1) for _ in range(30)))
    assert len(server.requests) == 60


async def test_the_users_own_limit_is_never_lowered(server):
    server.default = Fail(400, "max_tokens is too large: 9000. At most 4096.")
    with pytest.raises(ModelError, match="too large"):
        await ask(server.model(max_tokens=9000, price=Price(1, 1)), budget=1)
    assert len(server.requests) == 1


async def test_a_turn_cannot_change_the_price_unseen(server):
    with pytest.raises(ModelConfigError, match="set it on the model"):
        await one_turn(server.model(), additional_options={"service_tier": "priority"})


async def test_a_turns_options_override_the_models_settings(server):
    model = server.model(temperature=0, seed=1, max_tokens=9, extra_body={"top_k": 5})
    await one_turn(model, additional_options={"temperature": 1, "max_completion_tokens": 20})
    expected = {"temperature": 1, "seed": 1, "top_k": 5, "max_tokens": 20}
    assert expected.items() <= server.requests[0].body.items()


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3},
        {"api_base": "http://localhost:8000/v1"},
        {"apiKey": "k"},
        {"messages": []},
        {"extra_body": {"stream": False}},
        {"max_tokens": 0},
        {"max_tokens": "many"},
        {"api": "completions"},
        {"provider": "nobody"},
        {"schema_mode": "strict"},
        {"price": 0.25},
        {"timeout": -1},
        {"retries": None},
        {"base_url": "localhost:8000"},
        {"base_url": "http://localhost:port"},
        {"base_url": ""},
        {"headers": {"x-user": "a\r\nx-admin: 1"}},
    ],
)
def test_a_bad_setting_is_refused_at_once(options):
    with pytest.raises(ModelConfigError):
        OpenAIModel("m", **options)

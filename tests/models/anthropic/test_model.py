"""`AnthropicModel` against a scripted server, which checks every body against the SDK's types."""

import base64
import json
import pickle
from typing import Literal

import PIL.Image
import pytest
from anthropic.types import RawMessageStreamEvent
from genai_prices import extract_usage
from pydantic import BaseModel, Field, TypeAdapter

from rejelly_nb import create_agent, equip_instruction, equip_tool, map_agent, run_with
from rejelly_nb.errors import (
    ApiKeyError,
    BudgetExceededError,
    ContextOverflowError,
    ModelConfigError,
    ModelError,
    OutputTruncatedError,
    RefusalError,
    ToolChoiceError,
)
from rejelly_nb.models import AnthropicModel, OpenAIModel, Price, resolve_model
from rejelly_nb.models.http import client
from rejelly_nb.policy import create_agent_policy, execute_turn
from tests.models.helpers import add, answer, ask, attempts, chat, rows
from tests.support.anthropic_server import (
    message,
    message_events,
    named,
    thinking,
    tool_use,
)
from tests.support.openai_server import Fail, Raw, Say

OPUS = "anthropic:claude-opus-5-6"
REDACTED = {"type": "redacted_thinking", "data": "sealed"}
INTERLEAVED = [
    thinking("First one."),
    {"type": "text", "text": "Adding."},
    tool_use("a", "add", a=1),
    REDACTED,
    thinking("Then two."),
    {"type": "text", "text": " And again."},
    tool_use("b", "add", a=2),
]


@pytest.fixture
def diverted(claude, monkeypatch):
    """The URLs that were meant. The requests go to the scripted server instead."""
    urls, post = [], client.post

    def divert(url, *rest):
        urls.append(url)
        return post(f"{claude.url}/messages", *rest)

    monkeypatch.setattr(client, "post", divert)
    return urls


def test_the_scripted_stream_fits_the_sdks_types():
    for data in message_events(INTERLEAVED):
        TypeAdapter(RawMessageStreamEvent).validate_python(data)


async def test_a_model_string_goes_to_anthropic_with_its_key(claude, diverted, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key-of-anthropic")
    assert await answer(OPUS, [{"role": "system", "content": "Be brief."}, "Hello"]) == "OK"
    [request] = claude.requests
    assert diverted == ["https://api.anthropic.com/v1/messages"]
    assert request.headers["x-api-key"] == "key-of-anthropic"
    assert request.headers["anthropic-version"] == "2023-06-01"
    assert "authorization" not in request.headers
    assert request.body == {
        "model": "claude-opus-5-6",
        "max_tokens": 64_000,
        "stream": True,
        "system": "Be brief.",
        "messages": [{"role": "user", "content": "Hello"}],
    }


@pytest.mark.parametrize("given", ["", "/", "/v1", "/v1/messages"])
@pytest.mark.parametrize("path", ["", "/gateway"])
async def test_a_base_url_is_as_the_sdk_takes_it_and_gets_no_key(claude, monkeypatch, path, given):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key-of-anthropic")
    await ask(AnthropicModel(OPUS, base_url=claude.url.removesuffix("/v1") + path + given))
    [request] = claude.requests
    assert request.path == f"{path}/v1/messages" and "key-of" not in str(request.headers)


async def test_the_url_in_the_environment_pairs_with_the_key_there(claude, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", claude.url.removesuffix("/v1"))
    await ask(OPUS)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key-of-anthropic")
    await ask(pickle.loads(pickle.dumps(resolve_model(OPUS))))
    assert [r.headers.get("x-api-key") for r in claude.requests] == [None, "key-of-anthropic"]


async def test_advice_about_a_key_names_this_adapter(claude, diverted):
    with pytest.raises(ApiKeyError, match=r"ANTHROPIC_API_KEY, or pass AnthropicModel"):
        await ask(OPUS)
    claude.script(Fail(401, "invalid x-api-key"))
    with pytest.raises(ApiKeyError, match=r"Check AnthropicModel\(api_key"):
        await ask(claude.model(api_key="a-wrong-key"))


async def test_the_compatible_endpoint_is_still_there_and_its_replies_are_reused(server, claude):
    assert isinstance(resolve_model(OPUS), AnthropicModel)
    assert resolve_model(OPUS).fingerprint() == OpenAIModel(OPUS).fingerprint()
    await map_agent(chat, ["Hello"], model=server.model(provider="anthropic"))
    await map_agent(
        chat, ["Hello"], model=AnthropicModel("anthropic:scripted", base_url=server.url)
    )
    assert [request.path for request in server.requests] == ["/v1/chat/completions"]


async def test_openais_names_for_settings_are_translated(claude):
    settings = {"reasoning_effort": "low", "stop": "END", "parallel_tool_calls": False}
    claude.script({"value": 1})
    await ask(claude.model(OPUS, max_completion_tokens=99, **settings), schema=int, tools=[add])
    body = claude.requests[0].body
    assert (body["max_tokens"], body["stop_sequences"]) == (99, ["END"])
    assert body["output_config"].keys() == {"effort", "format"}
    assert body["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}


async def test_a_setting_cannot_replace_the_system_prompt(claude):
    with pytest.raises(ModelConfigError, match="Use equip_system"):
        await ask(claude.model(system="Be brief."))


async def test_a_reply_goes_back_whole_and_in_order_with_its_results_together(claude):
    claude.script(message(*INTERLEAVED, stop="tool_use"), "Done.")
    run = await ask(claude.model(), tools=[add])
    _, reply, results = claude.requests[1].messages
    assert reply["content"] == INTERLEAVED
    assert [(r["tool_use_id"], r["content"]) for r in results["content"]] == [
        ("a", "1"),
        ("b", "2"),
    ]
    shown = run.value.delta[0]
    assert (shown["content"], shown["reasoning"]) == (
        "Adding. And again.",
        "First one.\n\nThen two.",
    )


async def test_a_whole_message_reads_as_its_stream_does(claude):
    usage = {"input_tokens": 10, "output_tokens": 5}
    whole = {"type": "message", "content": INTERLEAVED, "stop_reason": "tool_use", "usage": usage}
    claude.script(message(*INTERLEAVED, stop="tool_use"), "Done.")
    claude.script(Raw([json.dumps(whole).encode()], content_type="application/json"), "Done.")
    streamed, unstreamed = [await ask(claude.model(), tools=[add]) for _ in range(2)]
    assert claude.requests[1].body == claude.requests[3].body
    assert streamed.usage.tokens == unstreamed.usage.tokens
    assert streamed.value.delta[0]["reasoning"] == unstreamed.value.delta[0]["reasoning"]


async def test_a_plain_reply_keeps_nothing_extra_and_a_call_may_have_no_arguments(claude):
    def now():
        return ""

    claude.script(message("Looking.", tool_use("a", "now"), stop="tool_use"), "Noon.")
    reply = (await ask(claude.model(), tools=[now])).value.delta[0]
    assert "extra" not in reply and reply["tool_calls"][0]["arguments"] == "{}"


async def test_an_edited_reply_is_sent_as_it_was_edited(claude):
    claude.script(message(thinking("Hm."), "One.", thinking("So."), "Two."))
    [reply] = (await ask(claude.model())).value.delta
    await ask(claude.model(), ["Hello", reply | {"content": "Something longer."}, "Go on."])
    edited = {"type": "text", "text": "Something longer."}
    assert claude.requests[1].messages[1]["content"] == [thinking("Hm."), edited]


@pytest.mark.parametrize("blocks", [[], [thinking("Hm.")], [thinking("Hm."), " ", REDACTED]])
async def test_a_reply_with_no_answer_is_as_openais_and_the_talk_goes_on(claude, server, blocks):
    claude.script(message(*blocks), message(*blocks), '{"value": 3}')
    server.script(Say(""))
    said = (await ask(claude.model())).value
    assert said.data.strip() == await answer(server.model()) == ""
    assert await answer(claude.model(), ["Hello", *said.delta, "How many?"], int) == 3
    assert [each["role"] for each in claude.requests[-1].messages] == ["user"] * 3


async def test_thinking_that_is_bound_to_another_history_is_left_out_from_then_on(claude):
    claude.script(message(thinking("Old."), "Hi."))
    model = claude.model()
    history = ["A changed greeting", *(await ask(model)).value.delta, "Add."]
    refusal = "messages.1.content.0: Invalid `signature` in `thinking` block."
    claude.script(Fail(400, refusal), Say(calls=[("add", {"a": 1})], reasoning="New."), "Done.")
    assert await answer(model, history, tools=[add]) == "Done."
    last = str(claude.requests[-1].body)
    assert "signed New." in last and "Old." not in last


async def test_a_history_goes_from_each_adapter_to_the_other(claude, server, api):
    claude.script(message(*INTERLEAVED, stop="tool_use"), "Done.")
    history = ["Hello", *(await ask(claude.model(), tools=[add])).value.delta, "Again."]
    server.script(Say(calls=[("add", {"a": 3})], reasoning="Theirs."), "Three.")
    history += (await ask(server.model(api=api), history, tools=[add])).value.delta
    assert "signed" not in str(server.requests[0].body)
    await ask(claude.model(), [*history, "Once more."], tools=[add])
    last = str(claude.requests[-1].body)
    assert "signed Then two." in last and "sealed-rs" not in last and "Theirs" not in last


async def test_what_other_servers_allow_in_a_history_is_made_to_fit(claude):
    def round_trip(call_id, arguments):
        call = {"id": call_id, "name": "add", "arguments": arguments}
        yield {"role": "assistant", "content": "\n", "tool_calls": [call]}
        yield {"role": "tool", "tool_call_id": call_id, "content": ""}

    history = [{"role": "system", "content": "One."}, "Hi", *round_trip("functions.add:0", "{")]
    history += [*round_trip("0", "{}"), *round_trip("0", "[]"), *round_trip("0", "{}")]
    history += [{"role": "assistant", "content": ""}, {"role": "system", "content": "Two."}, "Go"]
    await ask(claude.model(), history)
    await ask(claude.model(), history[:1])
    mixed, alone = [request.body for request in claude.requests]
    assert mixed["system"] == "One.\n\nTwo."
    assert mixed["messages"][1]["content"][0]["input"] == {"invalid_json": "{"}
    assert alone["messages"] == [{"role": "user", "content": "One."}]


async def test_a_tools_failure_is_flagged(claude):
    claude.script(Say(calls=[("add", {"a": "x"}), ("add", {"a": 1})]), "Done.")
    await ask(claude.model(), tools=[add])
    assert [result.get("is_error") for result in claude.requests[1].prompt] == [True, None]


async def test_images_and_pdfs_go_as_blocks_even_in_a_tools_result(claude):
    def plot():
        return PIL.Image.new("RGB", (2, 2))

    data = base64.b64encode(b"%PDF-1.4").decode()
    pdf = {"name": "a.pdf", "pages": 1, "url": f"data:application/pdf;base64,{data}"}
    link = {"type": "image", "image": {"url": "https://pictures.example/a.png"}}
    content = ["Compare.", link, {"type": "document", "document": pdf}]
    claude.script(Say(calls=[("plot", {})]), "Done.")
    await ask(claude.model(OPUS), {"role": "user", "content": content}, tools=[plot])
    (_, image, document), _, [result] = [each["content"] for each in claude.requests[1].messages]
    assert image["source"] == {"type": "url", "url": "https://pictures.example/a.png"}
    assert document["source"] == {"type": "base64", "media_type": "application/pdf", "data": data}
    assert result["content"][0]["source"]["media_type"] == "image/png"


class Cat(BaseModel):
    name: str = Field(pattern="^[A-Z]")
    lives: int = Field(9, le=9)
    coat: Literal["tabby", "black"]


CAT = {"name": "Tom", "lives": 9, "coat": "tabby"}


async def test_a_schema_is_enforced_beside_tools_with_its_ranges_in_words(claude):
    claude.script(Say(calls=[("add", {"a": 9})]), CAT | {"lives": 10}, CAT)
    assert await answer(claude.model(OPUS), schema=Cat, tools=[add]) == Cat(**CAT)
    body = claude.requests[0].body
    fields = body["output_config"]["format"]["schema"]["properties"]
    assert "system" not in body and body["tools"][0]["input_schema"]["required"] == ["a"]
    assert "maximum: 9" in fields["lives"]["description"] and "pattern" not in fields["name"]


async def test_a_schema_that_cannot_be_enforced_goes_in_the_prompt(claude):
    claude.script({"a": 1}, Fail(400, "output_config.format.schema: too complex"), CAT)
    runs = [await ask(claude.model(OPUS), schema=each) for each in (dict[str, int], Cat)]
    modes = [attempt["schema_mode"] for run in runs for attempt in attempts(run)]
    assert modes == ["prompt", "json_schema", "prompt"]
    assert "output_config" not in claude.requests[-1].body and runs[1].value.data == Cat(**CAT)


@create_agent
async def forced(choice):
    equip_tool(add)
    equip_instruction("Hello")
    return await create_agent_policy(execute_turn)(tool_choice=choice)


@pytest.mark.parametrize(
    ("choice", "wire"), [("required", {"type": "any"}), ("add", {"type": "tool", "name": "add"})]
)
async def test_a_model_that_refuses_a_forced_call_is_asked_in_words(claude, choice, wire):
    refusal = Fail(400, 'tool_choice: type "tool" and "any" are not supported for this model.')
    claude.script(refusal, Say(calls=[("add", {"a": 1})]), "No.")
    async with run_with(model=claude.model()):
        assert (await forced(choice)).tool_calls
        with pytest.raises(ToolChoiceError):
            await forced(choice)
    auto = {"type": "auto"}
    assert [request.body["tool_choice"] for request in claude.requests] == [wire, auto, auto]
    assert claude.requests[1].prompt.startswith("Call ")


@pytest.mark.parametrize(
    ("ending", "error", "words"),
    [
        ({"stop": "max_tokens"}, OutputTruncatedError, "Raise max_tokens"),
        ({"stop": "model_context_window_exceeded"}, OutputTruncatedError, "shorten the prompt"),
        ({"stop": "refusal", "stop_details": {"explanation": "Harm."}}, RefusalError, "Harm."),
        ({"stop": "refusal"}, RefusalError, "it refused"),
        ({"stop": "pause_turn"}, ModelError, "pause_turn"),
    ],
)
async def test_a_reply_that_is_not_whole_is_paid_for_once_and_is_no_answer(
    claude, ending, error, words
):
    claude.script(message("Half of", **ending))
    with pytest.raises(error, match=words):
        async with run_with(model=claude.model()) as run:
            await chat()
    [row] = rows(run)
    assert (row["prompt_tokens"], row["completion_tokens"]) == (10, 5)


async def test_an_answer_that_the_server_could_not_fit_to_its_schema_is_asked_again(claude):
    claude.script(message('{"name": ', stop="schema_enforcement_failed"), CAT)
    assert await answer(claude.model(OPUS), schema=Cat) == Cat(**CAT)


async def test_overload_and_a_broken_stream_are_tried_again_and_booked(claude):
    begun = message(tool_use("a", "add", a=1)).blocks[:-2]
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    claude.script(Fail(529, "Overloaded"), Raw([*begun, named(overloaded)]), Raw(begun), "OK")
    run = await ask(claude.model(), tools=[add])
    assert [row["estimated"] for row in rows(run)] == [False, True, True, False]
    assert rows(run)[1]["prompt_tokens"] == 10 and len(run.value.delta) == 1


async def test_a_reply_with_no_final_count_is_marked_as_estimated(claude):
    *begun, _, stop = message("A reply of some length.").blocks
    ending = named({"type": "message_delta", "delta": {"stop_reason": "end_turn"}})
    claude.script(Raw([*begun, ending, stop]))
    assert rows(await ask(claude.model()))[0]["estimated"]


@pytest.mark.parametrize(
    ("refusal", "limit"),
    [
        ("max_tokens: 64000 > 32000, which is the maximum allowed for claude-3-20250219", 32_000),
        ("input length and `max_tokens` exceed context limit: 190000 + 64000 > 200000", 10_000),
        ("'max_tokens' is too large: 64000. This model's maximum context length is 40960.", 32_000),
    ],
)
async def test_the_limit_that_we_must_send_is_lowered_until_it_fits(claude, refusal, limit):
    claude.script(Fail(400, refusal))
    assert await answer(claude.model()) == "OK"
    assert [request.limit for request in claude.requests] == [64_000, limit]


@pytest.mark.parametrize(
    "refusal",
    [
        "prompt is too long: 210000 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 199990 + 64000 > 200000",
    ],
)
async def test_a_prompt_that_is_too_long_is_sent_once(claude, refusal):
    claude.default = Fail(400, refusal)
    with pytest.raises(ContextOverflowError):
        await ask(claude.model())
    assert len(claude.requests) == 1


USED = {
    "input_tokens": 100,
    "output_tokens": 50,
    "cache_read_input_tokens": 4_000,
    "cache_creation_input_tokens": 3_000,
    "cache_creation": {"ephemeral_5m_input_tokens": 1_000, "ephemeral_1h_input_tokens": 2_000},
    "output_tokens_details": {"thinking_tokens": 20},
    "service_tier": "standard",
}


@pytest.mark.parametrize(
    ("terms", "factor"),
    [
        ({"inference_geo": "global"}, 1),
        ({"speed": "fast"}, 2),
        ({"inference_geo": "us"}, 1.1),
        ({"speed": "fast", "inference_geo": "us"}, 2.2),
    ],
)
async def test_a_call_costs_what_the_price_list_makes_of_its_usage(claude, terms, factor):
    claude.script(message("OK", usage=USED | terms, model="claude-opus-5-6"))
    usage = (await ask(claude.model(OPUS))).usage
    listed = extract_usage({"model": "claude-opus-5-6", "usage": USED}, provider_id="anthropic")
    assert usage.cost_usd == pytest.approx(float(listed.calc_price().total_price) * factor)
    assert (usage.prompt_tokens, usage.tokens.reasoning_tokens) == (7_100, 20)


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({"speed": "fast"}, 2),
        ({"inference_geo": "us"}, 1.1),
        ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, 1.6),
    ],
)
async def test_a_cap_holds_room_for_the_terms_that_are_asked_for(claude, settings, factor):
    async def reserved(**settings):
        run = await ask(claude.model(OPUS, max_tokens=1, **settings), "word " * 200, budget=1)
        return next(e.data["reserved_nano_usd"] for e in run.events if e.type == "model:call:start")

    assert await reserved(**settings) == pytest.approx(await reserved() * factor, rel=0.01)


async def test_a_cap_bounds_the_reply_and_never_passes_off_a_cut_one(claude):
    claude.default = Say("word " * 1_000)
    with pytest.raises(BudgetExceededError):
        async with run_with(model=claude.model(price=Price(0, 1)), budget=0.0005) as run:
            await chat()
    assert claude.requests[0].limit <= 500 and run.usage.cost_usd <= 0.0005


async def test_a_cap_leaves_room_for_a_thinking_budget_or_sends_nothing(claude):
    model = claude.model(price=Price(0, 1), thinking={"type": "enabled", "budget_tokens": 2_000})
    await map_agent(chat, list("abcdefghijkl"), model=model, budget=0.005)
    assert len(claude.requests) == 12 and min(r.limit for r in claude.requests) > 2_000
    with pytest.raises(BudgetExceededError):
        await ask(model, budget=0.001)
    assert len(claude.requests) == 12


@pytest.mark.parametrize("budget", [None, 1])
async def test_a_thinking_budget_above_the_usual_limit_asks_for_max_tokens(claude, budget):
    options = {"price": Price(0, 1), "thinking": {"type": "enabled", "budget_tokens": 70_000}}
    with pytest.raises(ModelConfigError, match=r"budget_tokens=70,000 .* Set max_tokens"):
        await ask(claude.model(**options), budget=budget)
    await ask(claude.model(**options, max_tokens=80_000), budget=budget)
    assert [request.limit for request in claude.requests] == [80_000]

"""Chat Completions streams, as servers really send them."""

import json
import re

import pytest

from rejelly_nb import create_agent, equip_instruction, on_stream, prompt_agent, run_with
from rejelly_nb.errors import ModelError, OutputTruncatedError, RefusalError
from rejelly_nb.models import OpenAIModel
from tests.models.helpers import add, answer, ask, chat, deltas, rows
from tests.support.openai_server import Fail, OpenAIServer, Raw, Say, chunk


def call(arguments="", name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


ONE, TWO = '{"a": 1}', '{"a": 2}'
TWO_CALLS = {
    "no index": [call(ONE, "add", id="x"), call(TWO[:3], "add", id="y"), call(TWO[3:])],
    "all at index 0": [call(ONE, "add", id="x", index=0), call(TWO, "add", id="y", index=0)],
    "one id for both": [call(ONE, "add", id="x", index=0), call(TWO, "add", id="x", index=1)],
    "no id": [call(ONE, "add", index=0), call(TWO, "add", index=1)],
    "no id or index": [call(ONE, "add"), call(TWO, "add")],
    "no id or index, names apart": [call("", "add"), call(ONE), call("", "add"), call(TWO)],
    "id and name with every delta": [
        *(call(piece, "add", id="x", index=0) for piece in (ONE[:3], ONE[3:], "")),
        call(TWO, "add", id="y", index=1),
    ],
    "a name with every delta, and no id": [
        *(call(piece, "add", index=0) for piece in (ONE[:3], ONE[3:], "")),
        call(TWO, "add", index=1),
    ],
    "a fresh id with every delta": [
        call(ONE[:3], "add", id="x", index=0),
        call(ONE[3:], id="z", index=0),
        call(TWO, "add", id="y", index=1),
    ],
    "interleaved": [
        call(ONE[:3], "add", id="x", index=1),
        call(TWO[:3], "add", id="y", index=5),
        call(ONE[3:], index=1),
        call(TWO[3:], index=5),
    ],
    "interleaved by id": [
        call(ONE[:3], "add", id="x"),
        call(TWO[:3], "add", id="y"),
        call(ONE[3:], id="x"),
        call(TWO[3:], id="y"),
    ],
    "the id before the name": [call(id="x"), call(ONE, "add"), call(TWO, "add", id="y")],
    "arguments as objects": [call({"a": 1}, "add", id="x"), call({"a": 2}, "add", id="y")],
    "empty entries": [call(ONE, "add", id="x"), call(index=7), call(TWO, "add", id="y")],
}


@pytest.mark.parametrize("parts", TWO_CALLS.values(), ids=TWO_CALLS)
async def test_deltas_make_the_right_calls_even_beside_a_finish_reason_of_stop(server, parts):
    server.script(deltas(*parts, finish="stop"))
    await ask(server.model(), tools=[add])
    _, made, *replies = server.requests[1].messages
    ids = [call["id"] for call in made["tool_calls"]]
    assert server.requests[1].tool_results == ["1", "2"]
    assert len(set(ids)) == 2 and [reply["tool_call_id"] for reply in replies] == ids


async def test_a_missing_id_becomes_nine_letters_or_digits(server):
    server.script(deltas(call(ONE, "add")))
    await ask(server.model(), tools=[add])
    assert re.fullmatch("[A-Za-z0-9]{9}", server.requests[1].messages[-1]["tool_call_id"])


async def test_empty_arguments_are_read_and_resent_as_an_empty_object(server):
    def ping():
        return "pong"

    server.script(deltas(call("", "ping", id="x")))
    await ask(server.model(), tools=[ping])
    _, made, reply = server.requests[1].messages
    assert (made["tool_calls"][0]["function"]["arguments"], reply["content"]) == ("{}", "pong")


async def test_malformed_arguments_are_resent_as_json_that_a_server_can_parse(server):
    server.script(deltas(call('{"a": ', "add", id="x")))
    await ask(server.model(), tools=[add])
    _, made, reply = server.requests[1].messages
    assert json.loads(made["tool_calls"][0]["function"]["arguments"]) == {"invalid_json": '{"a":'}
    assert json.loads(reply["content"])["error"]


async def test_chunks_with_parts_missing_and_comments_are_skipped(server):
    gaps = [{}, {"choices": []}, {"choices": None}, {"choices": [{}]}, {"choices": [None]}]
    gaps += [{"choices": [{"delta": None}], "usage": None, "error": None}]
    gaps += [chunk({"content": None, "tool_calls": None}), b": PROCESSING\n\n", b"data:\n\n"]
    gaps += [b"event: ping\ndata: ping\n\n"]
    server.script(Raw([*gaps, chunk({"content": "Hi"}), *gaps, "[DONE]"]))
    assert await answer(server.model()) == "Hi"


async def test_a_character_split_between_deltas_is_rejoined_for_stream_consumers_too(server):
    seen = []

    async def consume(events):
        seen.extend([event.delta async for event in events if event.type == "text"])

    @create_agent(model=server.model())
    async def agent():
        on_stream(consume)
        equip_instruction("Smile")
        return await prompt_agent()

    server.script(deltas("a\ud83d", "\ude00b"))
    assert await agent() == "".join(seen) == "a😀b"


async def test_broken_text_from_a_server_or_a_tool_can_be_stored_and_resent(server):
    def read():
        return "file\udcff"

    invalid_utf8 = b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n'
    parts = [chunk({"content": "x\ude00"}), invalid_utf8, chunk(call("", "read", id="x"))]
    server.script(Raw([*parts, "[DONE]"]), deltas("end\ud83d"))
    run = await ask(server.model(), tools=[read])
    assert [message["content"] for message in server.requests[1].messages[1:]] == ["x��", "file�"]
    assert run.value.data == "end�"


@pytest.mark.parametrize(
    "ending",
    [
        {"error": {"message": "Upstream died", "code": 502}},
        {"error": "Upstream died"},
        {"object": "error", "message": "Upstream died"},
        b"event: error\ndata: Upstream died\n\n",
        {"choices": [{"finish_reason": "error", "error": {"message": "Upstream died"}}]},
        "Upstream died",
    ],
)
async def test_an_error_inside_a_200_is_raised_and_no_call_runs(server, ending):
    ran = []

    def launch():
        ran.append(True)

    server.script(Raw([chunk(call("{}", "launch", id="x")), ending, "[DONE]"]))
    with pytest.raises(ModelError, match="Upstream died"):
        await ask(server.model(retries=0), tools=[launch])
    assert not ran


@pytest.mark.parametrize(
    ("ending", "then"),
    [
        ("[DONE]", "end"),
        ("[DONE]", "hang"),
        (chunk(finish="stop"), "end"),
        (chunk(finish="stop"), "drop"),
    ],
)
async def test_either_a_finish_reason_or_done_ends_a_stream(server, ending, then):
    server.script(Raw([chunk({"content": "Hi"}), ending], then=then))
    assert await answer(server.model(retries=0)) == "Hi"


@pytest.mark.parametrize("then", ["end", "drop"])
@pytest.mark.parametrize("finish", [None, "", " "])
async def test_a_stream_with_neither_is_an_error(server, finish, then):
    server.script(Raw([chunk({"content": "Hi"}, finish)], then=then))
    with pytest.raises(ModelError, match="before its reply was whole"):
        await ask(server.model(retries=0))


@pytest.mark.parametrize("parts", [[], ["Half an"], [call('{"a"', "add", id="x")], ["<think>Hm"]])
async def test_a_reply_cut_by_the_token_limit_is_an_error_and_is_not_asked_again(server, parts):
    server.default = deltas(*parts, finish="length")
    with pytest.raises(OutputTruncatedError, match="max_tokens=50"):
        await ask(server.model(max_tokens=50), schema=int, tools=[add])
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (deltas({"refusal": "I can't "}, {"refusal": "help."}), "I can't help."),
        (deltas(finish="content_filter"), "content filter"),
        (Fail(400, "The prompt was filtered.", "content_filter"), "prompt was filtered"),
    ],
)
async def test_a_refusal_takes_one_request_and_gives_its_reason(server, reply, reason):
    server.default = reply
    with pytest.raises(RefusalError, match=reason):
        await ask(server.model(), schema=int)
    assert len(server.requests) == 1


DETAIL = {"type": "reasoning.text", "index": 0}
THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}


@pytest.mark.parametrize(
    "parts",
    [
        [{"reasoning": "Hm."}, "Yes"],
        [{"reasoning_content": "H"}, {"reasoning_content": "m.", "content": "Yes"}],
        [{"reasoning": "Hm.", "reasoning_content": "Hm."}, "Yes"],
        [{"reasoning": "Hm.", "reasoning_details": [DETAIL | {"text": "Hm."}]}, "Yes"],
        [{"reasoning_details": [DETAIL | {"text": "Hm."}]}, "Yes"],
        [{"content": [THINKING]}, {"content": [{"type": "text", "text": "Yes"}]}],
        ["<think>Hm.</think>\n\nYes"],
        ["\n", "<th", "ink>Hm", ".</", "think>", "\n", "Yes"],
        [{"reasoning": "Hm."}, "<think>Hm.</think>Yes"],
    ],
)
async def test_reasoning_is_shown_once_and_apart_from_the_answer(server, parts):
    server.script(deltas(*parts))
    [message] = (await ask(server.model())).value.delta
    assert (message["reasoning"], message["content"]) == ("Hm.", "Yes")


@pytest.mark.parametrize(
    "text",
    ["Use <think>x</think> tags", "<think> is a tag", "<thin", "<things>", "  indented", " "],
)
async def test_an_answer_that_only_looks_like_reasoning_is_left_whole(server, text):
    server.script(deltas(*text))
    assert await answer(server.model()) == text


SIGNED = {"google": {"thought_signature": "abc"}}
KEEPSAKES = deltas(
    {"reasoning_content": "Hm."},
    {"reasoning_details": [DETAIL | {"text": "", "signature": None}]},
    {"reasoning_details": [DETAIL | {"signature": "sig"}]},
    {"reasoning_details": [{"type": "reasoning.encrypted", "index": 1, "data": "sealed"}]},
    call(ONE, "add", id="call_long_id", extra_content=SIGNED),
)


async def test_what_a_provider_wants_back_returns_to_it(server):
    server.script(KEEPSAKES)
    await ask(server.model(), tools=[add])
    made = server.requests[1].messages[1]
    assert made["reasoning_content"] == "Hm."
    assert made["tool_calls"][0]["extra_content"] == SIGNED
    assert made["reasoning_details"] == [
        DETAIL | {"text": "", "signature": "sig"},
        {"type": "reasoning.encrypted", "index": 1, "data": "sealed"},
    ]


async def test_reasoning_details_are_merged_by_index(server):
    pieces = [(0, "a"), (1, "c"), (0, "b")]
    parts = [{"reasoning_details": [DETAIL | {"index": i, "text": text}]} for i, text in pieces]
    server.script(deltas(*parts, call(ONE, "add", id="x")))
    await ask(server.model(provider="openrouter"), tools=[add])
    assert [part["text"] for part in server.requests[1].messages[1]["reasoning_details"]] == [
        "ab",
        "c",
    ]


@pytest.mark.parametrize("provider", ["mistral", None])
async def test_no_other_server_gets_those_fields(server, provider):
    server.script(KEEPSAKES)
    history = ["Hello", *(await ask(server.model(), tools=[add])).value.delta, "More"]
    with OpenAIServer() as other:
        await ask(OpenAIModel("m", provider=provider, base_url=other.url), history)
    _, made, reply, *_ = other.requests[0].messages
    [made_call] = made.pop("tool_calls")
    assert (set(made), set(made_call)) == ({"role", "content"}, {"id", "type", "function"})
    assert reply["tool_call_id"] == made_call["id"]
    assert bool(re.fullmatch("[A-Za-z0-9]{9}", made_call["id"])) == (provider == "mistral")


async def test_a_server_that_refuses_its_own_reasoning_stops_getting_it(server):
    server.script(Say(calls=[("add", {"a": 1})], reasoning="Hm."))
    server.script(Fail(422, "messages.1.reasoning_content: Extra inputs are not permitted"))
    assert await answer(server.model(), tools=[add]) == "OK"
    assert "reasoning_content" not in server.requests[2].messages[1]


def counts(prompt, completion, **more):
    return {"prompt_tokens": prompt, "completion_tokens": completion, **more}


async def test_of_running_usage_totals_the_last_is_kept(server):
    parts = [chunk({"content": "a"}, usage=counts(7, n)) for n in (1, 2, 3)]
    server.script(Raw([*parts, "[DONE]"], pace=0.001))
    usage = (await ask(server.model())).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (7, 3)


async def test_an_early_running_total_does_not_hide_the_text_of_a_broken_stream(server):
    server.script(Raw([chunk(usage=counts(7, 0)), chunk({"content": "word" * 100})], then="drop"))
    with pytest.raises(ModelError):
        async with run_with(model=server.model(retries=0)) as run:
            await chat()
    [row] = rows(run)
    assert (row["prompt_tokens"], row["completion_tokens"], row["estimated"]) == (7, 100, True)


@pytest.mark.parametrize("usage", [None, counts(0, 0), counts("many", -1), "none"])
async def test_without_usage_the_tokens_are_estimated_and_marked(server, usage):
    server.script(deltas("four" * 10, usage=usage))
    [row] = rows(await ask(server.model(), "word " * 80))
    assert row["estimated"] and row["completion_tokens"] == 10
    assert row["prompt_tokens"] == pytest.approx(100, abs=15)


@pytest.mark.parametrize("status", [400, 422])
async def test_a_server_that_refuses_stream_options_is_asked_once(server, status):
    refusal = Fail(status, "Unrecognized request argument: stream_options")
    server.default = lambda request: refusal if "stream_options" in request.body else "OK"
    model = server.model(retries=0)
    runs = [await ask(model), await ask(model)]
    assert ["stream_options" in request.body for request in server.requests] == [True, False, False]
    assert [row["estimated"] for run in runs for row in rows(run)] == [False, True, True]


async def test_a_concession_that_did_not_help_is_forgotten(server):
    echo = Fail(422, "temperature is too high in {'stream_options': …}")
    server.script(echo, echo)
    model = server.model()
    with pytest.raises(ModelError, match="temperature is too high"):
        await ask(model)
    assert not rows(await ask(model))[0]["estimated"]


async def test_a_server_that_ignores_stream_is_understood(server):
    whole = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    body = json.dumps(whole | {"usage": counts(3, 1)}).encode()
    server.script(Raw([body[:9], body[9:]], content_type="application/json"))
    run = await ask(server.model())
    assert (run.value.data, run.usage.total_tokens) == ("Hi", 4)

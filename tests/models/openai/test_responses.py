import json

import pytest

from rejelly_nb.errors import ModelError, OutputTruncatedError, QuotaExceededError, RefusalError
from tests.models.helpers import add, answer, ask
from tests.support.openai_server import Fail, Raw, Say


@pytest.fixture
def model(server):
    return server.model(api="responses", retries=0)


def message(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


def done(item):
    return {"type": "response.output_item.done", "item": item}


def ended(status="completed", **fields):
    return {"type": f"response.{status}", "response": {"status": status, **fields}}


async def test_nothing_is_stored_and_encrypted_reasoning_goes_back_before_its_call(server, model):
    server.script(Say(calls=[("add", {"a": 1})], reasoning="Hm."))
    run = await ask(model, tools=[add])
    request = server.requests[1]
    _, reasoning, call, output = request.messages
    assert (request.path, request.body["store"]) == ("/v1/responses", False)
    assert request.body["include"] == ["reasoning.encrypted_content"]
    assert reasoning["encrypted_content"] == f"sealed-{reasoning['id']}"
    assert (output["call_id"], output["output"]) == (call["call_id"], "1")
    assert run.value.delta[0]["reasoning"] == "Hm."


async def test_encrypted_reasoning_goes_to_no_other_provider_or_api(server, model):
    server.script(Say("Hi", reasoning="Hm."))
    history = ["Hello", *(await ask(model)).value.delta, "More"]
    await ask(server.model(api="responses", provider="xai"), history)
    await ask(server.model(), history)
    assert "sealed" not in json.dumps([request.body for request in server.requests])


async def test_a_model_without_reasoning_is_no_longer_asked_for_it(server, model):
    server.script(Fail(400, "Encrypted content is not supported with this model."))
    await ask(model)
    await ask(model)
    assert ["include" in request.body for request in server.requests] == [True, False, False]


async def test_settings_with_chat_names_are_put_where_this_api_wants_them(server):
    server.script({"value": 1})
    model = server.model(api="responses", reasoning_effort="low", verbosity="low", max_tokens=99)
    await ask(model, schema=int)
    body = server.requests[0].body
    assert (body["reasoning"], body["max_output_tokens"]) == ({"effort": "low"}, 99)
    assert (body["text"]["verbosity"], body["text"]["format"]["type"]) == ("low", "json_schema")


async def test_commentary_is_kept_out_of_the_answer_and_resent_with_its_phase(server, model):
    items = [message("Let me see.", phase="commentary"), message("42", phase="final_answer")]
    server.script(Raw([*map(done, items), ended()]))
    run = await ask(model)
    await ask(model, ["Hello", *run.value.delta, "More"])
    resent = [(item["phase"], item["content"]) for item in server.requests[1].messages[1:3]]
    assert run.value.data == "42"
    assert resent == [("commentary", "Let me see."), ("final_answer", "42")]


async def test_a_reply_that_comes_only_with_the_last_event_is_read(server, model):
    call = {"type": "function_call", "call_id": "x", "name": "add", "arguments": '{"a": 4}'}
    server.script(Raw([ended(output=[call])]), Raw([ended(output=[message("Four")])]))
    assert await answer(model, tools=[add]) == "Four"
    assert server.requests[1].tool_results == ["4"]


async def test_a_model_that_may_not_stream_is_asked_for_its_reply_whole(server, model):
    whole = json.dumps({"object": "response", "status": "completed", "output": [message("Hi")]})
    server.script(Fail(400, "Your organization must be verified to stream this model."))
    server.script(Raw([whole.encode()], content_type="application/json"))
    assert await answer(model) == "Hi"
    assert [request.body["stream"] for request in server.requests] == [True, False]


REFUSAL = {"type": "message", "content": [{"type": "refusal", "refusal": "I can't."}]}


@pytest.mark.parametrize(
    ("events", "error", "text"),
    [
        ([done(REFUSAL), ended()], RefusalError, "I can't."),
        (
            [ended("incomplete", incomplete_details={"reason": "content_filter"})],
            RefusalError,
            "filter",
        ),
        (
            [ended("incomplete", incomplete_details={"reason": "max_output_tokens"})],
            OutputTruncatedError,
            "cut off",
        ),
        ([ended("failed", error={"code": "server_error", "message": "Oops"})], ModelError, "Oops"),
        (
            [{"type": "error", "code": "insufficient_quota", "message": "Pay"}],
            QuotaExceededError,
            "Pay",
        ),
        ([done(message("Half"))], ModelError, "before its reply was whole"),
    ],
)
async def test_a_response_that_did_not_complete_is_an_error(server, model, events, error, text):
    server.script(Raw(events))
    with pytest.raises(error, match=text):
        await ask(model)

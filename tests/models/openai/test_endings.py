"""No reason for a reply's end makes an empty or a cut answer."""

import pytest

from rejelly_nb import errors
from tests.models.helpers import answer, ask, deltas
from tests.support.openai_server import Raw


@pytest.mark.parametrize(
    ("text", "reason", "error"),
    [
        ("", "content_filter: PROHIBITED_CONTENT", errors.RefusalError),
        ("Half", "SPII", errors.RefusalError),
        ("", "function_call_filter: MALFORMED_FUNCTION_CALL", errors.ModelError),
        ("I will call", "MALFORMED_FUNCTION_CALL", errors.ModelError),
        (" ", "OTHER", errors.ModelError),
        ("<think>Hm</think>", "never_seen", errors.ModelError),
    ],
)
async def test_a_reply_that_was_stopped_is_an_error_with_the_reason(server, text, reason, error):
    server.default = deltas(text, finish=reason)
    with pytest.raises(errors.ModelError, match=reason) as caught:
        await ask(server.model())
    assert (type(caught.value), len(server.requests)) == (error, 1)


async def test_an_unknown_reason_beside_an_answer_is_a_stop(server):
    server.script(deltas("Paris", finish="finished"))
    assert await answer(server.model()) == "Paris"


@pytest.mark.parametrize("reason", ["reasoning_deadline_exceeded", "max_messages"])
async def test_a_response_that_no_token_limit_cut_is_not_paid_for_again(server, reason):
    usage = {"input_tokens": 10, "output_tokens": 10_000}
    response = {"status": "incomplete", "incomplete_details": {"reason": reason}, "usage": usage}
    text = {"type": "response.output_text.delta", "delta": "Half"}
    server.default = Raw([text, {"type": "response.incomplete", "response": response}])
    with pytest.raises(errors.ModelError, match=reason):
        await ask(server.model("gpt-6-luna", provider="openai", api="responses"), budget=1)
    assert len(server.requests) == 1

import pytest

from rejelly_nb import (
    augment_agent,
    augment_model,
    augment_tool,
    call_tool,
    create_agent,
    equip_scope,
    equip_system,
    errors,
    expect_scope,
    last_run,
    on_stream,
)
from rejelly_nb.middleware import require_approval, retry, timeout
from rejelly_nb.models import Text
from rejelly_nb.testing import calls_tool
from tests.core.support import ask, asker, forever, tool_error


def failing(*failures):
    left = list(failures)

    async def flaky():
        if left:
            raise left.pop(0)
        return "fine"

    return flaky


async def test_retry_tries_again_up_to_its_count():
    twice = ValueError("1"), ValueError("2")
    assert await call_tool(augment_tool(failing(*twice), [retry(2, delay=0)])) == "fine"
    with pytest.raises(ValueError, match="2"):
        await call_tool(augment_tool(failing(*twice), [retry(1, delay=0)]))


@pytest.mark.parametrize(
    "error", [KeyError(), errors.BudgetExceededError("cap"), errors.ApprovalDeniedError("no")]
)
async def test_retry_leaves_other_errors_caps_and_denials_alone(error):
    with pytest.raises(type(error)):
        await call_tool(augment_tool(failing(error), [retry(on=errors.RejellyError)]))


async def test_a_retried_agent_starts_from_the_same_draft(agent, model):
    texts = []

    async def consumer(stream):
        texts.append([event.delta async for event in stream if event.type == "text"])

    def styled(style):
        async def middleware(ctx, next):
            equip_system(style)
            return await next()

        return middleware

    @agent
    async def fragile():
        assert "attempted" not in expect_scope()
        equip_scope(attempted=True)
        on_stream(consumer)
        return int(await ask(tools=[forever]))

    model.sequence("seven", "7")
    assert await augment_agent(fragile, [styled("a"), retry(delay=0), styled("b")])() == 7
    assert [m["content"] for m in model.calls[1].messages] == ["a\n\nb", "Go."]
    assert texts == [["seven"], ["7"]]


async def test_timeout_stops_a_tool_or_an_agent():
    with pytest.raises(errors.CallTimeoutError, match=r"forever took more than 0\.01 s"):
        await call_tool(augment_tool(forever, [timeout(0.01)]))
    with pytest.raises(errors.CallTimeoutError):
        await augment_agent(create_agent(forever), [retry(1, delay=0), timeout(0.01)])()
    assert last_run().status == "error"


async def test_a_tools_own_timeout_error_is_left_as_it_is():
    with pytest.raises(TimeoutError, match="socket"):
        await call_tool(augment_tool(failing(TimeoutError("socket")), [timeout(60)]))


async def test_a_tool_runs_only_once_it_is_approved():
    def refund(amount: int):
        return "refunded"

    guarded = augment_tool(refund, [require_approval(lambda ctx: ctx.input["amount"] < 10)])
    assert await call_tool(guarded, amount=5) == "refunded"
    with pytest.raises(errors.ApprovalDeniedError):
        await call_tool(guarded, amount=50)


async def test_with_nobody_to_ask_approval_is_denied(model):
    model.sequence(calls_tool("forever"))
    await asker.fork(model=model)(tools=[augment_tool(forever, [require_approval()])])
    assert "not approved" in tool_error(model)


async def test_model_middleware_runs_first_outermost(model):
    def layer(name):
        async def middleware(ctx, next):
            ctx.messages = [*ctx.messages, {"role": "user", "content": name}]
            async for event in next():
                yield Text(event.delta + name) if event.type == "text" else event

        return middleware

    assert await asker.fork(model=augment_model(model, [layer("a"), layer("b")]))() == "okba"
    assert [m["content"] for m in model.calls[0].messages] == ["Go.", "a", "b"]

import pytest

from rejelly_nb import (
    augment_agent,
    call_tool,
    create_agent,
    equip_budget,
    equip_instruction,
    equip_memo,
    equip_memory,
    equip_resource,
    equip_scope,
    equip_system,
    equip_tool,
    equip_tool_call_loop_middleware,
    equip_trace_attr,
    errors,
    expect_resource,
    expect_scope,
    expect_validator,
    get_usage_stats,
    on_stream,
    prompt_agent,
    prompt_chat,
    reborn,
    record_tool_usage,
    run_with,
    tool,
)
from rejelly_nb.middleware import require_approval, retry, timeout
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import EventBus
from tests.core.support import ask, asker, forever

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def plain(x: int):
    return x


def untyped(order):
    return order


async def yields():
    yield 1


@pytest.mark.parametrize(
    "hook",
    [
        lambda: equip_system("x"),
        lambda: equip_instruction("x"),
        lambda: equip_tool(plain),
        lambda: equip_memory("x"),
        lambda: equip_memo("x", int),
        lambda: equip_resource("x", int),
        lambda: equip_scope(x=1),
        lambda: equip_budget(max_usd=1),
        lambda: equip_trace_attr({}),
        lambda: expect_resource("x"),
        lambda: expect_validator(bool),
        lambda: on_stream(print),
        lambda: record_tool_usage("x"),
        expect_scope,
        get_usage_stats,
        prompt_agent,
        reborn,
    ],
)
async def test_a_hook_outside_an_agent_says_where_it_may_be_used(hook):
    with pytest.raises(errors.OutsideAgentError, match=r"%%agent cell.*@create_agent"):
        await hook()


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: [prompt_agent()], r"Write `await prompt_agent\(...\)`"),
        (lambda: prompt_chat("hi").data, "An `await` is missing"),
        (lambda: equip_resource("db", dict)["key"], "An `await` is missing"),
        (lambda: equip_system(asker()), "`await` is missing before asker"),
        (lambda: equip_instruction(["See:", asker()]), "`await` is missing before asker"),
        (lambda: equip_memory("x", [asker()]), r"memory\['x'\]\[0\] is a coroutine"),
        (lambda: reborn() and None, r"`return reborn\(\)`"),
        (lambda: reborn, r"`return reborn\(\)`"),
        (lambda: reborn(typo=1), "no such parameter"),
        (lambda: call_tool(reborn), "inside a tool"),
        (lambda: prompt_agent(), "nothing to send"),
        (lambda: ask(schema="Sort this ticket."), "goes in equip_instruction"),
        (lambda: ask(schema={"type": "object"}), "not a type"),
        (lambda: asker(typo=1), r"asker\(\): got an unexpected keyword"),
        (lambda: equip_system(["a"]), "takes text, not list"),
        (lambda: equip_tool(untyped), "`order: str`"),
        (lambda: equip_tool(plain(1)), "without calling it"),
        (lambda: equip_tool([plain]), "each by itself"),
        (lambda: equip_tool(lambda: 1), r"tool\(fn, name=...\)"),
        (lambda: equip_tool(yields), "it yields"),
        (lambda: tool(plain, title="x"), "no option 'title'"),
        (lambda: tool(plain, parameters=int), "pydantic model or a JSON schema"),
        (lambda: equip_tool(plain, middleware=[retry]), r"call it: retry\(...\)"),
        (lambda: equip_tool(plain, middleware=[timeout]), r"call it: timeout\(...\)"),
        (lambda: augment_agent(asker, [require_approval]), r"call it: require_approval\("),
        (lambda: augment_agent(asker, [require_approval()])(), "is for tools"),
        (lambda: equip_tool(plain, middleware=retry()), "goes in a list"),
        (lambda: equip_tool_call_loop_middleware(retry()), r"takes \(ctx, calls, next\)"),
        (lambda: retry(plain), "not a decorator"),
        (lambda: timeout("5s"), "seconds must be a number"),
        (lambda: equip_memo("x", asker()), "without calling it"),
        (lambda: equip_resource("x", {}), "create must be a function"),
        (lambda: equip_resource("x", dict, deps="url"), r"deps=\[value\]"),
        (lambda: expect_validator(True), "must be a function"),
        (lambda: expect_scope("company"), r"expect_scope\(\)\['company'\]"),
        (lambda: equip_budget(5), "max_usd="),
        (lambda: equip_budget(), "needs on_update"),
        (lambda: record_tool_usage("x", costs=0.01), "micro_usd"),
        (lambda: record_tool_usage("x", costs={"usd": 0.01}), "micro_usd"),
        (lambda: equip_trace_attr("user", 7), "Attributes are a dict"),
        (lambda: equip_trace_attr({}, target="run"), '"root"'),
        (lambda: create_agent(plain), "`async def plain"),
        (lambda: create_agent("openai:gpt-6-luna"), "Options go by name"),
        (lambda: create_agent(ask, retries=1), "no option 'retries'"),
        (lambda: asker.fork(max_turn_steps=0), "1 or more"),
        (lambda: asker.fork(model=MockModel), "is not a model"),
        (lambda: augment_agent(ask, []), "not an agent"),
        (lambda: run_with(asker), "is not a model"),
        (lambda: run_with(trace={"id": "x"}), "no option 'id'"),
        (lambda: EventBus().subscribe("*", forever), "plain function"),
    ],
)
async def test_a_slip_gets_a_short_error_before_anything_is_spent(agent, model, slip, message):
    @agent
    async def careless():
        return slip()

    with pytest.raises(
        (errors.RejellyError, AttributeError, TypeError, ValueError), match=message
    ) as e:
        await careless()
    assert len(str(e.value)) < 350
    assert not model.calls


async def test_a_prompt_that_is_returned_without_await_is_awaited(agent):
    @agent
    async def hasty():
        return prompt_chat("hi")

    assert (await hasty()).data == "ok"


@create_agent
async def research(topic):
    return topic


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_call_that_was_printed_into_a_prompt_without_await_is_not_paid_for(agent, model):
    @agent
    async def brief():
        equip_instruction(f"Summarise: {research('owls')}")
        return await prompt_agent()

    with pytest.raises(errors.MissingAwaitError, match=r"before research\("):
        await brief()
    assert not model.calls


async def test_a_prompt_may_quote_a_coroutine(agent, model):
    @agent
    async def explain():
        equip_instruction("Why do I see <coroutine object f at 0x7f00>?")
        return await prompt_agent()

    await explain()
    assert len(model.calls) == 1


async def test_a_list_of_calls_that_were_not_awaited_is_no_result(agent):
    @agent
    async def gather():
        return [research("owls")]

    with pytest.raises(errors.MissingAwaitError, match=r"before research\("):
        await gather()


def test_a_mistyped_argument_is_named():
    with pytest.raises(TypeError, match=r"'topic'.*given: topik"):
        research(topik="owls")

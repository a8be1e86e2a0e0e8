import asyncio
import functools
import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from rejelly_nb import (
    augment_tool,
    call_tool,
    create_agent,
    equip_memory,
    equip_tool,
    errors,
    run_with,
    tool,
)
from rejelly_nb.models import ToolCallChunk
from rejelly_nb.testing import calls_tool, streams
from tests.core.support import (
    ask,
    asker,
    events,
    forever,
    other_tasks,
    tool_error,
    tool_replies,
)


def search(query: str, limit: int = 10) -> list[str]:
    """Search the web.

    Args:
        query: What to look for.
    """
    return [query] * limit


async def test_a_tool_is_described_by_its_signature_and_docstring(model):
    await asker.fork(model=model)(tools=[search])
    (spec,) = model.calls[0].options.tools
    assert (spec["name"], spec["description"]) == ("search", "Search the web.")
    assert spec["parameters"]["required"] == ["query"]
    assert spec["parameters"]["properties"] == {
        "query": {"type": "string", "description": "What to look for."},
        "limit": {"type": "integer", "default": 10},
    }


async def test_the_model_may_call_tools_for_several_turns_and_then_answer(model):
    model.sequence(calls_tool("search", query="a", limit=1), calls_tool("search", query="b"), "3")
    assert await asker.fork(model=model)(schema=int, tools=[search]) == 3
    assert list(map(json.loads, tool_replies(model))) == [["a"], ["b"] * 10]


async def test_a_definition_can_be_given_explicitly():
    class Lookup(BaseModel):
        keys: list[int]

    @tool(name="find", description="Find.", parameters=Lookup)
    def lookup(keys):
        return keys

    assert (lookup.name, lookup.description, lookup("bare")) == ("find", "Find.", "bare")
    assert await call_tool(lookup, keys=["1"]) == [1]
    renamed = tool(lookup, name="other")
    assert (renamed.name, renamed.parameters) == ("other", lookup.parameters)
    assert tool(dict, parameters={"type": "object"}).parameters == {"type": "object"}


async def test_methods_callable_objects_and_odd_parameters_work():
    class Shop:
        def price(self, item: "str", /, *, count=2, tags: list[str] = ()) -> "Unknown":  # noqa: F821
            return item * count, tags

        async def __call__(self, n: int = Field(gt=0), **rest):
            return n, rest

    assert await call_tool(Shop().price, item="a") == ("aa", ())
    assert await call_tool(Shop(), n=1, more=2) == (1, {"more": 2})
    with pytest.raises(errors.ToolArgumentsError, match="greater than 0"):
        await call_tool(Shop(), n=0)


async def test_the_model_neither_sees_nor_replaces_what_a_partial_binds():
    def orders(status: str, customer, api_key: str = "hidden"):
        return customer

    mine = functools.partial(orders, customer=7)
    properties = tool(mine).parameters["properties"]
    assert properties == {"status": {"type": "string"}, "api_key": {"type": "string"}}
    assert await call_tool(mine, status="open") == 7
    with pytest.raises(errors.ToolArgumentsError, match="customer"):
        await call_tool(mine, status="open", customer=8)


def test_closures_of_one_function_each_get_their_own_schema():
    def make(kind, default):
        def pick(choice: kind = default):
            pass

        return tool(pick).parameters["properties"]["choice"]

    assert make(Literal["a", "b"], "a")["enum"] == ["a", "b"]
    assert make(Literal["b", "a"], "a")["enum"] == ["b", "a"]
    assert make(int, 1)["default"] is not make(int, True)["default"]


async def test_a_function_that_is_reloaded_in_place_is_described_again():
    def old():
        return "old"

    def new(n=2):
        return n

    await call_tool(old)
    old.__code__, old.__defaults__ = new.__code__, new.__defaults__
    assert await call_tool(old, n=3) == 3


async def test_a_repeated_name_is_refused(agent):
    with pytest.raises(errors.DuplicateToolNameError, match="search"):
        await agent(ask)(tools=[search, search])


async def test_an_agent_is_a_tool_under_its_id(model):
    @create_agent(id="expert")
    async def handler(question: str):
        """Ask an expert."""
        return await ask(question)

    model.sequence(calls_tool("expert", question="Why?"), "Because.")
    await asker.fork(model=model)(tools=[handler])
    assert model.calls[0].options.tools[0]["description"] == "Ask an expert."
    assert (model.calls[1].input, tool_replies(model)) == ("Why?", ["Because."])


async def test_calls_run_concurrently_and_replies_keep_their_order(model):
    second_done = asyncio.Event()

    async def step(n: int):
        await second_done.wait() if n == 1 else second_done.set()
        return n

    model.sequence([calls_tool("step", n=1), calls_tool("step", n=2)])
    await asker.fork(model=model)(tools=[step])
    assert tool_replies(model) == ["1", "2"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (calls_tool("nope"), "There is no tool 'nope'. The tools: search, fail."),
        (streams(ToolCallChunk(0, "c", "search", '{"query": ')), "Invalid JSON"),
        (streams(ToolCallChunk(0, "c", "search", "[" * 5000)), "Invalid JSON"),
        (calls_tool("search", limit="many"), "query: Field required; limit: "),
        (calls_tool("fail", how=0), "ValueError: bad"),
        (calls_tool("fail", how=1), "SystemExit: 2"),
        (calls_tool("fail", how=2), "StopIteration"),
    ],
)
async def test_a_failed_call_goes_back_to_the_model_and_uses_no_retry(model, call, message):
    def fail(how: int):
        raise [ValueError("bad"), SystemExit(2), StopIteration()][how]

    model.sequence(call)
    assert await asker.fork(model=model, max_retries=0)(tools=[search, fail]) == "ok"
    assert message in tool_error(model)
    assert events("tool:call:end")[0].data["status"] == "error"


@pytest.mark.parametrize(
    "error",
    [
        errors.BudgetExceededError("cap"),
        errors.MaxDepthExceededError("deep"),
        errors.AfterPromptAgentError("misuse"),
        ExceptionGroup("group", [errors.BudgetExceededError("cap")]),
        asyncio.CancelledError(),
    ],
)
async def test_some_errors_end_the_run_and_stop_the_other_calls(model, error):
    async def fail():
        raise error

    model.sequence([calls_tool("forever"), calls_tool("fail")])
    with pytest.raises(type(error)):
        await asker.fork(model=model)(tools=[forever, fail])
    assert len(model.calls) == 1
    assert not other_tasks()


async def test_the_order_is_validation_then_equipped_then_augmented_then_handler(agent, model):
    seen = []

    def layer(name):
        async def middleware(ctx, next):
            seen.append((ctx.tool_name, ctx.definition.description, ctx.input["limit"]))
            ctx.input["query"] += name
            return await next()

        return middleware

    @agent
    async def parent():
        equip_tool(augment_tool(search, [layer("c"), layer("d")]), [layer("a"), layer("b")])
        await ask()

    model.sequence([calls_tool("search", query=">", limit="1"), calls_tool("search")])
    await parent()
    assert tool_replies(model)[0] == '[">abcd"]'
    assert seen == [("search", "Search the web.", 1)] * 4


async def test_middleware_can_block_a_call_and_write_to_memory(agent, model):
    async def remember(ctx, next):
        result = await next()
        equip_memory("history", [])[1](lambda history: [*history, result])
        return result

    async def guard(ctx, next):
        return "Too long." if len(ctx.input["query"]) > 3 else next()  # needs no await

    @agent
    async def parent():
        equip_tool(search, middleware=[remember, guard])
        await ask()
        return equip_memory("history")[0]

    model.sequence(calls_tool("search", query="long"), calls_tool("search", query="a", limit=1))
    assert await parent() == ["Too long.", ["a"]]


async def test_call_tool_runs_middleware_returns_the_raw_value_and_raises():
    async def as_set(ctx, next):
        return set(await next())

    async with run_with() as run:
        assert await call_tool(augment_tool(search, [as_set]), query="a") == {"a"}
        with pytest.raises(errors.ToolArgumentsError):
            await call_tool(search)
    assert [span.status for span in run.trace.find("tool:call")] == ["ok", "error"]


@pytest.mark.parametrize(
    ("parameters", "rest"),
    [
        (
            "Args:\n    city: Its name,\n\n        in full.\n",
            "Returns:\n    Kelvin.\n\nNote: cached.",
        ),
        (
            "Parameters\n----------\ncity : str\n    Its name\n",
            "Returns\n-------\nint\n    Kelvin.",
        ),
        (":param city: Its name,\n    in full.\n:type city: str", ":returns: Kelvin."),
    ],
)
def test_a_description_has_all_of_the_docstring_but_the_parameters(parameters, rest):
    def heat(city: str): ...

    heat.__doc__ = f"The temperature.\n\n{parameters}\n{rest}"
    assert tool(heat).description == f"The temperature.\n\n{rest}"
    assert tool(heat).parameters["properties"]["city"]["description"].startswith("Its name")

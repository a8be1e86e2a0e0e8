import asyncio
import re

import pytest
from pydantic import BaseModel

from rejelly_nb import (
    errors,
    last_run,
)
from rejelly_nb.models import Price, Text, Usage
from rejelly_nb.testing import MockModel, calls_tool, forbid_real_models, streams
from tests.core.support import (
    asker,
)


async def answers(model, *texts, **options):
    return [await asker.fork(model=model)(text, **options) for text in texts]


async def test_the_sequence_comes_first_then_rules_then_the_default():
    model = MockModel("default").when(input="refund").then("rule").sequence("first")
    assert await answers(model, "a refund", "a refund", "other") == ["first", "rule", "default"]


@pytest.mark.parametrize(
    "matcher", ["order 7", re.compile(r"\d$"), {"text": "order 7"}, lambda call: "7" in call.input]
)
async def test_a_rule_matches_text_a_pattern_arguments_or_a_predicate(matcher):
    model = MockModel("no").when(input=matcher).then("yes")
    assert await answers(model, "order 7", "order x") == ["yes", "no"]


async def test_a_rules_replies_come_in_turn_and_still_match_after_a_correction():
    model = MockModel().when(input="count").then("many", 3)
    assert await answers(model, "count", "count", schema=int) == [3, 3]
    assert len(model.calls) == 3


async def test_a_reply_may_be_a_value_a_stream_or_a_function():
    class Point(BaseModel):
        x: int

    async def later(call):
        return {"x": len(call.input)}

    model = MockModel().sequence(Point(x=1), streams('{"x"', ": 2}"), later)
    assert [point.x for point in await answers(model, "a", "b", "ccc", schema=Point)] == [1, 2, 3]


@pytest.mark.parametrize("reply", [KeyError, KeyError("x"), streams("half", KeyError("x"))])
async def test_a_reply_may_be_an_exception(reply):
    with pytest.raises(KeyError):
        await answers(MockModel(reply), "a")


async def test_with_no_reply_the_error_quotes_the_input():
    with pytest.raises(errors.ModelConfigError, match="'surprise'"):
        await answers(MockModel(), "surprise")


async def test_calls_are_recorded():
    def add(a: int, b: int):
        return a + b

    model = MockModel("ok").sequence(calls_tool("add", a=1, b=2))
    await answers(model, "sum", tools=[add])
    first, second = model.calls
    assert (first.input, first.arguments["text"], first.options.tools[0]["name"]) == (
        "sum",
        "sum",
        "add",
    )
    assert second.messages[-1]["content"] == "3"


async def test_usage_and_price_are_booked_under_the_name_mock():
    await answers(MockModel("ok", usage=Usage(1000, 100), price=Price(1, 10)), "a")
    (item,) = last_run().usage.items
    assert (item.provider, item.name, last_run().usage.cost_usd) == ("mock", "mock", 0.002)


@pytest.mark.parametrize("delays", [{"delay": 60}, {"chunk_delay": 60}])
async def test_a_delay_holds_the_reply_back(delays):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(answers(MockModel("ok", **delays), "a"), 0.01)


async def test_real_models_can_be_forbidden():
    class Real:
        id = provider = "real"

        async def stream(self, messages, options):
            yield Text("real")

    with forbid_real_models():
        assert await answers(MockModel("ok"), "a") == ["ok"]
        with pytest.raises(errors.RealModelForbiddenError):
            await answers(Real(), "a")
    assert await answers(Real(), "a") == ["real"]

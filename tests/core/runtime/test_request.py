"""A request is reserved and booked as the model that served it, whatever middleware does."""

import pytest

from rejelly_nb import augment_model, last_run, map_agent
from rejelly_nb.errors import BudgetExceededError, RealModelForbiddenError
from rejelly_nb.models import (
    ModelAdapter,
    OpenAIModel,
    Price,
    StreamOptions,
    Text,
    Usage,
    with_limit,
)
from rejelly_nb.testing import MockModel, forbid_real_models
from tests.jobs.agents import echo
from tests.models.helpers import answer, ask, rows


def priced(name, dollars):
    return MockModel(name, id=name, usage=Usage(1, 0), price=Price(dollars * 1e6, 0))


def bills(run):
    return [(row["model"], row["costs"].get("nano_usd", 0) / 1e9) for row in rows(run)]


def setting(model):
    async def switch(ctx, next):
        ctx.model = model
        async for event in next():
            yield event

    return switch


def streaming_from(model):
    async def divert(ctx, next):
        async for event in model.stream(ctx.messages, StreamOptions()):
            yield event

    return divert


@pytest.mark.parametrize("middleware", [setting, streaming_from])
async def test_a_dearer_model_that_middleware_chooses_is_reserved_and_booked(middleware):
    model = augment_model(priced("cheap", 1), [middleware(dear := priced("dear", 5))])
    run = await ask(model, budget=5)
    assert (run.value.data, bills(run)) == ("dear", [("dear", 5)])
    with pytest.raises(BudgetExceededError):
        await ask(model, budget=4)
    assert len(dear.calls) == 1


async def test_each_request_that_middleware_makes_is_booked():
    async def second_thoughts(ctx, next):
        [event async for event in next()]
        async for event in next():
            yield event

    run = await ask(augment_model(priced("m", 1), [second_thoughts]))
    assert bills(run) == [("m", 1), ("m", 1)]
    assert run.trace.find("turn")[0].data["nano_usd"] == 2 * 10**9


async def test_middleware_that_answers_by_itself_costs_nothing():
    async def canned(ctx, next):
        yield Text("Canned.")

    run = await ask(augment_model(priced("m", 1), [canned]))
    assert (run.value.data, run.usage.cost_usd) == ("Canned.", 0)


async def test_middleware_can_not_reach_a_real_model_while_those_are_forbidden():
    real = OpenAIModel("m", base_url="http://127.0.0.1:1")
    with forbid_real_models(), pytest.raises(RealModelForbiddenError):
        await ask(augment_model(MockModel("OK"), [setting(real)]))


async def passing(ctx, next):
    async for event in next():
        yield event


@pytest.mark.parametrize("base", [object, ModelAdapter])
@pytest.mark.parametrize("middleware", [[], [passing]])
async def test_an_adapter_that_streams_from_another_is_booked_once_as_itself(base, middleware):
    class Proxy(base):
        id = provider = "proxy"

        def stream(self, messages, options):
            return priced("inner", 1).stream(messages, options)

        def calculate_cost(self, usage):
            return {"nano_usd": 3 * 10**9}

    model = augment_model(Proxy(), middleware) if middleware else Proxy()
    assert await answer(model, budget=3) == "inner"
    assert bills(last_run()) == [("proxy", 3)]


async def test_middleware_that_may_change_a_reply_is_part_of_its_key_and_a_limit_is_not():
    model = MockModel("OK")
    for each in (model, augment_model(model, [with_limit(rpm=100)])):
        await map_agent(echo, ["a"], model=each)
    assert len(model.calls) == 1
    for _ in range(2):
        await map_agent(echo, ["a"], model=augment_model(model, [passing]))
    assert len(model.calls) == 2

"""A request is reserved and booked as the model that served it, whatever middleware does."""

import asyncio
import pickle
from contextlib import suppress
from dataclasses import replace

import cloudpickle
import pytest

from rejelly_nb import augment_model, last_run, map_agent, run_with
from rejelly_nb.errors import (
    BudgetExceededError,
    ModelError,
    OutputTruncatedError,
    RealModelForbiddenError,
)
from rejelly_nb.models import (
    Finish,
    ModelAdapter,
    OpenAIModel,
    Price,
    StreamOptions,
    Text,
    Usage,
    with_limit,
)
from rejelly_nb.testing import MockModel, forbid_real_models
from tests.jobs.agents import echo, texts
from tests.models.helpers import answer, ask, chat, rows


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


async def test_the_key_has_the_constants_of_middleware_but_not_what_it_collects():
    def suffix(text, log):
        async def add(ctx, next):
            log.append(ctx)
            async for event in next():
                yield event
            yield Text(text)

        return add

    model, log = MockModel("OK"), []
    for text in "XXY":
        out = await map_agent(echo, ["a"], model=augment_model(model, [suffix(text, log)]))
        assert out.value[0] == f"OK{text}"
    assert len(model.calls) == 2


@pytest.mark.parametrize("budget", [None, 5])
async def test_a_limit_that_middleware_sets_is_the_users_own(budget):
    async def brief(ctx, next):
        ctx.options = replace(ctx.options, max_tokens=20)
        async for event in next():
            yield event

    model = MockModel("OK", usage=Usage(1, 100), price=Price(1, 1))
    with pytest.raises(OutputTruncatedError, match="max_tokens=20"):
        await ask(augment_model(model, [brief]), budget=budget)
    assert [call.options.max_tokens for call in model.calls] == [20]


class Plain:
    id = provider = "plain"

    async def stream(self, messages, options):
        yield Text("plain")
        yield Usage(1, 0)


@pytest.mark.parametrize("as_a_fallback", [False, True])
async def test_a_plain_class_that_middleware_calls_is_booked_and_stopped_by_a_cap(as_a_fallback):
    async def route(ctx, next):
        if as_a_fallback:
            with suppress(ModelError):
                await anext(next())
        async for event in Plain().stream(ctx.messages, ctx.options):
            yield event

    down = MockModel(ModelError("Down."), usage=Usage(1, 0), price=Price(1e6, 0))
    with pytest.raises(BudgetExceededError):
        async with run_with(model=augment_model(down, [route]), budget=3) as run:
            for _ in range(10):
                await chat()
    assert run.usage.cost_usd == 3


async def test_middleware_sees_the_users_own_object():
    seen = []

    async def look(ctx, next):
        seen.append(ctx.model)
        async for event in next():
            yield event

    await ask(augment_model(model := Plain(), [look]))
    assert seen == [model]


@pytest.mark.parametrize(
    ("stop", "status"), [("end", "ok"), ("early", "cancelled"), ("raise", "error")]
)
async def test_a_request_that_middleware_stops_reading_says_why(stop, status):
    async def impatient(ctx, next):
        async for event in next():
            yield event
            if stop == "raise":
                raise ModelError("Rejected.")
            if stop == "early" or isinstance(event, Finish):
                return

    with suppress(ModelError):
        await ask(augment_model(MockModel("OK"), [impatient]))
    assert [row["status"] for row in rows(last_run())] == [status]
    assert last_run().trace.find("model:call")[0].status == status


@pytest.mark.parametrize("judge", ["an agent", "a stream"])
async def test_a_judge_inside_an_open_request_does_not_wait_for_that_request(judge):
    second = MockModel("Fine.", id="judge", price=Price(1, 2))

    async def judged(ctx, next):
        async for event in next():
            yield event
            if isinstance(event, Finish) and judge == "an agent":
                await echo.fork(model=second)("Is it fine?")
            elif isinstance(event, Finish):
                [verdict async for verdict in second.stream(ctx.messages, StreamOptions())]

    model = augment_model(MockModel("OK", price=Price(1, 2), delay=0.001), [judged])
    async with asyncio.timeout(20):
        out = await map_agent(echo, texts(30), model=model, budget=0.05)
    assert (set(out.run_status), len(second.calls)) == ({"ok"}, 30)


def test_an_adapter_from_a_notebook_can_be_sent_to_a_worker():
    class Local(ModelAdapter):
        id = provider = "local"

        async def stream(self, messages, options):
            yield Text("There.")

    assert echo.fork(model=pickle.loads(cloudpickle.dumps(Local()))).run_sync("Hi") == "There."

"""Ways that a call might get round a cap, or a cap might change what a user pays or sees."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
from PIL import Image

from rejelly_nb import (
    augment_model,
    create_agent,
    equip_budget,
    equip_instruction,
    last_run,
    map_agent,
    prompt_agent,
    reborn,
    run_with,
    usage_frame,
)
from rejelly_nb.errors import AmbiguousCapError, BudgetExceededError
from rejelly_nb.models import Price
from rejelly_nb.testing import MockModel
from tests.jobs.agents import CENT, cent_model, echo, texts
from tests.models.helpers import answer, ask, chat, until
from tests.support.billing import PRICE, Provider, order
from tests.support.openai_server import Fail, Raw, Say, chunk


def in_a_pool(work):
    def attempt(text):
        with suppress(BudgetExceededError):
            work(text)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(attempt, texts(20)))


@pytest.mark.parametrize("how", ["a call", "a run", "a job"])
def test_work_in_a_thread_pool_is_under_the_innermost_cap(how):
    def work(text):
        if how == "a job":
            asyncio.run(map_agent(agent, [text]))
            return
        with run_with() if how == "a run" else nullcontext():
            agent.run_sync(text)

    agent = echo.fork(model=(model := cent_model()))
    with run_with(budget=1), run_with(budget=5 * CENT) as run:
        in_a_pool(work)
    assert (len(model.calls), run.usage.cost_usd) == (5, 5 * CENT)


async def test_work_in_a_thread_pool_is_under_its_agents_cap():
    @create_agent(model=(model := cent_model()))
    async def boss():
        equip_budget(max_usd=5 * CENT)
        in_a_pool(echo.run_sync)

    await boss()
    assert len(model.calls) == 5


def test_runs_with_their_own_caps_in_their_own_threads_stay_apart():
    def work(text):
        with run_with(model=model, budget=CENT):
            echo.run_sync(text)

    model = cent_model(delay=0.01)
    in_a_pool(work)
    assert len(model.calls) == 20


def test_with_several_capped_runs_open_a_call_in_a_thread_pool_is_refused():
    agent, opened, done = echo.fork(model=(model := cent_model())), *map(threading.Barrier, (2, 2))

    def other_run():
        with run_with(budget=1):
            opened.wait()
            done.wait()

    with ThreadPoolExecutor(2) as pool, run_with(budget=2):
        pool.submit(other_run)
        opened.wait()
        refusal = pool.submit(agent.run_sync, "Hi").exception()
        done.wait()
    assert isinstance(refusal, AmbiguousCapError)
    assert not model.calls


def test_a_thread_is_free_again_once_the_capped_run_has_ended():
    agent = echo.fork(model=cent_model())
    with run_with(budget=0):
        pass
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(agent.run_sync, "Hi").result() == "HI"


async def test_no_request_starts_after_a_run_is_cancelled():
    async def work():
        async with run_with(model=model) as run:
            run.cancel()
            await echo("Hi")

    model = cent_model()
    await asyncio.gather(*(asyncio.create_task(work()) for _ in range(50)), return_exceptions=True)
    assert not model.calls


async def test_cancelling_stops_a_reborn_loop_that_never_waits():
    @create_agent(model=(model := cent_model()))
    async def restless():
        await echo("Hi")
        if len(model.calls) == 3:
            last_run().cancel()
        return reborn()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(restless())
    assert len(model.calls) == 3


@pytest.mark.parametrize(("calls", "shapes_reply"), [(5, True), (1, False)])
async def test_middleware_may_ask_a_judge_under_a_small_cap(server, calls, shapes_reply):
    judge = echo.fork(id="judge", model=server.model(price=PRICE))

    async def judged(ctx, next):
        async for event in next():
            if event.type == "text":
                await judge("Is this polite?")
            yield event

    judged.shapes_reply = shapes_reply
    model = augment_model(server.model(price=PRICE), [judged])
    async with asyncio.timeout(10), run_with(model=model, budget=0.05) as run:
        await asyncio.gather(*(chat() for _ in range(calls)))
    assert run.usage.call_count == len(server.requests) == 2 * calls


@pytest.mark.parametrize("how", ["streams from it", "sets ctx.model"])
async def test_a_dearer_model_that_middleware_picks_is_reserved_and_priced(how):
    async def escalate(ctx, next):
        ctx.model = dear if how == "sets ctx.model" else ctx.model
        events = next() if how == "sets ctx.model" else dear.stream(ctx.messages, ctx.options)
        async for event in events:
            yield event

    dear = cent_model(id="dear")
    model = augment_model(MockModel("cheap", price=Price(0.001, 0.001)), [escalate])
    with pytest.raises(BudgetExceededError):
        async with run_with(model=model, budget=2.5 * CENT) as run:
            await asyncio.gather(*(echo(text) for text in texts(5)))
    assert len(dear.calls) == 2
    assert usage_frame(run).query("cost_usd > 0").model.tolist() == ["dear", "dear"]


async def test_an_interrupted_call_keeps_its_bound_against_the_cap(server):
    server.default = provider = Provider(pace=30)
    async with run_with(model=server.model(price=PRICE), budget=1) as run:
        first = asyncio.create_task(chat(order(0, 90_000, hidden=True)))
        await until(lambda: server.active)
        first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        assert run.usage.unconfirmed_usd >= provider.usd > 0.5
        provider.pace = 0
        with pytest.raises(
            BudgetExceededError, match=r"up to \$0.6\d* more in calls with no final"
        ):
            await chat(order(1, 90_000, hidden=True))
    assert provider.usd <= 1


async def test_replies_with_no_counts_in_chinese_stay_under_the_cap(server):
    server.default = provider = Provider(pace=0)
    orders = [order(n, 2_000, counted=False, text="重复扣款" * 500) for n in range(200)]
    async with run_with(model=server.model(price=PRICE), budget=1) as run:
        await asyncio.gather(*map(chat, orders), return_exceptions=True)
    assert 0.2 < provider.usd <= run.usage.unconfirmed_usd <= 1


async def test_one_broken_stream_does_not_use_up_a_small_cap(server):
    server.default = Provider()
    async with run_with(model=server.model(price=PRICE), budget=0.3):
        await chat(order(0, breaks=True))
        await chat(order(1))
    assert len(server.requests) == 3


async def test_long_replies_under_another_cap_do_not_refuse_a_short_one(server):
    server.default, model = Provider(pace=0), server.model(price=PRICE)
    for number in range(10):
        await ask(model, order(number, 20_000, hidden=True), budget=1)
    assert (await ask(model, order(10), budget=0.15)).status == "ok"


THINKING = chunk({"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]})
EARLY_COUNT = chunk({"content": "OK"}, usage={"prompt_tokens": 9, "completion_tokens": 1})


@pytest.mark.parametrize(
    "reply",
    [
        Fail(504),
        Raw([{"error": {"message": "Stopped.", "code": "content_filter"}}]),
        Raw([THINKING, {"error": {"message": "Slow down.", "code": 429}}]),
        Raw([EARLY_COUNT, chunk(finish="stop")], then="drop", pace=0.01),
    ],
)
async def test_a_failure_that_may_follow_the_models_work_is_unconfirmed(server, reply):
    server.default = reply
    async with run_with(model=server.model(price=PRICE, retries=0), budget=1) as run:
        await asyncio.gather(chat(), return_exceptions=True)
    assert run.usage.unconfirmed_usd >= server.requests[0].limit * PRICE.output / 1e6


def looking_at(images):
    @create_agent
    async def look():
        for image in images:
            equip_instruction(image)
        return await prompt_agent()

    return look


async def test_images_are_bounded_from_their_sizes(server):
    model = server.model(price=Price(20, 20))
    async with run_with(model=model, budget=5):
        assert await looking_at([Image.new("RGB", (640, 480), n) for n in range(12)])() == "OK"
    with pytest.raises(BudgetExceededError):
        async with run_with(model=model, budget=2):
            await looking_at([Image.new("1", (10_000, 8_000))])()
    assert len(server.requests) == 1


ENCRYPTED = {"type": "reasoning.encrypted", "data": "x"}
ITEM = {"type": "response.output_item.done", "item": {"type": "reasoning", "id": "r"}}
TEXT = {"type": "response.output_text.delta", "delta": "OK"}
END = {"type": "response.completed", "response": {"status": "completed", "output": []}}


@pytest.mark.parametrize(
    ("api", "blocks"),
    [
        (
            "chat",
            [chunk({"reasoning_details": [ENCRYPTED]})] * 30 + [chunk({"content": "OK"}, "stop")],
        ),
        ("responses", [ITEM] * 30 + [TEXT, END]),
    ],
)
async def test_a_stream_of_hidden_reasoning_is_alive(server, api, blocks):
    server.script(Raw(blocks, pace=0.04))
    assert await answer(server.model(api=api, timeout=0.8)) == "OK"
    assert len(server.requests) == 1


async def test_a_users_own_limit_bounds_a_call_with_no_count(server):
    server.script(Raw([chunk({"content": "Half"})], then="drop", pace=0.01), Say(usage=(1, 0)))
    run = await ask(server.model(price=Price(0, 1_000), max_tokens=50), budget=1)
    assert run.usage.unconfirmed_usd == 0.05

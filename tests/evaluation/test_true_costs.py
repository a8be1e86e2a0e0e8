"""`estimate` and `compare` give what rows would cost and take today, whatever happened earlier."""

import pytest

from rejelly_nb import compare, create_agent, estimate, map_agent
from rejelly_nb.models import Price
from tests.jobs.agents import echo, texts
from tests.support.caching import CachingProvider, caching_model, long_text
from tests.support.openai_server import Fail, Say, server  # noqa: F401


@pytest.mark.parametrize("slip", [None, Price(0.001, 0.001)])
async def test_stored_replies_are_valued_at_todays_price(server, slip):  # noqa: F811
    server.default = Say("OK", usage=(900, 100))
    await map_agent(echo, texts(10), model=server.model(price=slip))
    model = server.model(price=Price(1, 1))
    assert (await estimate(echo, texts(10), model=model)).cost_usd == pytest.approx(0.01)
    assert (await compare(echo, texts(10), model=model)).table.cost_per_1k_usd.item() == 1
    assert len(server.requests) == 10


async def test_replies_that_fit_a_new_max_tokens_are_reused(server):  # noqa: F811
    server.default = lambda request: "word " * (300 if request.prompt == "row 0" else 10)
    await map_agent(echo, texts(10), model=server.model())
    out = await map_agent(echo, texts(10), model=server.model(max_tokens=200))
    assert [request.prompt for request in server.requests[10:]] == ["row 0"]
    assert out.run_status.tolist() == ["error", *["ok"] * 9]


async def test_rows_that_the_server_refuses_do_not_make_a_model_look_cheap(server):  # noqa: F811
    reply = Say("OK", usage=(900, 100))
    server.default = lambda request: Fail(400) if int(request.prompt[-1]) % 2 else reply
    model = server.model(price=Price(1, 1))
    assert (await estimate(echo, texts(1000), model=model)).cost_usd == pytest.approx(1)
    summary = (await compare(echo, texts(20), model=model)).table
    assert (summary.failed.item(), summary.cost_per_1k_usd.item()) == (10, pytest.approx(1))


async def test_waiting_for_a_cap_is_not_a_models_latency(server):  # noqa: F811
    server.default = Say("OK", usage=(1, 1), delay=0.05)
    model = server.model(price=Price(0, 1_000), max_tokens=100)
    paid = await compare(echo, texts(40), model=model, budget=0.15, concurrency=40)
    reused = await compare(echo, texts(40), model=model, budget=0.15, concurrency=40)
    assert server.most_active <= 2
    for compared in paid, reused:
        assert compared.table.latency_p50_s.item() < paid.rows.run_seconds.median() / 3


async def test_an_estimate_foresees_what_a_cap_does(server):  # noqa: F811
    server.default = Say("OK", usage=(10, 100), delay=0.01)
    options = {"model": server.model(price=Price(0, 100)), "concurrency": 500}
    free = await estimate(echo, texts(500), **options)
    capped = await estimate(echo, texts(500), budget=2.5, **options)
    assert (free.concurrency, free.rows_in_cap, capped.rows_in_cap) == (500, 500, 250)
    assert capped.concurrency < 40
    assert capped.seconds > 5 * free.seconds
    assert "The cap covers about 250 rows." in repr(capped)


@pytest.mark.parametrize("in_a_child", [False, True])
async def test_an_arm_is_no_cheaper_for_following_one_that_filled_the_cache(server, in_a_child):  # noqa: F811
    server.default = provider = CachingProvider()
    models = [caching_model(server, "chat", temperature=each) for each in (0, 1)]

    def arm(model):
        @create_agent
        async def parent(text):
            return await echo.fork(model=model)(text)

        return parent if in_a_child else echo.fork(model=model)

    rows = [long_text(1_500, topic) for topic in "ab"] * 3
    for _ in "paid", "reused":
        result = await compare({"cold": arm(models[0]), "warm": arm(models[1])}, rows)
        assert result.table.cost_per_1k_usd.tolist() == pytest.approx([1.525] * 2, rel=0.001)
    assert provider.reads
    assert "Costs are without prompt caching" in repr(result)
    alone = await compare(arm(models[1]), rows)
    assert alone.table.cost_per_1k_usd.item() < 1.4

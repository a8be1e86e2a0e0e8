import pytest

from rejelly_nb import cost_report, create_agent, estimate, last_run, map_agent
from tests.batches.jobs import PRICE
from tests.jobs.agents import cent_model, echo, texts
from tests.support.anthropic_server import message
from tests.support.openai_server import Say


async def test_the_batch_price_is_what_a_batch_job_then_costs(provider):
    provider.default, model = Say("OK", usage=(1000, 100)), provider.model(price=PRICE)
    guess = await estimate(echo, texts(20), 5, model=model, reuse=False)
    out = await map_agent(echo, texts(20), model=model, batch=True)
    assert guess.batch_usd == pytest.approx(out["run_cost_usd"].sum())
    assert "Cost    $0.06\nBatch   $0.03 with batch=True, which" in repr(guess)
    again = await estimate(echo, texts(20), 5, model=model)
    assert (again.cost_usd, again.batch_usd) == pytest.approx((0.06, 0.03))


async def test_following_the_cost_reports_advice_saves_what_it_promised(provider):
    provider.default, model = Say("OK", usage=(500, 100)), provider.model()
    await map_agent(echo, texts(5), model=model, reuse=False)
    usual, advised = last_run().usage.cost_usd, cost_report(last_run()).savings
    assert advised["advice"].str.contains("batch=True").all()
    await map_agent(echo, texts(5), model=model, batch=True)
    assert usual - last_run().usage.cost_usd == pytest.approx(advised["usd"].sum())
    assert cost_report(last_run()).savings.empty


async def test_only_the_calls_that_can_be_batched_are_halved(openai):
    openai.default, judge = Say("OK", usage=(5000, 0)), echo.fork(model=cent_model())

    @create_agent(model=openai.model(price=PRICE))
    async def checked(text: str) -> str:
        return await judge(await echo(text))

    guess = await estimate(checked, texts(10), 5)
    assert (guess.cost_usd, guess.batch_usd) == pytest.approx((0.2, 0.15))


async def test_it_says_what_missing_the_cache_would_cost(anthropic):
    anthropic.default = message("OK", usage={"cache_read_input_tokens": 10_000})
    guess = await estimate(echo, texts(10), 5, model=anthropic.model())
    assert guess.batch_usd < guess.cost_usd < guess.uncached_batch_usd
    assert "if it misses the cache" in repr(guess)


async def test_a_model_with_no_batch_api_has_no_batch_price():
    guess = await estimate(echo, texts(10), 5, model=cent_model())
    assert guess.batch_usd is None and "batch" not in repr(guess)

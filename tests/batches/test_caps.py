import asyncio
import random

import pytest

from rejelly_nb import create_agent, estimate, last_run, map_agent, run_with
from rejelly_nb.errors import BudgetExceededError, UnpricedModelError
from rejelly_nb.models import Price
from tests.batches.jobs import BATCH_RATES, PRICE, edited, interrupted, ledger_usd
from tests.jobs.agents import cent_model, echo, texts, with_tool
from tests.support.openai_server import Say

BY_THE_WORD = Price(input=0, output=200)  # in a batch, 100 tokens cost a cent


def hundred_words(request):
    return " word" * 100


async def test_a_generous_cap_needs_one_wave(provider):
    await map_agent(echo, texts(50), model=provider.model(price=PRICE), batch=True, budget=5)
    assert provider.sizes == [50] and all(request.limit >= 8192 for request in provider.sent)


async def test_a_tight_cap_learns_from_a_small_wave_and_then_sends_the_rest(openai):
    openai.default, openai.checks = Say("word " * 20), False
    out = await map_agent(echo, texts(300), model=openai.model(price=PRICE), batch=True, budget=0.5)
    assert set(out["run_status"]) == {"ok"}
    assert len(openai.sizes) == 2 and openai.sizes[0] <= 30


@pytest.mark.parametrize("seed", range(3))
async def test_the_worst_case_of_all_that_is_out_stays_under_the_cap(openai, seed):
    lengths, cap, worst = random.Random(seed), 0.1, []

    async def check(http):
        out = [r for batch in openai.batches if not batch.ending for r in batch.requests.values()]
        worst.append(openai.usd(*BATCH_RATES) + sum(request.limit for request in out) * 5e-6)

    openai.hooks["created"], openai.checks = check, False
    openai.default = lambda request: "word " * int(lengths.lognormvariate(4, 1))
    out = await map_agent(echo, texts(400), model=openai.model(price=PRICE), batch=True, budget=cap)
    assert max(worst) <= cap and cap * 0.8 < openai.usd(*BATCH_RATES) <= cap
    assert set(out["run_status"]) == {"ok", "over_budget"}
    assert openai.usd(*BATCH_RATES) == ledger_usd()


async def test_a_reply_that_the_bound_cut_is_asked_for_again(provider):
    provider.default = lambda request: "word " * (3000 if request.prompt == "row 59" else 5)
    out = await map_agent(
        echo, texts(60), model=provider.model(price=PRICE), batch=True, budget=0.3
    )
    assert len(out["value"][59].split()) == 3000 and len(provider.billed) == 61


async def test_a_cap_that_is_too_low_for_a_tool_loop_still_leaves_whole_answers(openai):
    def same(text: str) -> str:
        return text

    model = openai.model(price=PRICE, max_tokens=20)
    out = await map_agent(
        with_tool(same), texts(200), model=model, batch=True, budget=0.006, concurrency=2
    )
    assert out["run_status"].eq("ok").sum() * 2 > len(openai.billed) * 0.7


async def test_a_batch_that_fills_the_cap_is_counted_once_when_it_is_picked_up(provider):
    provider.default = hundred_words
    options = {"model": provider.model(price=BY_THE_WORD, max_tokens=100), "budget": 0.04}
    for _ in range(2):
        provider.calls.clear()
        await interrupted(provider, echo, texts(4), **options)
        assert last_run().progress["unconfirmed_nano_usd"] == 40_000_000
    out = await map_agent(echo, texts(4), batch=True, **options)
    assert set(out["run_status"]) == {"ok"} and provider.sizes == [4]
    assert last_run().progress["unconfirmed_nano_usd"] == 0 and ledger_usd() == 0.04


async def test_after_an_edit_the_cap_counts_the_old_batch(provider):
    provider.default = hundred_words
    options = {"model": provider.model(price=BY_THE_WORD, max_tokens=100), "budget": 0.06}
    await interrupted(provider, echo, texts(4), **options)
    out = await map_agent(edited, texts(4), batch=True, **options)
    assert out["run_status"].eq("ok").sum() == 2 and ledger_usd() == 0.06


async def test_a_pilot_counts_the_batch_of_its_job(openai):
    options = {"model": openai.model(price=BY_THE_WORD, max_tokens=100), "budget": 0.05}
    await interrupted(openai, echo, texts(100), **options)
    with pytest.raises(BudgetExceededError):  # none of its five rows is in the batch
        await estimate(echo, texts(100), 5, **options)


async def test_an_outer_cap_counts_a_batch_that_was_left_until_it_is_booked(openai):
    openai.default, model = Say("word"), openai.model(price=BY_THE_WORD, max_tokens=100)
    async with run_with(budget=0.045) as run:
        openai.holds = True
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                loop = asyncio.get_running_loop()

                async def leave(http):
                    del openai.hooks["retrieve"]
                    loop.call_soon_threadsafe(timeout.reschedule, 0)

                openai.hooks["retrieve"] = leave
                await map_agent(echo, texts(4), model=model, batch=True)
        with pytest.raises(BudgetExceededError):
            await echo.fork(model=cent_model())("a")
        openai.holds = False
        await map_agent(echo, texts(4), model=model, batch=True)
        assert run.account.unconfirmed.nano_usd == 0 and openai.sizes == [4]


async def test_an_ordinary_call_waits_for_the_room_that_a_batch_holds(openai):
    openai.default = Say("word")

    @create_agent(model=openai.model(price=BY_THE_WORD, max_tokens=100))
    async def mixed(text: str) -> str:
        return await (echo.fork(model=cent_model()) if text == "row 4" else echo)(text)

    out = await map_agent(mixed, texts(5), batch=True, budget=0.045, concurrency=1)
    assert set(out["run_status"]) == {"ok"}


async def test_an_unpriced_model_is_refused_under_a_cap(openai):
    with pytest.raises(UnpricedModelError):
        await map_agent(echo, ["a"], model=openai.model("unlisted"), batch=True, budget=1)
    assert not openai.batches

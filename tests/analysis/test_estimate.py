import numpy as np
import pandas as pd
import pytest

from rejelly_nb import create_agent, equip_instruction, estimate, map_agent, prompt_agent
from rejelly_nb.errors import BudgetExceededError, PilotError
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel, streams
from tests.analysis.agents import CENT, cent_model, echo, texts, use_tool, with_tool


@create_agent
async def write(text: str):
    equip_instruction(text)
    return await prompt_agent()


def trial(seed, rows, length_spread, reply_spread):
    """Rows of log-normal length, with replies whose length nothing in the row gives away."""
    random = np.random.default_rng(seed)
    lengths = random.lognormal(4, length_spread, rows).clip(1, 50_000).astype(int)
    replies = random.lognormal(4, reply_spread, rows).astype(int)
    data = [f"{number} {'x' * length}" for number, length in enumerate(lengths)]
    usage = {
        text: Usage(20 + len(text) // 4, int(n)) for text, n in zip(data, replies, strict=True)
    }
    model = MockModel(lambda call: streams("done", usage[call.input]), price=Price(1, 1))
    return data, model, sum(each.total_tokens for each in usage.values()) / 1e6


@pytest.mark.parametrize(("length_spread", "reply_spread"), [(2, 0.3), (1.5, 1.5)])
async def test_the_range_covers_the_true_total_in_nine_trials_of_ten(length_spread, reply_spread):
    covered, widths = [], []
    for seed in range(50):
        data, model, total = trial(seed, 400, length_spread, reply_spread)
        low, high = (await estimate(write, data, model=model, reuse=False)).cost_range
        covered.append(low <= total <= high)
        widths.append(high / low)
    assert np.mean(covered) >= 0.9
    assert np.median(widths) < 4


async def test_the_full_run_reuses_the_pilot_and_its_cap_counts_it():
    sent = []

    def send(text: str):
        sent.append(text)

    clerk, model = with_tool(send), cent_model(use_tool)
    guess = await estimate(clerk, texts(50), sample=10, model=model)
    assert guess.cost_usd == pytest.approx(1)
    assert len(guess.pilot) == 10
    out = await map_agent(clerk, texts(50), model=model, budget=1)
    assert out.run_status.eq("ok").all()
    assert (len(model.calls), len(sent)) == (100, 50)
    assert "$0.20 spent earlier" in out.attrs["summary"]


async def test_a_second_estimate_costs_nothing_and_says_the_same():
    model = cent_model(delay=0.05)
    first, second = [await estimate(echo, texts(160), model=model) for _ in range(2)]
    assert len(model.calls) == 30
    assert second.cost_usd == first.cost_usd
    assert min(first.seconds, second.seconds) >= 160 * 0.05 / 16
    await estimate(echo, texts(160), sample=40, model=model)
    assert len(model.calls) == 40


async def test_rows_that_can_not_run_cost_nothing_and_a_small_frame_is_exact():
    guess = await estimate(echo, pd.Series(["a", None, "b"], [*"xyz"]), model=cent_model())
    assert guess.cost_range == pytest.approx((2 * CENT, 2 * CENT))
    assert list(guess.pilot.index) == ["x", "z"]
    assert repr(guess).startswith("3 rows on mock, from a pilot of 2\nCost    $0.02\n")
    assert (await estimate(echo, [], model=cent_model())).cost_usd == 0


async def test_an_unknown_price_is_not_estimated_as_nothing():
    model = MockModel("x", usage=Usage(9, 1), price=None)
    for _ in range(2):  # live, then reused
        guess = await estimate(echo, texts(100), model=model)
        assert (guess.cost_usd, guess.cost_range, guess.tokens) == (None, None, 1000)
    assert "no known price" in repr(guess)


async def test_a_pilot_that_fails_or_meets_its_cap_gives_no_estimate():
    with pytest.raises(PilotError, match="ValueError: no"):
        await estimate(echo, texts(100), model=MockModel(ValueError("no")))
    with pytest.raises(BudgetExceededError):
        await estimate(echo, texts(100), model=cent_model(), budget=0.1)

import numpy as np
import pandas as pd
import pytest

from rejelly_nb import estimate, map_agent
from rejelly_nb.errors import BudgetExceededError, PilotError
from rejelly_nb.models import LocalModel, Usage
from rejelly_nb.testing import MockModel
from tests.jobs.agents import CENT, cent_model, echo, texts, uneven_rows, use_tool, with_tool


@pytest.mark.parametrize(("length_spread", "reply_spread"), [(2, 0.3), (1.5, 1.5)])
async def test_the_range_covers_the_true_total_in_nine_trials_of_ten(length_spread, reply_spread):
    covered, widths = [], []
    for seed in range(50):
        data, model, total = uneven_rows(seed, 400, length_spread, reply_spread)
        low, high = (await estimate(echo, data, model=model, reuse=False)).cost_range
        covered.append(low <= total <= high)
        widths.append(high / low)
    assert np.mean(covered) >= 0.9
    assert np.median(widths) < 5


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


async def test_a_model_that_takes_one_request_at_a_time_is_timed_so():
    model = cent_model()
    model.requests_at_once = LocalModel.requests_at_once
    assert (await estimate(echo, texts(100), model=model)).concurrency == 1

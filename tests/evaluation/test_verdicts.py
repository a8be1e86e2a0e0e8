"""Whether an arm is better than the first."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from rejelly_nb import compare
from tests.benchmarks import verdicts
from tests.benchmarks.verdicts import ratings, right_or_wrong, similarities
from tests.evaluation.labelling import messages, route, wrong_on
from tests.jobs.agents import cent_model, echo, texts

OLD, NEW = range(40), range(17, 44)  # the new one fixes 17 rows and breaks 4


async def compared(rows=200, **models):
    return await compare(route, messages(rows), models=models, score="label")


async def test_a_gain_is_found_where_the_arms_own_intervals_overlap():
    result = await compared(old=wrong_on(OLD), new=wrong_on(NEW))
    old, new = result.table.itertuples()
    assert new.score_low < old.score_high
    assert (new.fixed, new.broken, new.diff) == (17, 4, pytest.approx(0.065))
    assert new.p_value == pytest.approx(stats.binomtest(17, 21).pvalue)
    assert 0 < new.diff_low < new.diff < new.diff_high < 0.12
    assert pd.isna([old.diff, old.fixed, old.p_value, old.verdict]).all()
    said = "new is better than old. Of 200 rows, it fixed 17 and broke 4 (p = 0.007)."
    assert repr(result).startswith(said)
    assert "old is worse than new." in repr(await compared(new=wrong_on(NEW), old=wrong_on(OLD)))


async def test_more_arms_widen_the_intervals_and_raise_the_p_values():
    two = await compared(old=wrong_on(OLD), new=wrong_on(NEW))
    three = await compared(old=wrong_on(OLD), new=wrong_on(NEW), other=wrong_on(range(41)))
    assert three.table.p_value.iloc[1] == pytest.approx(2 * two.table.p_value.iloc[1])
    assert three.table.diff_low.iloc[1] < two.table.diff_low.iloc[1]


async def test_when_it_cannot_tell_it_names_a_number_of_rows_that_can():
    def arms(rows):
        old, new = (
            {n for n in range(rows) if n % 50 in wrong} for wrong in ((0, 1, 2, 3, 4), (9,))
        )
        return {"old": wrong_on(old), "new": wrong_on(new)}

    result = await compared(50, **arms(50))
    needed = int(result.table.rows_needed.iloc[1])
    assert "Can't tell whether new is better than old." in repr(result)
    assert f"About {needed} rows in all would tell" in repr(result)
    assert 100 < needed < 250
    assert (await compared(needed, **arms(needed))).table.verdict.iloc[1] == "better"


async def test_numbers_get_a_paired_t_test():
    random = np.random.default_rng(1)
    marks = {"a": random.normal(50, 20, 40)}
    marks["b"] = marks["a"] + random.normal(1, 2, 40)
    models = {name: cent_model(name) for name in marks}
    result = await compare(
        echo, pd.DataFrame({"text": texts(40)}), models=models, score=lambda r, a: marks[a][r.name]
    )
    test, arm = stats.ttest_rel(marks["b"], marks["a"]), result.table.iloc[1]
    found = [arm.p_value, arm.diff_low, arm.diff_high]
    assert found == pytest.approx([test.pvalue, *test.confidence_interval()])


async def test_only_rows_that_both_arms_ran_are_paired_and_the_cap_is_shown():
    models = {"old": wrong_on(range(10, 20)), "new": wrong_on(())}
    result = await compare(
        route, messages(20), models=models, score="label", budget=0.03, concurrency=1
    )
    new = result.table.iloc[1]
    assert (new.paired, new.fixed, new.verdict) == (10, 0, "can't tell")
    assert "The cap of $0.03 stopped the comparison, with 10 rows still" in result._repr_html_()
    done = await compare(route, messages(20), models=models, score="label", budget=0.04)
    assert (done.table.verdict.iloc[1], done.caveats) == ("better", [])


async def test_a_p_value_that_was_raised_for_several_arms_says_so():
    old, new = wrong_on(range(30)), wrong_on(range(17, 34))
    result = await compared(40, old=old, new=new, third=wrong_on(()))
    assert "fixed 17 and broke 4 (p = 0.014, allowing for 2 comparisons)." in repr(result)


async def test_the_cheapest_arm_must_be_shown_to_be_good_enough():
    models = {"big": wrong_on((), 9), "mid": wrong_on((), 3), "tiny": wrong_on(range(40), 1)}
    assert (await compared(30, **models)).cheapest() == ("route", "big")
    result = await compared(300, **models)
    assert result.table.loc[result.cheapest(), "cost_per_1k_usd"] == 3
    assert result.cheapest(within=0.25) == ("route", "tiny")
    assert result.cheapest(than="tiny") == ("route", "tiny")
    with pytest.raises(ValueError, match="within is a loss"):
        result.cheapest(-0.02)


async def test_the_cheapest_arm_is_measured_against_the_first_unless_the_best_is_named():
    models = {"tiny": wrong_on(range(40), 1), "big": wrong_on((), 9), "mid": wrong_on((), 3)}
    result = await compared(300, **models)
    assert result.cheapest() == ("route", "tiny")
    assert result.cheapest(than=result.table.score.idxmax()) == ("route", "mid")


async def test_equal_numbers_on_a_few_rows_do_not_show_that_an_arm_is_as_good():
    models = {"big": wrong_on((), 9), "tiny": wrong_on((), 1)}
    result = await compare(route, messages(5), models=models, score=lambda row, answer: 0.7)
    assert result.cheapest() == ("route", "big")


async def test_an_arm_with_no_price_is_not_passed_over_in_silence():
    result = await compared(10, big=wrong_on((), 9), free=wrong_on((), None, id="free"))
    with pytest.raises(ValueError, match=r"'free'.*unknown"):
        result.cheapest(within=1)


@pytest.mark.parametrize("kind", [right_or_wrong, ratings, similarities])
def test_the_statistics_hold_on_simulated_scores(kind):
    # Without the correction for five arms, about 15% would be false alarms.
    assert verdicts.false_alarms(kind, rows=400, arms=5, count=120) <= 0.09
    assert verdicts.coverage(kind, 60, broken=0.03, fixed=0, arms=2, count=120) >= 0.91
    assert verdicts.accepted(kind, 60, loss=0.021, arms=2, count=120) <= 0.05
    assert 0.65 <= verdicts.power(kind, broken=0.04, fixed=0.07, count=120)[1] <= 0.97

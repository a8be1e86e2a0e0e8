from math import comb

import numpy as np
import pytest

from rejelly_nb.student.audit import FAILED, RISK, UNASKED, Audit, most_mistakes, risk_of
from rejelly_nb.student.classifier import Guesses


@pytest.mark.parametrize(("rows", "sampled"), [(10, 1), (40, 15), (200, 30), (25, 25)])
def test_whatever_the_mistakes_are_the_bound_is_below_them_no_more_often_than_its_risk(
    rows, sampled
):
    bounds = [most_mistakes(rows, sampled, found, 0.04) for found in range(sampled + 1)]
    for mistakes in range(rows + 1):
        misleading = (found for found, bound in enumerate(bounds) if bound < mistakes)
        ways = sum(comb(mistakes, n) * comb(rows - mistakes, sampled - n) for n in misleading)
        assert ways <= 0.04 * comb(rows, sampled)


def test_the_bound_is_no_looser_than_it_must_be():
    assert most_mistakes(100, 100, 7, 0.05) == 7
    # With no mistake in 59 of very many rows, it is 1 - 0.05 ** (1 / 59) of them.
    assert most_mistakes(1_000_000, 59, 0, 0.05) == pytest.approx(49_508, abs=3)


def test_the_risks_of_any_number_of_audits_stay_within_the_promise():
    assert sum(map(risk_of, range(15))) < RISK == 0.05


def test_each_mistake_that_the_agent_replaces_lowers_the_bound_and_a_failure_is_a_mistake():
    guesses = Guesses(np.zeros(1_000, int), np.ones(1_000))
    audit = Audit(np.arange(1_000), np.arange(100), guesses, 0.04)
    answers = np.full(1_000, UNASKED)
    answers[:100] = [1, FAILED] + [0] * 98
    before = audit.most_mistakes_left(answers)
    answers[100:110] = [1] * 3 + [0] * 7
    assert before == most_mistakes(1_000, 100, 2, 0.04) - 2
    assert audit.most_mistakes_left(answers) == before - 3

from copy import deepcopy
from itertools import product

import numpy as np
import pytest

from rejelly_nb.student.audit import FAILED, RISK, Audit, Bet, risk_of
from rejelly_nb.student.forecast import Goal, forecast


def audit_of(rows, risk=0.05):
    return Audit(np.zeros(rows, int), np.arange(rows), risk)


def endings(audit, left, rounds, chance=1.0, was_false=False):
    """Every way that the coins can fall, for rows that are all mistakes. The bets adapt."""
    if not rounds or not left:
        yield chance, was_false, np.exp(audit.staked * left - audit.owed)
        return
    chances = np.linspace(0.3 if left % 2 else 0.5, 0.8, left)
    bet = Bet(-np.log1p(-0.9 * chances.min()), chances)
    for coins in map(np.array, product([True, False], repeat=left)):
        after = deepcopy(audit)
        still = left - len(after.draw(bet, np.where(coins, 0, 0.99)))
        after.settle(np.ones(len(audit.guesses), int))
        odds = chance * np.where(coins, chances, 1 - chances).prod()
        yield from endings(after, still, rounds - 1, odds, was_false or after.most_mistakes < still)


@pytest.mark.parametrize(("mistakes", "risk"), [(2, 0.3), (4, 0.3), (5, 0.1), (5, 0.05)])
def test_the_game_is_fair_and_no_round_has_a_false_bound_more_often_than_the_risk(mistakes, risk):
    chances, was_false, wealth = np.array(list(endings(audit_of(mistakes, risk), mistakes, 3))).T
    assert chances.sum() == pytest.approx(1) and chances @ wealth == pytest.approx(risk)
    assert 0 < chances @ was_false <= risk


def test_mistakes_that_hide_in_the_rows_of_least_chance_escape_no_more_often_than_the_risk():
    doubts, answers = np.repeat([0.4, 0.001], [100, 900]), np.repeat([0, 1], [930, 70])
    goal, random, escapes = Goal(50, -np.log(0.05)), np.random.default_rng(0), 0
    bet = forecast(doubts, goal).bet(doubts, goal, 1)
    for _ in range(2_000):
        audit = audit_of(1_000)
        found = answers[audit.draw(bet, random.random(1_000))].sum()
        audit.settle(answers)
        escapes += audit.most_mistakes < 70 - found
    assert bet.chances[0] > 3 * bet.chances[-1] and 0 < escapes <= 0.05 * 2_000


def test_a_mistake_in_a_row_sure_to_be_drawn_lowers_the_bound_by_one_and_a_failure_is_a_mistake():
    audit, answers = audit_of(1_000), np.zeros(1_000, int)
    audit.draw(Bet(0.1, np.full(1_000, 0.2)), np.linspace(0, 1, 1_000))
    audit.settle(answers)
    assert audit.most_mistakes == 29  # log(20) / 0.1
    answers[-3:] = [1, FAILED, 0]
    audit.draw(Bet(0, np.repeat([0.0, 1.0], [797, 3])), np.full(800, 0.5))
    audit.settle(answers)
    assert audit.most_mistakes == 27


@pytest.mark.parametrize("share", [0.25, 1])
@pytest.mark.parametrize("goal", [Goal(4, 3), Goal(500, 3), Goal(50, 40, 0.5), Goal(50, -1, 0.01)])
def test_whatever_the_doubts_are_each_row_has_more_than_the_least_fair_chance(goal, share):
    for doubts in (np.geomspace(1e-9, 1, 2_000), np.ones(2_000), np.full(7, 1e-6), np.zeros(9)):
        stake, chances = forecast(doubts, goal).bet(doubts, goal, share)
        assert stake > 0 and (chances > 1 - np.exp(-stake)).all() and (chances <= 1).all()


def test_the_risks_of_any_number_of_audits_stay_within_the_promise():
    assert sum(map(risk_of, range(12))) < RISK == 0.05

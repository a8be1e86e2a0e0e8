import numpy as np
import pytest

from rejelly_nb.student import classifier
from rejelly_nb.student import course as courses
from tests.support.simulation import FAILS, KINDS, follow, make_data, run_trial


def test_agreement_falls_short_in_no_more_than_one_trial_in_twenty():
    """The quick form of tests/benchmarks/promise.py."""
    cases = enumerate((kind, rows) for kind in KINDS for rows in (150, 400, 800, 800, 1_500))
    trials = [run_trial(make_data(kind, rows, seed), seed) for seed, (kind, rows) in cases]
    assert sum(trial.agreement < 0.95 for trial in trials) <= len(trials) / 20
    assert sum(trial.paid < 0.5 for trial in trials) > len(trials) / 4


def test_the_promise_holds_for_a_student_that_is_wrongly_sure_of_everything(monkeypatch):
    monkeypatch.setattr(courses, "doubts_of", lambda margins, *_: np.full(len(margins), 0.001))
    data = make_data("borderline", 600, 0)
    trials = [run_trial(data, seed) for seed in range(60)]
    assert sum(trial.agreement < 0.95 for trial in trials) <= 3


def test_easy_data_costs_little_and_takes_few_rounds():
    trial = run_trial(make_data("easy", 4_000, 0), 0)
    assert trial.paid < 0.1 and trial.rounds <= 4


def test_where_nothing_can_be_learnt_the_agent_answers_nearly_every_row_in_few_rounds():
    data = make_data("easy", 1_500, 0)
    np.random.default_rng(0).shuffle(data.labels)
    trial = run_trial(data, 0)
    assert trial.paid > 0.9 and trial.agreement >= 0.95 and trial.rounds <= 12


def test_no_row_is_asked_twice_and_the_same_seed_asks_for_the_same_rows():
    data = make_data("duplicated", 2_000, 0)
    first, again, other = (
        [row for each in follow(data, seed)[1] for row in each.rows] for seed in (1, 1, 2)
    )
    assert first == again != other and len(set(first)) == len(first)


def test_an_audit_favours_doubtful_rows_and_its_even_sample_does_not():
    data, drawn, even = make_data("hard", 2_000, 0), [], []
    for seed in range(4):
        course, rounds = follow(data, seed, 0.85)
        first = next(number for number, each in enumerate(rounds) if each.kind == "audit")
        pool = np.setdiff1d(np.arange(2_000), np.concatenate([r.rows for r in rounds[:first]]))
        wrong = np.array(list(course.known), int).ravel()[course.audit.guesses] != data.labels
        drawn.append(wrong[rounds[first].rows].mean() / wrong[pool].mean())
        even.append(wrong[course.audit.even_sample].mean() / wrong[pool].mean())
    assert np.mean(drawn) > 1.3 > np.mean(even)


def test_an_audit_stops_early_if_the_student_is_better_than_it_thought(monkeypatch):
    monkeypatch.setattr(courses, "doubts_of", lambda margins, *_: np.full(len(margins), 0.055))
    course, rounds = follow(make_data("easy", 10_000, 0), 0)
    assert [each.kind for each in rounds].count("audit") == 1 and len(course.unasked) > 9_000


def test_an_agent_that_fails_more_rows_than_may_differ_is_asked_them_all():
    data = make_data("easy", 1_000, 0)
    data.labels[::10] = FAILS
    assert run_trial(data, 0).paid == 1


def test_an_agent_that_never_gives_an_answer_twice_is_asked_nearly_every_row(monkeypatch):
    monkeypatch.setattr(classifier, "MOST_ANSWERS", 50)
    trial = run_trial(make_data("easy", 600, 0)._replace(labels=np.arange(600)), 0)
    assert trial.paid >= 0.95 and trial.agreement >= 0.95


def test_past_the_most_lessons_the_student_stays_as_it_is_and_the_promise_holds(monkeypatch):
    monkeypatch.setattr(courses, "MOST_LESSONS", 120)
    trial = run_trial(make_data("hard", 2_000, 0), 0)
    assert trial.agreement >= 0.95 and trial.paid < 0.9


@pytest.mark.parametrize(
    ("rows", "agree", "allowed"), [(100, 0.9, 10), (119, 0.95, 5), (9, 1.0, 0)]
)
def test_the_mistakes_allowed_are_counted_without_the_error_of_floats(rows, agree, allowed):
    assert courses.mistakes_allowed(rows, agree) == allowed

from concurrent.futures import CancelledError
from threading import Event

import numpy as np
import pytest

from rejelly_nb.student.classifier import MOST_ANSWERS, Choices, Classifier
from rejelly_nb.student.features import Features
from tests.support.simulation import make_data

ANSWERS = [(str(label),) for label in range(6)]


def guess(data, lessons, classifier=None):
    classifier = classifier or Classifier(data.features, data.text_of)
    return classifier.guess(lessons, Choices(ANSWERS, data.labels[lessons]))


def test_a_student_taught_in_steps_guesses_as_one_taught_at_once():
    data = make_data("hard", 900, 0)
    student = Classifier(data.features, data.text_of)
    guess(data, np.arange(150), student)
    in_steps, at_once = guess(data, np.arange(800), student), guess(data, np.arange(800))
    assert in_steps.margins == pytest.approx(at_once.margins, abs=0.01)


def test_a_lesson_is_guessed_as_if_it_had_been_left_out():
    data = make_data("hard", 200, 0)
    taught, untaught = guess(data, np.arange(100)), guess(data, np.arange(1, 100))
    assert taught.margins[0] == pytest.approx(untaught.margins[0], abs=0.001)


def test_fields_that_point_to_an_answer_never_given_get_a_known_one_and_a_negative_margin():
    choices = Choices([("a", "x"), ("b", "y")], np.arange(2))
    a, b, spare, x, y = 0.9, 0.1, 0, 0.3, 0.7
    picked = choices.pick(np.array([[a, b, spare, x, y, spare]]))
    assert picked.answers.tolist() == [0] and picked.margins == pytest.approx([x - y])


def test_of_very_many_answers_only_the_commonest_are_learnt_and_given():
    answers = [(f"answer {number}",) for number in range(200_000)]
    choices = Choices(answers, np.concatenate([np.arange(3 * MOST_ANSWERS), [199_999] * 2]))
    assert choices.targets.shape[1] == MOST_ANSWERS + 1
    picked = choices.pick(choices.targets[[0, 2 * MOST_ANSWERS, -1]])
    assert picked.answers[[0, 2]].tolist() == [0, 199_999] and picked.margins.tolist() == [1, 0, 1]


def test_letters_tell_apart_texts_that_the_embedding_does_not():
    texts = [f"{word}{number}" for number in range(40) for word in ("退款申请", "包裹丢失")]
    features, labels = Features(texts, np.ones((80, 1), np.float32), Event()), np.arange(80) % 2
    guesses = Classifier(features, np.arange(80)).guess(
        np.arange(20), Choices(ANSWERS, labels[:20])
    )
    assert guesses.answers.tolist() == labels.tolist()


def test_work_ends_when_it_is_told_to_stop():
    features = Features(["a", "b"], np.eye(2, dtype=np.float32), stop := Event())
    stop.set()
    with pytest.raises(CancelledError):
        Classifier(features, np.arange(2)).guess(np.arange(2), Choices(ANSWERS, np.arange(2)))

"""Made-up labelling jobs whose every answer is known, and the method of `agree=` run on them."""

from threading import Event
from typing import NamedTuple

import numpy as np

from rejelly_nb.student.course import Course
from rejelly_nb.student.features import Features

KINDS = ("easy", "hard", "noisy", "borderline", "skewed", "duplicated", "sorted", "failing")
FAILS = -1


class Data(NamedTuple):
    features: Features
    text_of: np.ndarray
    labels: np.ndarray


class Trial(NamedTuple):
    paid: float
    agreement: float
    rounds: int


def make_data(kind, rows, seed, agree=0.95, labels=6, dimensions=16):
    """Each label is a cloud of vectors. In `borderline` data, a student that has learnt all there
    is to learn is still wrong a little too often, and sure of itself: only the audit can tell."""
    random = np.random.default_rng(seed)
    texts = rows // 20 if kind == "duplicated" else rows
    shares = 0.25 ** np.arange(labels) if kind == "skewed" else np.ones(labels)
    clouds = random.choice(labels, texts, p=shares / shares.sum())
    if kind == "sorted":
        clouds.sort()
    spread = {"easy": 0.4, "borderline": 0.3, "noisy": 0.5, "hard": 1.6}.get(kind, 0.9)
    vectors = random.normal(size=(labels, dimensions))[clouds]
    vectors += spread * random.normal(size=vectors.shape)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    text_of = random.zipf(1.2, rows) % texts if kind == "duplicated" else np.arange(rows)
    answers = clouds[text_of]
    noise = {"noisy": 0.7, "borderline": 1.3, "duplicated": 0.4, "failing": 0.4}.get(kind, 0)
    odd = random.choice(rows, round(noise * (1 - agree) * rows), replace=False)
    others = (answers[odd] + random.integers(1, labels, len(odd))) % labels
    answers[odd] = FAILS if kind == "failing" else others
    return Data(Features(["text"] * texts, vectors.astype(np.float32), Event()), text_of, answers)


def follow(data, seed, agree=0.95):
    """The finished course, and its rounds."""
    names, rounds = list(map(str, range(len(data.labels)))), []
    course = Course(data.features, data.text_of, names, agree, seed)
    while chosen := course.next_round():
        rounds.append(chosen)
        labels = data.labels[chosen.rows]
        course.take(chosen.rows, [None if each == FAILS else (str(each),) for each in labels])
    return course, rounds


def run_trial(data, seed, agree=0.95):
    course, rounds = follow(data, seed, agree)
    result, left = data.labels.copy(), course.unasked
    if len(left):
        known = np.array([int(label) for (label,) in course.known])
        result[left] = known[course.audit.guesses[left]]
    agrees = (result == data.labels) & (data.labels != FAILS)
    return Trial(1 - len(left) / len(result), agrees.mean(), len(rounds))

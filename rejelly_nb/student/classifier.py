"""The student: kernel ridge regression from texts to labels, which knows how unsure it is."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg
from sklearn.isotonic import IsotonicRegression

from rejelly_nb.student.features import Features, Floats, Ints

MOST_LESSONS = 8_000  # memory grows with their square, and time with their cube
MOST_ANSWERS = 1_000  # time and memory grow in step with them
_RIDGE = 0.3


class Guesses(NamedTuple):
    """For each row, an answer and how far it leads the next best, in its closest field."""

    answers: Ints
    margins: Floats


class Choices:
    """The answers that the student may give, each a tuple with a label for each field.

    They are those of `answers` that are commonest in `taught`, which holds places in it. The
    student scores the labels of each field apart, and picks the answer with the best sum. So it
    never makes up a combination.
    """

    def __init__(self, answers: Sequence[tuple[str, ...]], taught: Ints) -> None:
        counts = np.bincount(taught, minlength=len(answers))
        self._offered = np.sort(np.argsort(-counts, kind="stable")[:MOST_ANSWERS])
        columns, self._fields, width = [], [], 0
        for labels in zip(*(answers[place] for place in self._offered), strict=True):
            names, numbers = np.unique(labels, return_inverse=True)
            columns.append(numbers + width)
            # A spare column scores 0, so that a field with one label has a margin too.
            self._fields.append(slice(width, width := width + len(names) + 1))
        self._columns = np.column_stack(columns)
        # A lesson whose answer is not offered scores nothing, which makes rows like it doubtful.
        self.targets = np.zeros((len(taught), width), np.float32)
        lessons = np.flatnonzero(np.isin(taught, self._offered))
        self.targets[
            lessons[:, None], self._columns[self._offered.searchsorted(taught[lessons])]
        ] = 1

    def pick(self, scores: Floats) -> Guesses:
        answers = reduce(np.add, (scores[:, field] for field in self._columns.T)).argmax(axis=1)
        columns, others = self._columns[answers], scores.copy()
        np.put_along_axis(others, columns, -np.inf, axis=1)
        rivals = np.column_stack([others[:, field].max(axis=1) for field in self._fields])
        margins = (np.take_along_axis(scores, columns, 1) - rivals).min(axis=1)
        return Guesses(self._offered[answers], margins)


class Classifier:
    """Learns from rows, whose texts are given by `text_of`. Lessons are only ever added."""

    def __init__(self, features: Features, text_of: Ints) -> None:
        self._features, self._text_of = features, text_of
        self.lessons = 0
        # The inverse of the Cholesky factor of the lessons' kernel. It grows with them.
        self._root = np.zeros((0, 0), np.float32)

    def guess(self, lessons: Ints, choices: Choices) -> Guesses:
        """Guess every row. A lesson is guessed as if it alone had been left out."""
        texts = self._text_of[lessons]
        self._extend(texts)
        targets = choices.targets
        weights = self._root.T @ (self._root @ targets)
        parts = map(choices.pick, self._features.weigh(texts, weights))
        guesses = Guesses(
            *(np.concatenate(each)[self._text_of] for each in zip(*parts, strict=True))
        )
        precisions = np.einsum("ij,ij->j", self._root, self._root)
        left_out = choices.pick(targets - weights / precisions[:, None])
        guesses.answers[lessons], guesses.margins[lessons] = left_out
        return guesses

    def _extend(self, texts: Ints) -> None:
        """Add the new lessons block by block. The earlier ones need no work again."""
        root = self._root = np.pad(self._root, (0, len(texts) - self.lessons))
        for new in self._features.parts(len(texts), self.lessons):
            old = slice(new.start)
            kernel = self._features.kernel(texts[: new.stop], texts[new])
            explained = root[old, old] @ kernel[old]
            identity = np.eye(new.stop - new.start, dtype=np.float32)
            rest = kernel[new] + _RIDGE * identity - explained.T @ explained
            factor = linalg.cholesky(rest, lower=True)
            root[new, new] = linalg.solve_triangular(factor, identity, lower=True)
            root[new, old] = -root[new, new] @ (explained.T @ root[old, old])
        self.lessons = len(texts)


def doubts_of(margins: Floats, checked: Floats, wrong: Floats) -> Floats:
    """Each guess's chance of being wrong, going by checked guesses of a like margin."""
    # Half a mistake is added at the top, as no number of right guesses makes the next one certain.
    known, outcomes = np.append(checked, max(margins.max(), checked.max())), np.append(wrong, 0.5)
    curve = IsotonicRegression(increasing=False, out_of_bounds="clip").fit(known, outcomes)
    doubts: Floats = curve.predict(margins).astype(float)
    return doubts

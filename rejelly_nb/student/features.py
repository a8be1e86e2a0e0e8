"""What the student sees of a text, and how alike two texts are."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.intp]

_SHARPNESS = 2.0  # how fast likeness falls as two embeddings part
_WEIGHT_OF_TERMS = 0.15  # for words, and again for letters, where meaning weighs 1
_TEXTS_FOR_VOCABULARY = 10_000
_CANDIDATES, _NEIGHBOURS = 40, 10
_TEXTS_IN_A_GROUP = 25_000  # neighbours are sought only within one, which keeps the work linear
_MOST_TERMS = 30_000
_CHARS_FOR_LETTERS = 300
_AT_ONCE = 512


class Features:
    """Distinct texts, as their embeddings and their n-grams of words and letters.

    The n-grams tell apart what the embedding doesn't: names, codes and other languages.
    Setting `stop`, from another thread, ends any long work on them.
    """

    def __init__(self, texts: Sequence[str], vectors: Floats, stop: Event) -> None:
        self._stop = stop
        words = self._count(texts, token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2))
        starts = [text[:_CHARS_FOR_LETTERS] for text in texts]
        letters = self._count(starts, analyzer="char_wb", ngram_range=(3, 3))
        self._terms = sparse.hstack([words, letters], format="csr")
        self._terms.data *= _WEIGHT_OF_TERMS**0.5
        self.neighbours = np.concatenate(list(self._nearest(vectors)))
        # Each vector moves halfway to its neighbours, which mostly share its label.
        around = [vectors[self.neighbours[part]].mean(axis=1) for part in self.parts(len(texts))]
        self._vectors: Floats = normalize(vectors + np.concatenate(around))

    def _nearest(self, vectors: Floats) -> Iterator[Ints]:
        """For each text, those most like it, itself included. Every text gets as many."""
        everything = np.arange(len(vectors))
        for group in np.array_split(everything, math.ceil(len(vectors) / _TEXTS_IN_A_GROUP)):
            members = vectors[group]
            for part in self.parts(len(group)):
                yield self._neighbours(group[part], group, members[part] @ members.T)

    def _neighbours(self, texts: Ints, group: Ints, cosines: Floats) -> Ints:
        """Meaning finds the candidates in the group, and shared terms help to choose among them."""
        count = min(_CANDIDATES, len(group))
        places = np.argpartition(cosines, -count)[:, -count:]
        candidates = group[places]
        shared = self._terms[texts.repeat(count)].multiply(self._terms[candidates.ravel()])
        likeness = np.take_along_axis(cosines, places, 1)
        likeness += 2 * np.asarray(shared.sum(axis=1)).reshape(-1, count)
        return np.take_along_axis(candidates, likeness.argsort()[:, -_NEIGHBOURS:], 1)

    def _count(self, texts: Sequence[str], **options: Any) -> Any:
        counter = TfidfVectorizer(
            max_features=_MOST_TERMS, sublinear_tf=True, dtype=np.float32, **options
        )
        counter.fit(texts[:_TEXTS_FOR_VOCABULARY])
        return sparse.vstack([counter.transform(texts[part]) for part in self.parts(len(texts))])

    def __len__(self) -> int:
        return len(self._vectors)

    def parts(self, end: int, start: int = 0) -> Iterator[slice]:
        """Slices that are small enough to save memory, and to notice `stop` soon."""
        for first in range(start, end, _AT_ONCE):
            if self._stop.is_set():
                raise CancelledError
            yield slice(first, min(first + _AT_ONCE, end))

    def kernel(self, these: Ints, those: Ints) -> Floats:
        shared: Floats = (self._terms[these] @ self._terms[those].T).toarray()
        return _closeness(self._vectors[these], self._vectors[those]) + shared

    def weigh(self, known: Ints, weights: Floats) -> Iterator[Floats]:
        """`kernel(every text, known) @ weights` in parts, without ever holding that kernel."""
        vectors, by_term = self._vectors[known], self._terms[known].T @ weights
        for part in self.parts(len(self)):
            yield _closeness(self._vectors[part], vectors) @ weights + self._terms[part] @ by_term


def _closeness(these: Floats, those: Floats) -> Floats:
    cosines = these @ those.T
    cosines -= 1
    cosines *= _SHARPNESS
    return np.exp(cosines, out=cosines)

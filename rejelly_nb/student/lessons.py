"""Choosing the rows that teach the most: doubtful ones, among many others like them."""

import heapq

import numpy as np
from scipy import sparse

from rejelly_nb.student.features import Floats, Ints


class Neighbourhoods:
    """For each text, the texts that count it among their nearest."""

    def __init__(self, neighbours: Ints, text_of: Ints) -> None:
        texts, each = neighbours.shape
        near, far = neighbours.ravel(), np.arange(texts).repeat(each)
        self._links = sparse.csr_array((np.ones(len(near)), (near, far)), shape=(texts, texts))
        self._text_of = text_of

    def cover(self, rows: Ints, doubts: Floats, size: int, reach: float) -> Ints:
        """Take, one by one, the row that settles the most doubt. Repeats of a text go last.

        A lesson settles the doubt of its own text, and the share `reach` of its neighbours'.
        """
        texts, places = np.unique(self._text_of[rows], return_index=True)
        unsettled = np.bincount(self._text_of[rows], doubts, self._links.shape[0])
        gains = ((1 - reach) * unsettled + reach * (self._links @ unsettled))[texts]
        queue = list(zip((-gains).tolist(), places.tolist(), texts.tolist(), strict=True))
        heapq.heapify(queue)
        taken: list[int] = []
        while queue and len(taken) < size:
            known, place, text = heapq.heappop(queue)
            around = self._links.indices[self._links.indptr[text] : self._links.indptr[text + 1]]
            gain = (1 - reach) * unsettled[text] + reach * unsettled[around].sum()
            # Gains only fall, so a row whose gain is as it was is still the best.
            if -gain > known:
                heapq.heappush(queue, (-gain, place, text))
                continue
            taken.append(place)
            unsettled[around] *= 1 - reach
            unsettled[text] = 0
        repeats = np.setdiff1d(np.arange(len(rows)), taken)
        chosen: Ints = rows[np.concatenate([np.array(taken, int), repeats])[:size]]
        return chosen

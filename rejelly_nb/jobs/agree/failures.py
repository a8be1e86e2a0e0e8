"""Keeping a job on its course when a row that once failed is answered after all.

Each round is chosen from the answers before it. One more answer would change every later round, and
the job would pay for other rows. So a row that failed goes on counting as failed in those choices.
"""

from collections.abc import Sequence

from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.store.journal import Journal
from rejelly_nb.student.course import Answer

_KEY = "agree failures"


class Failures:
    """At most `most` are kept, so that an agent that was mended is not held to its old faults."""

    def __init__(self, journal: Journal, most: int) -> None:
        self._journal, self._room = journal, most
        self._history = journal.job

    def as_at_first(
        self, salts: Sequence[str], answers: list[Answer | None]
    ) -> list[Answer | None]:
        """The answers of the next round, without those of rows that failed in it before."""
        if not self._journal.reuse:
            return answers
        place = digest(dumps([self._history, salts]))
        stored = self._journal.store.replay_source(place)
        earlier = set((stored.get(_KEY) or {}).get("rows", ()))
        answers = [None if row in earlier else answer for row, answer in enumerate(answers)]
        failed = [row for row, answer in enumerate(answers) if answer is None]
        self._room -= len(failed)
        if self._room >= 0 and len(failed) > len(earlier):
            stored.put(_KEY, {"rows": failed})
        self._history = digest(dumps([place, answers]))
        return answers

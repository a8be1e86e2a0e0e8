"""How much a view shows, and fitting it to its size."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field


class _TooLargeError(Exception):
    """A rendering has more text than it has room for, so there is no use in finishing it."""


@dataclass(slots=True)
class Limits:
    """Limits for one rendering. `left_out` is set if they caused anything to be omitted.

    With `opened` set, only those rows get their contents; with `only`, only those spans get rows.
    `room` is how many more characters of text the whole rendering may take. `told` are the
    errors that the reader sees elsewhere. A `frozen` view won't change, so it predicts nothing.
    """

    rows: int
    chars: int
    image_size: int = 480
    opened: frozenset[str] | None = None
    only: frozenset[str] | None = None
    thumbnails: dict[tuple[str, int], str | None] = field(default_factory=dict)
    blocks: bool = True
    one_run: bool = True
    told: frozenset[str] = frozenset()
    frozen: bool = False
    left_out: bool = False
    room: float = math.inf
    longest: int = 0  # of the texts so far

    def clip(self, text: str, chars: int | None = None) -> str:
        """Shorten a text in the middle, since its end often holds the latest output or an error."""
        most = self.chars if chars is None else chars
        self.longest = max(self.longest, len(text))
        if len(text) > most + 40:
            self.left_out = True
            head, tail = text[: most * 2 // 3], text[len(text) - most // 3 :]
            text = f"{head}\n… {len(text) - len(head) - len(tail):,} characters left out …\n{tail}"
        self.room -= len(text)
        if self.room < 0:
            raise _TooLargeError
        return text


Level = tuple[int, int, int]
"""Values of `rows`, `chars` and `image_size`. Levels are tried in order until a view fits."""

LEVELS = ((400, 8_000, 480), (200, 2_500, 480), (120, 1_000, 320), (70, 400, 160), (40, 200, 0))
# For a transcript, `rows` is how many turns are shown. Their texts are the last thing to be cut.
CHAT_LEVELS = (*((turns, 8_000, 320) for turns in (100, 75, 55, 40, 25, 12, 5)), (5, 1_000, 0))
_LAST_RESORT = (12, 60, 0)
_BYTES_PER_LINE = 12  # a notebook saves each line as an indented JSON string


def fitted(draw: Callable[[Limits], str], limit: int, levels: Iterable[Level] = LEVELS) -> str:
    """The fullest drawing that takes at most `limit` bytes in a saved notebook."""
    tried = None
    for level in levels:
        limits = Limits(*level, room=limit)
        if tried and tried.rows == limits.rows and tried.longest <= limits.chars:
            continue  # it would shorten nothing more
        with suppress(_TooLargeError):
            if _saved_size(text := draw(tried := limits)) <= limit:
                return text
    return draw(Limits(*_LAST_RESORT))


def _saved_size(text: str) -> int:
    return len(json.dumps(text, ensure_ascii=False).encode()) + text.count("\n") * _BYTES_PER_LINE

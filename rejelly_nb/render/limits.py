"""How much of a run a view shows."""

import math
from dataclasses import dataclass, field


class TooLargeError(Exception):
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
            raise TooLargeError
        return text


# Values of (rows, chars, image_size), tried in order until a view fits its size.
LEVELS = ((400, 8_000, 480), (200, 2_500, 480), (120, 1_000, 320), (70, 400, 160), (40, 200, 0))
WHOLE_TEXTS = ((400, 150_000, 480), (400, 30_000, 480))  # tried first, where a view is saved
LAST_RESORT = (12, 60, 0)

"""What the panel's search looks through. The page searches, so it works while the kernel blocks."""

from collections.abc import Iterable

from rejelly_nb.core.events.types import AGENT
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.json import dumps

_CHARS_OF_A_RUN = 50_000
_CHARS_OF_A_MESSAGE = 200_000


def search_text(run: Run, error: str = "") -> str:
    """The run's error, and its top-level calls with their arguments, as JSON."""
    text = dumps(error).decode()
    for call in AGENT.start.data_in(run.events):
        if len(text) >= _CHARS_OF_A_RUN:
            break
        if "/" not in call["path"]:
            text += dumps([call["name"], call["arguments"]]).decode()
    return text[:_CHARS_OF_A_RUN]


class TextSender:
    """Texts are too long to repeat in every message, so each is sent once."""

    def __init__(self) -> None:
        self._sent: dict[str, str] = {}  # by run id
        self.is_behind = False

    def take(self, texts: Iterable[tuple[str, str]]) -> dict[str, str]:
        """Of the listed runs' ids and texts, those that the page lacks and that fit a message."""
        known, fresh, room = {}, {}, _CHARS_OF_A_MESSAGE
        self.is_behind = False
        for run_id, text in texts:
            if self._sent.get(run_id) == text:
                known[run_id] = text
            elif room > 0:
                fresh[run_id], room = text, room - len(text)
            else:
                self.is_behind = True
        self._sent = known | fresh
        return fresh

"""`run.save` and `chat.save`."""

from os import PathLike
from pathlib import Path
from typing import Any

from rejelly_nb.core.agents.chat import Chat
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.errors import ChatError
from rejelly_nb.render.chat import transcript
from rejelly_nb.render.limits import CHAT_LEVELS, LEVELS, Limits, fitted
from rejelly_nb.render.page import whole_page
from rejelly_nb.render.trace.view import RunGroup
from rejelly_nb.tracing.trace_file import write_atomically, write_events

_BYTES = 20_000_000
_RUN_LEVELS = ((20_000, 200_000, 960), (8_000, 4_000, 320), *LEVELS)
_CHAT_LEVELS = ((5_000, 50_000, 480), (2_000, 8_000, 160), *CHAT_LEVELS)


def save(value: Run | Chat[Any], path: str | PathLike[str]) -> None:
    suffix = Path(path).suffix.lower()
    if suffix == ".jsonl":
        write_events(_events_of(value), path)
    elif suffix in (".html", ".htm"):
        page = _chat_page(value) if isinstance(value, Chat) else _run_page(RunGroup([value]))
        write_atomically(path, [page.encode()])
    else:
        what = "chat" if isinstance(value, Chat) else "run"
        raise ValueError(
            f"A {what} is saved as .jsonl (its events) or .html (its view), not {path}."
        )


def _events_of(value: Run | Chat[Any]) -> list[Event]:
    if isinstance(value, Run):
        return value.events
    if not value.turns:
        raise ChatError("The chat has no turns to save. Send it a message first.")
    return [event for turn in value.turns for event in turn.run.events]


def _chat_page(chat: Chat[Any]) -> str:
    def draw(limits: Limits) -> str:
        view = transcript(chat, limits, keep_text=True)
        footnote = "Shortened. Save the chat as .jsonl for all of it." if limits.left_out else ""
        return whole_page("chat.html", view=view, footnote=footnote)

    return fitted(draw, _BYTES, _CHAT_LEVELS)


def _run_page(group: RunGroup) -> str:
    def draw(limits: Limits) -> str:
        view = group.view(limits)
        if limits.left_out:
            view.footnote = "Shortened. Save the run as .jsonl for all of it."
        return whole_page("view.html", view=view)

    return fitted(draw, _BYTES, _RUN_LEVELS)

"""Rendering views as HTML and as text, each within a size limit."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from rejelly_nb.core.agents.chat import Chat
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.errors import ChatError
from rejelly_nb.render.budget import BudgetTable
from rejelly_nb.render.chat import transcript
from rejelly_nb.render.columns import Columns, in_text
from rejelly_nb.render.diff import diff_view
from rejelly_nb.render.format import cost_text, one_line, printable, tokens_text, usage_notes
from rejelly_nb.render.limits import LAST_RESORT, LEVELS, WHOLE_TEXTS, Limits, TooLargeError
from rejelly_nb.render.trace.view import RunGroup, View
from rejelly_nb.store.redact import privacy
from rejelly_nb.tracing.diff import RunDiff
from rejelly_nb.tracing.trace_file import write_atomically, write_events

SAVED_BYTES = 175_000
TEXT_BYTES = 25_000
LIVE_BYTES = 60_000
FILE_BYTES = 20_000_000
LAST_STATE = "This view is no longer live. It shows the last state that reached the notebook."
_TEXT_LEVELS = ((60, 400, 0), (30, 200, 0))
_BYTES_PER_LINE = 12  # a notebook saves each line as an indented JSON string
_SAVED_LEVELS = (*WHOLE_TEXTS, *LEVELS)
_LIVE_LEVELS = LEVELS[2:]
_FILE_LEVELS = ((20_000, 200_000, 960), (8_000, 4_000, 320), *LEVELS)
# For a transcript, `rows` is how many turns are shown. Their texts are the last thing to be cut.
_CHAT_LEVELS = (*((turns, 8_000, 320) for turns in (100, 75, 55, 40, 25, 12, 5)), (5, 1_000, 0))
_CHAT_TEXT_LEVELS = ((100, 2_000, 0), (20, 1_000, 0), (5, 400, 0))
_CHAT_FILE_LEVELS = ((5_000, 50_000, 480), (2_000, 8_000, 160), *_CHAT_LEVELS)
_NO_TEXT = "Prompts and replies are left out, as Rejelly.keep_text is off."


@cache
def _css(name: str) -> str:
    text = files(__package__).joinpath("templates", name).read_text("utf-8")
    return re.sub(r"\s*([:;{},])\s+", r"\1", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL))


def stylesheet() -> str:
    """All the styles, for widgets and HTML files, where style sheets are not stripped."""
    return _css("layout.css") + _css("polish.css")


@cache
def _layout() -> dict[str, str]:
    return dict(re.findall(r"\.rj-([\w-]+)\{(.*?);?\}", _css("layout.css")))


@lru_cache(maxsize=1024)
def _attributes(names: str, inline: bool, extra: str) -> Markup:
    """An untrusted notebook drops style sheets, so a saved view repeats the layout inline."""
    styles = [_layout().get(name, "") for name in names.split()] if inline else []
    classes = " ".join(f"rj-{name}" for name in names.split())
    style = ";".join(filter(None, [*styles, extra]))
    return Markup('class="{}" style="{}"' if style else 'class="{}"').format(classes, style)


@cache
def _environment(inline: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "one_line": one_line,
        "tokens": tokens_text,
        "cost": cost_text,
        "notes": usage_notes,
        "in_text": in_text,
    }
    environment.globals |= {
        "look": lambda names, extra="": _attributes(names, inline, extra),
        "Columns": Columns,
        "saved": inline,
        "css": Markup(_css("polish.css")),
    }
    return environment


def _render(template: str, inline: bool = True, **values: Any) -> str:
    text = _environment(inline).get_template(template).render(values)
    return printable(text).strip()


def _fitted(
    draw: Callable[[Limits], str], limit: int, levels: Iterable[tuple[int, int, int]] = LEVELS
) -> str:
    tried = None
    for level in levels:
        limits = Limits(*level, room=limit)
        if tried and tried.rows == limits.rows and tried.longest <= limits.chars:
            continue  # it would shorten nothing more
        with suppress(TooLargeError):
            if _saved_size(text := draw(tried := limits)) <= limit:
                return text
    return draw(Limits(*LAST_RESORT))


def _saved_size(text: str) -> int:
    return len(json.dumps(text, ensure_ascii=False).encode()) + text.count("\n") * _BYTES_PER_LINE


def _saved_view(group: RunGroup, limits: Limits) -> View:
    view = group.view(limits, privacy.keep_text)
    if not privacy.keep_text:
        view.footnote = _NO_TEXT
    elif limits.left_out:
        which = f"%trace {view.run_id} --explore" if view.run_id else "%trace RUN_ID --explore"
        ids = "" if view.run_id else "; usage_frame() has the ids"
        view.footnote = f"Shortened to keep the notebook small. For all of it: {which}{ids}"
    return view


def group_bundle(group: RunGroup, footnote: str = "") -> dict[str, str]:
    """What a notebook saves: script-free HTML, and plain text that is stable across reruns."""

    def draw(limits: Limits) -> str:
        view = _saved_view(group, limits)
        view.footnote = footnote or view.footnote
        return _render("view.html", view=view)

    return {"text/html": _fitted(draw, SAVED_BYTES, _SAVED_LEVELS), "text/plain": group_text(group)}


def last_state(group: RunGroup, ended: bool = True) -> dict[str, str]:
    """What stands in for a live view where there is no kernel. It is small, as it is sent often."""

    def view(limits: Limits) -> View:
        limits.frozen = ended
        view = _saved_view(group, limits)
        if ended and view.status == "running":
            view.status, view.word, view.footnote = "cancelled", "Ended", LAST_STATE
        return view

    def draw_text(limits: Limits) -> str:
        limits.blocks = False
        return _render("view.txt", view=view(limits))

    html = _fitted(lambda limits: _render("view.html", view=view(limits)), LIVE_BYTES, _LIVE_LEVELS)
    return {"text/html": html, "text/plain": _fitted(draw_text, TEXT_BYTES, _TEXT_LEVELS)}


def explorer_still(group: RunGroup) -> dict[str, str]:
    """What stands in for the explorer where there is no kernel."""
    [run] = group.runs
    if run.status == "running":
        return last_state(group)
    return group_bundle(
        group, f"The explorer has ended. To search this run: %trace {run.id} --explore"
    )


def group_text(group: RunGroup) -> str:
    def draw(limits: Limits) -> str:
        limits.blocks = False
        return _render("view.txt", view=group.view(limits, privacy.keep_text))

    return _fitted(draw, TEXT_BYTES, _TEXT_LEVELS)


def live_html(group: RunGroup, limits: Limits | None = None, **controls: Any) -> str:
    """The view for a widget, which brings the style sheet and may add controls."""

    def draw(limits: Limits) -> str:
        return _render("view.html", inline=False, view=group.view(limits), **controls)

    return draw(limits) if limits else _fitted(draw, LIVE_BYTES, _LIVE_LEVELS)


def budget_html(table: BudgetTable, inline: bool = True, ended: bool = False) -> str:
    return _render("budget.html", inline, table=table, footnote=LAST_STATE if ended else "")


def budget_bundle(table: BudgetTable, ended: bool = False) -> dict[str, str]:
    html = budget_html(table, ended=ended)
    return {"text/html": html, "text/plain": _render("budget.txt", table=table)}


def chat_bundle(chat: Chat[Any]) -> dict[str, str]:
    def html(limits: Limits) -> str:
        view = transcript(chat, limits, privacy.keep_text)
        more = 'Shortened to keep the notebook small. For all of it: chat.save("chat.html")'
        footnote = (more if limits.left_out else "") if privacy.keep_text else _NO_TEXT
        return _render("chat.html", view=view, footnote=footnote)

    def text(limits: Limits) -> str:
        limits.blocks = False
        return _render("chat.txt", view=transcript(chat, limits, privacy.keep_text))

    return {
        "text/html": _fitted(html, SAVED_BYTES, _CHAT_LEVELS),
        "text/plain": _fitted(text, TEXT_BYTES, _CHAT_TEXT_LEVELS),
    }


def bundle(value: Run | RunDiff | Chat[Any]) -> dict[str, str]:
    if isinstance(value, Chat):
        return chat_bundle(value)
    if isinstance(value, Run):
        return group_bundle(RunGroup([value]))

    def draw(template: str, limits: Limits) -> str:
        return _render(template, diff=diff_view(value, limits, privacy.keep_text))

    return {
        "text/html": _fitted(lambda limits: draw("diff.html", limits), SAVED_BYTES),
        "text/plain": _fitted(lambda limits: draw("diff.txt", limits), TEXT_BYTES),
    }


def save(value: Run | Chat[Any], path: str | PathLike[str]) -> None:
    suffix = Path(path).suffix.lower()
    if suffix == ".jsonl":
        write_events(_events_of(value), path)
    elif suffix in (".html", ".htm"):
        page = _chat_page(value) if isinstance(value, Chat) else _page(RunGroup([value]))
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
        return _whole_page("chat.html", view=view, footnote=footnote)

    return _fitted(draw, FILE_BYTES, _CHAT_FILE_LEVELS)


def render_view(template: str, view: object) -> str:
    """A view that is small by itself, as a notebook saves it."""
    return _render(template, view=view)


def render_live(template: str, view: object, trace: str = "") -> str:
    """A view for a widget, with the `live_html` of a trace in it."""
    return _render(template, inline=False, view=view, trace=Markup(trace))


def save_page(path: str | PathLike[str], template: str, view: object) -> None:
    """Write a view, which has a `title`, as one page with no script."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"This is saved as a page, so the name must end in .html, not {path}.")
    write_atomically(path, [_whole_page(template, view=view).encode()])


def _whole_page(body: str, **values: Any) -> str:
    return _render("page.html", inline=False, body=body, sheet=Markup(stylesheet()), **values)


def _page(group: RunGroup) -> str:
    def draw(limits: Limits) -> str:
        view = group.view(limits)
        if limits.left_out:
            view.footnote = "Shortened. Save the run as .jsonl for all of it."
        return _whole_page("view.html", view=view)

    return _fitted(draw, FILE_BYTES, _FILE_LEVELS)

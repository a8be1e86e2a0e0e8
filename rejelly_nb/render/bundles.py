"""What a notebook shows and saves of a run, a budget, a chat or a diff, within a size limit."""

from collections.abc import Callable, Iterable
from typing import Any

from rejelly_nb.core.agents.chat import Chat
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.render.budget import BudgetTable
from rejelly_nb.render.chat import Transcript, transcript
from rejelly_nb.render.diff import diff_view
from rejelly_nb.render.limits import CHAT_LEVELS, LEVELS, Level, Limits, fitted
from rejelly_nb.render.page import render_template, render_view
from rejelly_nb.render.trace.view import RunGroup, View
from rejelly_nb.store.redact import privacy
from rejelly_nb.tracing.diff import RunDiff

_SAVED_BYTES = 175_000
_TEXT_BYTES = 25_000
_LIVE_BYTES = 60_000
_LAST_STATE = "This view is no longer live. It shows the last state that reached the notebook."
_TEXT_LEVELS = ((60, 400, 0), (30, 200, 0))
_SAVED_LEVELS = ((400, 150_000, 480), (400, 30_000, 480), *LEVELS)  # whole texts are tried first
_LIVE_LEVELS = LEVELS[2:]
_CHAT_TEXT_LEVELS = ((100, 2_000, 0), (20, 1_000, 0), (5, 400, 0))
_NO_TEXT = "Prompts and replies are left out, as Rejelly.keep_text is off."

_ViewOf = Callable[[Limits], object]


def _saved_view(group: RunGroup, limits: Limits) -> View:
    view = group.view(limits, privacy.keep_text)
    if not privacy.keep_text:
        view.footnote = _NO_TEXT
    elif limits.left_out:
        which = f"%trace {view.run_id} --explore" if view.run_id else "%trace RUN_ID --explore"
        ids = "" if view.run_id else "; usage_frame() has the ids"
        view.footnote = f"Shortened to keep the notebook small. For all of it: {which}{ids}"
    return view


def _as_html(view: _ViewOf, limit: int, levels: Iterable[Level]) -> str:
    return fitted(lambda limits: render_view("view.html", view(limits)), limit, levels)


def _as_text(template: str, view: _ViewOf, levels: Iterable[Level] = _TEXT_LEVELS) -> str:
    def draw(limits: Limits) -> str:
        limits.blocks = False
        return render_view(template, view(limits))

    return fitted(draw, _TEXT_BYTES, levels)


def group_bundle(group: RunGroup, footnote: str = "") -> dict[str, str]:
    """What a notebook saves: script-free HTML, and plain text that is stable across reruns."""

    def view(limits: Limits) -> View:
        view = _saved_view(group, limits)
        view.footnote = footnote or view.footnote
        return view

    html = _as_html(view, _SAVED_BYTES, _SAVED_LEVELS)
    return {"text/html": html, "text/plain": _as_text("view.txt", view)}


def last_state(group: RunGroup, ended: bool = True) -> dict[str, str]:
    """What stands in for a live view where there is no kernel. It is small, as it is sent often."""

    def view(limits: Limits) -> View:
        limits.frozen = ended
        view = _saved_view(group, limits)
        if ended and view.status == "running":
            view.status, view.word, view.footnote = "cancelled", "Ended", _LAST_STATE
        return view

    html = _as_html(view, _LIVE_BYTES, _LIVE_LEVELS)
    return {"text/html": html, "text/plain": _as_text("view.txt", view)}


def explorer_still(group: RunGroup) -> dict[str, str]:
    """What stands in for the explorer where there is no kernel."""
    [run] = group.runs
    if run.status == "running":
        return last_state(group)
    return group_bundle(
        group, f"The explorer has ended. To search this run: %trace {run.id} --explore"
    )


def live_html(group: RunGroup, limits: Limits | None = None, **controls: Any) -> str:
    """The view for a widget, which brings the style sheet and may add controls."""

    def draw(limits: Limits) -> str:
        return render_template("view.html", inline=False, view=group.view(limits), **controls)

    return draw(limits) if limits else fitted(draw, _LIVE_BYTES, _LIVE_LEVELS)


def budget_html(table: BudgetTable, inline: bool = True, ended: bool = False) -> str:
    return render_template(
        "budget.html", inline, table=table, footnote=_LAST_STATE if ended else ""
    )


def budget_bundle(table: BudgetTable, ended: bool = False) -> dict[str, str]:
    html = budget_html(table, ended=ended)
    return {"text/html": html, "text/plain": render_template("budget.txt", table=table)}


def _chat_bundle(chat: Chat[Any]) -> dict[str, str]:
    def view(limits: Limits) -> Transcript:
        return transcript(chat, limits, privacy.keep_text)

    def draw(limits: Limits) -> str:
        shown = view(limits)
        more = 'Shortened to keep the notebook small. For all of it: chat.save("chat.html")'
        footnote = (more if limits.left_out else "") if privacy.keep_text else _NO_TEXT
        return render_template("chat.html", view=shown, footnote=footnote)

    html = fitted(draw, _SAVED_BYTES, CHAT_LEVELS)
    return {"text/html": html, "text/plain": _as_text("chat.txt", view, _CHAT_TEXT_LEVELS)}


def bundle(value: Run | RunDiff | Chat[Any]) -> dict[str, str]:
    if isinstance(value, Chat):
        return _chat_bundle(value)
    if isinstance(value, Run):
        return group_bundle(RunGroup([value]))

    def draw(template: str, limits: Limits) -> str:
        return render_template(template, diff=diff_view(value, limits, privacy.keep_text))

    return {
        "text/html": fitted(lambda limits: draw("diff.html", limits), _SAVED_BYTES),
        "text/plain": fitted(lambda limits: draw("diff.txt", limits), _TEXT_BYTES),
    }

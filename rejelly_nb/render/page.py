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

from rejelly_nb.core.runtime.run import Run
from rejelly_nb.render.budget import BudgetTable
from rejelly_nb.render.diff import diff_view
from rejelly_nb.render.format import cost_text, one_line, printable, tokens_text, usage_notes
from rejelly_nb.render.limits import LAST_RESORT, LEVELS, Limits, TooLargeError
from rejelly_nb.render.trace.view import RunGroup, View
from rejelly_nb.store.redact import privacy
from rejelly_nb.tracing.diff import RunDiff
from rejelly_nb.tracing.trace_file import write_atomically, write_events

SAVED_BYTES = 175_000
TEXT_BYTES = 25_000
LIVE_BYTES = 60_000
FILE_BYTES = 20_000_000
_TEXT_LEVELS = ((60, 400, 0), (30, 200, 0))
_BYTES_PER_LINE = 12  # a notebook saves each line as an indented JSON string
_FILE_LEVELS = ((20_000, 200_000, 960), (8_000, 4_000, 320), *LEVELS)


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
    }
    environment.globals |= {
        "look": lambda names, extra="": _attributes(names, inline, extra),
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
    for level in levels:
        with suppress(TooLargeError):
            if _saved_size(text := draw(Limits(*level, room=limit))) <= limit:
                return text
    return draw(Limits(*LAST_RESORT))


def _saved_size(text: str) -> int:
    return len(json.dumps(text, ensure_ascii=False).encode()) + text.count("\n") * _BYTES_PER_LINE


def _saved_view(group: RunGroup, limits: Limits) -> View:
    view = group.view(limits, privacy.keep_text)
    if not privacy.keep_text:
        view.footnote = "Prompts and replies are left out, as Rejelly.keep_text is off."
    elif limits.left_out:
        which = f"%trace {view.run_id} --explore" if view.run_id else "%trace RUN_ID --explore"
        ids = "" if view.run_id else "; usage_frame() has the ids"
        view.footnote = f"Shortened to keep the notebook small. For all of it: {which}{ids}"
    return view


def group_bundle(group: RunGroup) -> dict[str, str]:
    """What a notebook saves: script-free HTML, and plain text that is stable across reruns."""
    html = _fitted(lambda d: _render("view.html", view=_saved_view(group, d)), SAVED_BYTES)
    return {"text/html": html, "text/plain": group_text(group)}


def group_text(group: RunGroup) -> str:
    def draw(limits: Limits) -> str:
        limits.blocks = False
        return _render("view.txt", view=group.view(limits, privacy.keep_text))

    return _fitted(draw, TEXT_BYTES, _TEXT_LEVELS)


def live_html(group: RunGroup, limits: Limits | None = None, **controls: Any) -> str:
    """The view for a widget, which brings the style sheet and may add controls."""

    def draw(limits: Limits) -> str:
        return _render("view.html", inline=False, view=group.view(limits), **controls)

    return draw(limits) if limits else _fitted(draw, LIVE_BYTES, LEVELS[2:])


def budget_html(table: BudgetTable, inline: bool = True) -> str:
    return _render("budget.html", inline, table=table)


def budget_bundle(table: BudgetTable) -> dict[str, str]:
    return {"text/html": budget_html(table), "text/plain": _render("budget.txt", table=table)}


def bundle(value: Run | RunDiff) -> dict[str, str]:
    if isinstance(value, Run):
        return group_bundle(RunGroup([value]))

    def draw(template: str, limits: Limits) -> str:
        return _render(template, diff=diff_view(value, limits, privacy.keep_text))

    return {
        "text/html": _fitted(lambda limits: draw("diff.html", limits), SAVED_BYTES),
        "text/plain": _fitted(lambda limits: draw("diff.txt", limits), TEXT_BYTES),
    }


def save_run(run: Run, path: str | PathLike[str]) -> None:
    suffix = Path(path).suffix.lower()
    if suffix == ".jsonl":
        write_events(run.events, path)
    elif suffix in (".html", ".htm"):
        write_atomically(path, [_page(RunGroup([run])).encode()])
    else:
        raise ValueError(f"A run is saved as .jsonl (its events) or .html (its view), not {path}.")


def _page(group: RunGroup) -> str:
    def draw(limits: Limits) -> str:
        view = group.view(limits)
        if limits.left_out:
            view.footnote = "Shortened. Save the run as .jsonl for all of it."
        return _render("page.html", inline=False, view=view, sheet=Markup(stylesheet()))

    return _fitted(draw, FILE_BYTES, _FILE_LEVELS)

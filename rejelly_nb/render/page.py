"""Filling in the templates, with styles that suit a notebook, a widget or a file."""

import re
from functools import cache, lru_cache
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from rejelly_nb.render.columns import Columns, in_text
from rejelly_nb.render.format import (
    cost_text,
    one_line,
    printable,
    spend_text,
    tokens_text,
    usage_notes,
)
from rejelly_nb.tracing.trace_file import write_atomically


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
        "spend": spend_text,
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


def render_template(template: str, inline: bool = True, **values: Any) -> str:
    text = _environment(inline).get_template(template).render(values)
    return printable(text).strip()


def render_view(template: str, view: object) -> str:
    """A view that is small by itself, as a notebook saves it."""
    return render_template(template, view=view)


def render_live(template: str, view: object, trace: str = "") -> str:
    """A view for a widget, with the `live_html` of a trace in it."""
    return render_template(template, inline=False, view=view, trace=Markup(trace))


def save_page(path: str | PathLike[str], template: str, view: object) -> None:
    """Write a view, which has a `title`, as one page with no script."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"This is saved as a page, so the name must end in .html, not {path}.")
    write_atomically(path, [whole_page(template, view=view).encode()])


def whole_page(body: str, **values: Any) -> str:
    return render_template(
        "page.html", inline=False, body=body, sheet=Markup(stylesheet()), **values
    )

"""Prompts as Jinja templates: what a `%%prompt` cell runs, and what its exported module calls."""

import builtins
import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta

from rejelly_nb.core.hooks.scope import expect_scope
from rejelly_nb.core.llm.content import is_picture, table_text
from rejelly_nb.core.values.convert import to_plain
from rejelly_nb.core.values.json import dumps, library_of
from rejelly_nb.errors import PromptTemplateError

__all__ = ["render_prompt"]

_IMAGE = f"\0{os.urandom(8).hex()}\0"  # no value can hold this by chance
_IMAGES = "rejelly images"


@jinja2.pass_context
def _as_text(context: jinja2.runtime.Context, value: Any) -> Any:
    """Print a value whole: `str` would leave out the middle of a frame or an array."""
    if inspect.isroutine(value) or inspect.isclass(value):
        raise PromptTemplateError(
            f"The prompt would hold the function or class `{value.__name__}`, and not a value. "
            "Call it, or define the variable that you meant."
        )
    if is_picture(value):
        context[_IMAGES].append(value)
        return _IMAGE
    if library_of(value) in ("pandas", "numpy") and getattr(value, "ndim", 0) > 0:
        return table_text(value)
    if isinstance(value, dict | list | tuple):
        return dumps(to_plain(value)).decode()
    return value


_environment = jinja2.Environment(
    undefined=jinja2.StrictUndefined,
    finalize=_as_text,
    comment_start_string="\0#",  # "{#" is ordinary text in CSS and Markdown
    comment_end_string="#\0",
)
# Without Jinja's own globals, which would hide a parameter named `range` or `namespace`.
_bare_environment = _environment.overlay()
_bare_environment.globals = {}
_compile = lru_cache(maxsize=256)(_environment.from_string)


def template_names(template: str) -> list[str]:
    """The variables that a template reads."""
    try:
        return sorted(meta.find_undeclared_variables(_bare_environment.parse(template)))
    except jinja2.TemplateSyntaxError as error:
        raise PromptTemplateError(
            f"Line {error.lineno} of the prompt is not valid Jinja: {error.message} "
            "To send {{ or {% as text, put it between {% raw %} and {% endraw %}."
        ) from None


def render_prompt(
    template: str,
    arguments: Mapping[str, Any] | None = None,
    fallbacks: Mapping[str, Callable[[], Any]] | None = None,
) -> Any:
    """Fill a template, for `equip_instruction`. Values are never read as templates themselves.

    Each name in `fallbacks` comes from the scope if it is there, and else from its function.

        equip_instruction(render_prompt("Sort this: {{ ticket }}", {"ticket": ticket}))
    """
    scope, images = expect_scope(), list[Any]()
    values = {**(arguments or {}), _IMAGES: images}
    for name, fallback in (fallbacks or {}).items():
        with suppress(NameError):
            value = scope[name] if name in scope else fallback()
            if not (callable(value) and value is vars(builtins).get(name)):  # `id`, `input`…
                values[name] = value
    try:
        text = _compile(template).render(values)
    except jinja2.UndefinedError as error:
        raise PromptTemplateError(
            f"In the prompt, {error.message}. A name must be a parameter, a key of the scope "
            "or a notebook variable."
        ) from None
    except RecursionError:
        raise PromptTemplateError("A value in the prompt is nested too deeply to print.") from None
    if not images:
        return text
    first, *rest = text.split(_IMAGE)
    parts = [first, *(part for pair in zip(images, rest, strict=False) for part in pair)]
    return [part for part in parts if not isinstance(part, str) or part]

"""Prompts as Jinja templates: what a `%%prompt` cell runs, and what its exported module calls."""

import builtins
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jinja2
from jinja2 import meta

from rejelly_nb._jinja import environment, render
from rejelly_nb.core.hooks.scope import expect_scope
from rejelly_nb.errors import PromptTemplateError

__all__ = ["render_prompt"]

# Without Jinja's own globals, which would hide a parameter named `range` or `namespace`.
_bare_environment = environment.overlay()
_bare_environment.globals = {}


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
    scope, values = expect_scope(), dict(arguments or {})
    for name, fallback in (fallbacks or {}).items():
        with suppress(NameError):
            value = scope[name] if name in scope else fallback()
            if not (callable(value) and value is vars(builtins).get(name)):  # `id`, `input`…
                values[name] = value
    try:
        return render(template, values)
    except jinja2.UndefinedError as error:
        raise PromptTemplateError(
            f"In the prompt, {error.message}. A name must be a parameter, a key of the scope "
            "or a notebook variable."
        ) from None
    except RecursionError:
        raise PromptTemplateError("A value in the prompt is nested too deeply to print.") from None

"""Catching mistakes in a cell that would otherwise go unnoticed, or waste a model call."""

import ast
import re
from collections.abc import Container
from inspect import iscoroutine

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult

_LINE_MAGIC_OVER_A_BODY = re.compile(
    r"(?:\s*#.*\n)*\s*%agent\b.*\n(?:.*\n)*?(?:return\b|equip_(?:system|instruction|tool)\()"
)
_PLACEHOLDER = re.compile(
    r"""\{%[-+]?\s*raw\b.*?(?:endraw|\Z) | \{\{.*?(?:\}\}|\Z)     # Jinja's own
      | (?:\\[A-Za-z]+|[_^])(?:\{[^{}]*\})+                       # LaTeX, as in \frac{x}{y}
      | \{ (?P<value> (?P<name>\w+) (?:\.\w+|\[[^][{}]*\])* ) (?:![rs]|:[,.][\w.%]*)? \}""",
    re.DOTALL | re.VERBOSE,
)
_MAY_BE_NONE = re.compile(r"\b(None|Optional|Any|object|NoReturn|Never)\b")
_AWAIT_HINT = "An `await` is missing. For many rows at once, use `await map_agent(agent, data)`."


def check_line_magic(cell: str) -> None:
    if _LINE_MAGIC_OVER_A_BODY.match(cell):
        raise UsageError("%agent calls an agent. To define one from this cell, write %%agent.")


def check_body(body: ast.Module, returns: ast.expr | None) -> None:
    if not body.body:
        raise UsageError("%%agent: the cell has no code. Put the agent's Python below it.")
    if isinstance(last := body.body[-1], ast.AsyncFunctionDef | ast.FunctionDef):
        raise UsageError(
            f"%%agent: the cell is already a function's body, and never calls {last.name}. "
            "Remove the `def` line."
        )
    has_exit = any(isinstance(node, ast.Return | ast.Raise | ast.While) for node in ast.walk(body))
    if returns and not has_exit and not isinstance(last, ast.Expr):
        promised = ast.unparse(returns)
        if not _MAY_BE_NONE.search(promised):
            raise UsageError(f"%%agent: it should give {promised}, but has no `return`.")


def check_placeholders(template: str, unused_names: Container[str]) -> None:
    """Refuse `{text}`, written as in an f-string, where `text` has a value that is never sent."""
    for found in _PLACEHOLDER.finditer(template):
        if found["name"] and found["name"] in unused_names:
            raise UsageError(
                f"%%prompt: {found[0]} would be sent as typed. Write {{{{ {found['value']} }}}}. "
                "If you do mean the braces, put them between {% raw %} and {% endraw %}."
            )


def missing_await_hint(result: ExecutionResult) -> str | None:
    """A hint for a cell that shows one of our coroutines, or uses a coroutine as a value."""
    error, value = result.error_in_exec, result.result
    if iscoroutine(value) and value.cr_frame:
        return _AWAIT_HINT if "rejelly_nb" in value.cr_frame.f_globals["__name__"] else None
    misused = isinstance(error, AttributeError | TypeError) and "'coroutine'" in str(error)
    return _AWAIT_HINT if misused and not hasattr(error, "__notes__") else None

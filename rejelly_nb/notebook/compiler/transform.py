"""Rewrites of a cell's text, before and after IPython's own."""

import ast
import re
from collections.abc import Callable, Iterator

from IPython.core.interactiveshell import InteractiveShell

from rejelly_nb.notebook.compiler.flags import UNREADABLE

_HEADER = re.compile(r"\s*%%(agent|prompt|chat)(?:[ \t]+|\s*$)")
_RUNNING_MAGICS = ("agent", "prompt", "chat", "replay")
_AWAITED = "(await get_ipython().magics_manager.registry['AgentMagics'].awaited({}))"
_OWN_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def keep_body_as_typed(lines: list[str]) -> list[str]:
    """Call our cell magics before IPython strips `>>> ` from the body or trips on comments above.

    Those comments are passed on as the start of the magic's line, so that line numbers hold.
    """
    for index, line in enumerate(lines):
        if header := _HEADER.match(line):
            above, body = "".join(lines[:index]), "".join(lines[index + 1 :])
            call = header[1], above + line[header.end() :].rstrip(), body
            return [f"get_ipython().run_cell_magic{call!r}\n"]
        if line.strip() and not line.lstrip().startswith("#"):
            break
    return lines


# Keeps a terminal from taking the magic's first line for a finished cell.
keep_body_as_typed.has_side_effects = True  # type: ignore[attr-defined]


class AwaitMagics:
    """Turns our magics into top-level awaits, so that the kernel can take clicks while they run.

    Inside `%%time`, `%run` or a function, nothing could await them, and they are left as they are.
    """

    def __init__(self, shell: InteractiveShell, is_outermost: Callable[[], bool]) -> None:
        self._shell, self._is_outermost = shell, is_outermost

    def __call__(self, lines: list[str]) -> list[str]:
        source = "".join(lines)
        if not (self._is_outermost() and self._shell.autoawait and "_magic(" in source):
            return lines
        try:
            calls = list(_magic_calls(ast.parse(source)))
        except UNREADABLE:
            return lines
        rows = source.encode().splitlines(keepends=True)
        for call in reversed(calls):
            rewrite(rows, call, _AWAITED.format(", ".join(map(ast.unparse, call.args))))
        return [row.decode() for row in rows]


def rewrite(rows: list[bytes], call: ast.Call, code: str) -> None:
    """Put code in place of a call of one line. The rows are bytes, which its columns count."""
    row = rows[call.lineno - 1]
    rows[call.lineno - 1] = row[: call.col_offset] + code.encode() + row[call.end_col_offset :]


def magic_call(node: ast.AST) -> tuple[str, str] | None:
    """The name and line of the magic that IPython has translated into this node."""
    match node:
        case ast.Call(
            ast.Attribute(ast.Call(ast.Name("get_ipython")), "run_line_magic" | "run_cell_magic"),
            [ast.Constant(str(name)), ast.Constant(str(line)), *_],
        ) if node.lineno == node.end_lineno:
            return name, line
    return None


def _magic_calls(node: ast.AST) -> Iterator[ast.Call]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call) and (call := magic_call(child)):
            if call[0] in _RUNNING_MAGICS:
                yield child
        elif not isinstance(child, (*_OWN_SCOPES, ast.GeneratorExp)):
            yield from _magic_calls(child)

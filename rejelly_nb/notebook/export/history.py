"""Which statements of the notebook gave each name its value."""

import ast
import copy
import symtable
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from IPython.core.interactiveshell import InteractiveShell

from rejelly_nb.notebook.compiler.define import cells_run, global_names
from rejelly_nb.notebook.compiler.flags import UNREADABLE

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


@dataclass(frozen=True, slots=True)
class Statement:
    source: str
    place: int  # of its cell, in the history
    is_import: bool = False
    is_assignment: bool = False

    def builds_on(self, name: str) -> bool:
        """Whether it extends the name's earlier value, as `a = a.fork()` and `import a.b` do."""
        if self.is_import:
            return self.source.startswith(f"import {name}.")
        return self.is_assignment and name in names_read_by(self.source)


def bindings(shell: InteractiveShell) -> dict[str, list[Statement]]:
    """For each name, the last statement that bound it, after those that it builds on.

    A name has none if it was last bound by what can't be run again, such as a loop or an `await`.
    """
    found: dict[str, list[Statement]] = {}
    for place, cell in enumerate(cells_run(shell)):
        with suppress(*UNREADABLE):
            for node in ast.parse(cell).body:
                updated: dict[str, list[Statement]] = {name: [] for name in _assigned_by(node)}
                for name, statement in _repeatable_in(node, cell, place):
                    earlier = updated.get(name) or found.get(name, [])
                    updated[name] = (
                        [*earlier, statement] if statement.builds_on(name) else [statement]
                    )
                found |= updated
    return found


def names_read_by(source: str) -> set[str]:
    return global_names(symtable.symtable(source, "<cell>", "exec"))


def _repeatable_in(node: ast.stmt, cell: str, place: int) -> Iterator[tuple[str, Statement]]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            alone = copy.copy(node)
            alone.names = [alias]
            name = alias.asname or alias.name.partition(".")[0]
            yield name, Statement(ast.unparse(alone), place, is_import=True)
    elif isinstance(node, _DEFINITIONS):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        lines = cell.split("\n")[first - 1 : node.end_lineno]
        yield node.name, Statement("\n".join(lines), place)
    elif isinstance(node, ast.Try | ast.If | ast.With):
        for inner in ast.walk(node):
            if isinstance(inner, ast.Import | ast.ImportFrom):
                yield from _repeatable_in(inner, cell, place)
    elif type(node).__name__ in ("Assign", "AnnAssign", "TypeAlias"):
        if any(isinstance(inner, ast.Await) for inner in ast.walk(node)):
            return
        source = ast.get_source_segment(cell, node) or ""
        for name in _assigned_by(node):
            yield name, Statement(source, place, is_assignment=True)


def _assigned_by(node: ast.AST) -> Iterator[str]:
    """The notebook's variables that it sets, other than by importing."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _assigned_by(child)

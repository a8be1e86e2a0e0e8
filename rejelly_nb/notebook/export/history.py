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
    """For each name, the last statement that bound it, after those that it builds on."""
    found: dict[str, list[Statement]] = {}
    for place, cell in enumerate(cells_run(shell)):
        with suppress(*UNREADABLE):
            for node in ast.parse(cell).body:
                for name, statement in _bound_by(node, cell, place):
                    earlier = found.get(name, []) if statement.builds_on(name) else []
                    found[name] = [*earlier, statement]
    return found


def names_read_by(source: str) -> set[str]:
    return global_names(symtable.symtable(source, "<cell>", "exec"))


def _bound_by(node: ast.stmt, cell: str, place: int) -> Iterator[tuple[str, Statement]]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            alone = copy.copy(node)
            alone.names = [alias]
            name = alias.asname or alias.name.partition(".")[0]
            yield name, Statement(ast.unparse(alone), place, is_import=True)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        lines = cell.split("\n")[first - 1 : node.end_lineno]
        yield node.name, Statement("\n".join(lines), place)
    elif isinstance(node, ast.Try | ast.If | ast.With):
        for inner in ast.walk(node):
            if isinstance(inner, ast.Import | ast.ImportFrom):
                yield from _bound_by(inner, cell, place)
    elif type(node).__name__ in ("Assign", "AnnAssign", "TypeAlias"):
        if any(isinstance(inner, ast.Await) for inner in ast.walk(node)):
            return
        source = ast.get_source_segment(cell, node) or ""
        for symbol in symtable.symtable(source, "<cell>", "exec").get_symbols():
            if symbol.is_assigned():
                yield symbol.get_name(), Statement(source, place, is_assignment=True)

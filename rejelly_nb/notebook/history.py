"""Which statement of the notebook last bound each name."""

import ast
import copy
import symtable
from collections.abc import Iterator
from dataclasses import dataclass

from IPython.core.interactiveshell import InteractiveShell


@dataclass(frozen=True, slots=True)
class Statement:
    source: str
    is_import: bool = False
    is_assignment: bool = False


def last_bindings(shell: InteractiveShell) -> dict[str, Statement]:
    bindings: dict[str, Statement] = {}
    assert shell.history_manager
    for cell in shell.history_manager.input_hist_parsed:
        try:
            statements = ast.parse(cell).body
        except (SyntaxError, ValueError):
            continue
        for node in statements:
            bindings.update(_bound_by(node, cell))
    return bindings


def _bound_by(node: ast.stmt, cell: str) -> Iterator[tuple[str, Statement]]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            alone = copy.copy(node)
            alone.names = [alias]
            name = alias.asname or alias.name.partition(".")[0]
            yield name, Statement(ast.unparse(alone), is_import=True)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        yield node.name, Statement("\n".join(cell.split("\n")[first - 1 : node.end_lineno]))
    elif isinstance(node, ast.Try | ast.If | ast.With):
        for inner in ast.walk(node):
            if isinstance(inner, ast.Import | ast.ImportFrom):
                yield from _bound_by(inner, cell)
    elif type(node).__name__ in ("Assign", "AnnAssign", "TypeAlias"):
        if any(isinstance(inner, ast.Await) for inner in ast.walk(node)):
            return
        source = ast.get_source_segment(cell, node) or ""
        for symbol in symtable.symtable(source, "<cell>", "exec").get_symbols():
            if symbol.is_assigned():
                yield symbol.get_name(), Statement(source, is_assignment=True)

"""The Python function that a cell stands for. Its lines are the cell's lines."""

import ast
import io
import textwrap
from collections.abc import Iterable

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import TransformerManager

from rejelly_nb.notebook.compiler.assignments import read_assignments
from rejelly_nb.notebook.compiler.checks import check_placeholders
from rejelly_nb.notebook.compiler.flags import UNREADABLE, is_expression, split_code
from rejelly_nb.notebook.compiler.header import PROMPT_FLAGS, Header, parameters_of
from rejelly_nb.notebook.compiler.transform import magic_call, rewrite
from rejelly_nb.templates import template_names

_INDENT = "    "


def function_source(header: Header, name: str, body: str) -> str:
    """`body` is plain Python. A final bare expression is returned."""
    tree = ast.parse(body)
    rows = [row.decode() for row in body.encode().splitlines(keepends=True)]
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        row = rows[last.lineno - 1].encode()
        rows[last.lineno - 1] = (
            row[: last.col_offset] + b"return " + row[last.col_offset :]
        ).decode()
    in_strings = {
        number
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for number in range(node.lineno, node.end_lineno or 0)
    }
    indented = (
        row if index in in_strings or not row.strip() else _INDENT + row.lstrip("\f")
        for index, row in enumerate(rows)
    )
    return f"{header.above}async def {name}{header.signature}:\n{''.join(indented)}"


def plain_python(body: str) -> str:
    """The body of an `%%agent` cell, with the magics in it translated."""
    body = body.rstrip() + "\n"
    try:
        ast.parse(body)
    except SyntaxError:
        return _without_magics(body)
    except UNREADABLE as error:
        reason = str(error) or "it is nested too deeply"
        raise UsageError(f"%%agent: Python can't read this cell: {reason}.") from None
    return body


def _without_magics(body: str) -> str:
    if body.lstrip("\n").startswith((" ", "\t")):
        body = textwrap.dedent(body)
    body = "".join(TransformerManager().do_token_transforms(io.StringIO(body).readlines()))
    rows = body.encode().splitlines(keepends=True)
    for node in ast.walk(ast.parse(body)):
        if (
            isinstance(node, ast.Call)
            and (call := magic_call(node))
            and (code := _translate(*call))
        ):
            rewrite(rows, node, code)
    return b"".join(rows).decode()


def _translate(magic: str, line: str) -> str | None:
    if magic == "equip_scope":
        values, clear = read_assignments("%equip_scope", line)
        if clear or values is None:
            raise UsageError("Inside an agent, %equip_scope takes name=value. UNSET hides a key.")
        return f"equip_scope({values})"
    if magic == "agent" and (split := split_code(line, is_expression)) and split[0]:
        if split[1][:1] not in ("", "#"):
            raise UsageError(
                f"Inside an agent, %agent takes no flags, as in {split[1]!r}. For a cap, "
                "use `async with run_with(budget=...)`."
            )
        return f"await ({split[0].removeprefix('await ')})"
    if magic in ("agent", "model", "budget", "equip_resource", "cache", "replay"):
        raise UsageError(
            f"%{magic} is for the whole notebook, so give it a cell of its own. For this agent, "
            "use --model, --budget or equip_resource()."
        )
    return None


def prompt_body(header: Header, template: str, variables: Iterable[str]) -> str:
    """The body of the agent that a `%%prompt` cell defines."""
    definition, flags = header.definition, header.flags
    parameters = parameters_of(definition)
    whole = f"{template}\n{flags.system or ''}"
    check_placeholders(whole, {*parameters, *variables}.difference(template_names(whole)))
    statements = []
    if flags.system:
        statements.append(f"equip_system({_rendering(flags.system, parameters)})")
    for name in filter(None, map(str.strip, (flags.tools or "").split(","))):
        if not is_expression(name):
            PROMPT_FLAGS.error(f"--tools takes names with commas between them, not {name!r}.")
        statements.append(f"equip_tool({name})")
    statements.append(f"equip_instruction({_rendering(template.rstrip(), parameters)})")
    schema = ast.unparse(definition.returns) if definition.returns else ""
    return "\n".join([*statements, f"return await prompt_agent({schema})\n"])


def _rendering(template: str, parameters: list[str]) -> str:
    """Source that renders the template. Lambdas let export and Dask see the variables it reads."""
    names = template_names(template)
    given = ", ".join(f"{name!r}: {name}" for name in names if name in parameters)
    others = [name for name in names if name not in parameters]
    looked_up = ", ".join(
        f"{name!r}: lambda: {name if is_expression(name) else 'undefined'}" for name in others
    )
    return f"render_prompt({template!r}, {{{given}}}, {{{looked_up}}})"

"""Reading the `name=value` pairs of `%equip_scope` and `%equip_resource`."""

import ast
import io
import re
import tokenize

from IPython.core.error import UsageError

from rejelly_nb.notebook.compiler.flags import UNREADABLE, is_expression


def read_assignments(magic: str, line: str) -> tuple[str | None, bool]:
    """Turn `settings a=1 b=f(x)` into the source of a dict, and say if `--clear` was there."""
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(line.strip()).readline))
    except (tokenize.TokenError, *UNREADABLE):
        raise UsageError(f"{magic}: a bracket or quote is not closed in {line!r}.") from None
    comments = [token.start[1] for token in tokens if token.type == tokenize.COMMENT]
    line = line.strip()[: min(comments, default=len(line))]
    starts = _assignment_starts(tokens)
    pieces = [line[a:b] for a, b in zip([0, *starts], [*starts, len(line)], strict=True)]
    entries, clear = [], False
    for index, piece in enumerate(pieces):
        piece, flags = re.subn(r"^--clear\b|\s--clear\s*$", "", piece)
        clear |= bool(flags)
        if index:
            name, _, value = piece.partition("=")
            entries.append(f"{name.strip()!r}: {_expression(magic, value, piece)}")
        elif piece.strip():
            entries.append(f"**{_expression(magic, piece.strip().removeprefix('**'), piece)}")
    return ("{" + ", ".join(entries) + "}" if entries else None), clear


def _assignment_starts(tokens: list[tokenize.TokenInfo]) -> list[int]:
    starts, depth = [], 0
    for index, token in enumerate(tokens[:-1]):
        if token.type == tokenize.OP:
            depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
        column = token.start[1]
        apart = column == 0 or token.line[column - 1 : column] in (" ", "\t", ",")
        if token.type == tokenize.NAME and tokens[index + 1].string == "=" and not depth and apart:
            starts.append(column)
    return starts


def _expression(magic: str, text: str, whole: str) -> str:
    text = text.strip().removesuffix(",").strip()
    if text.startswith("--") or not is_expression(text):
        raise UsageError(
            f"{magic}: can't read {whole.strip()!r}. Write name=value, where the value is Python: "
            'company="Acme Ltd" limit=3'
        )
    return f"({text})" if isinstance(ast.parse(text, mode="eval").body, ast.Tuple) else text

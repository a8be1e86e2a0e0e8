"""Reading what follows a magic's name."""

import argparse
import ast
import difflib
import io
import math
import re
import tokenize
from collections.abc import Callable
from typing import Any, NoReturn

from IPython.core.error import UsageError

# What Python's parser raises for bad syntax, null bytes, lone surrogates and deep nesting.
UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)

_FLAG_OR_COMMENT = re.compile(r"(?:^|(?<=\s))[-–—]-?[A-Za-z]|#")
_PIECE = re.compile(r""""(?:\\.|[^"\\])*+"|"[^"]*"|'[^']*'|\s+|.""")
_ESCAPE_OR_JINJA = re.compile(r"""\\([nt"\\])|\{\{.*?\}\}|\{%.*?%\}""")
_ESCAPES = {"n": "\n", "t": "\t", '"': '"', "\\": "\\"}
_DOLLARS = re.compile(r"\$?(\d{1,3}(,\d{3})+\.?\d*|\d[\d_]*\.?\d*(e-?\d+)?|\.\d+)", re.IGNORECASE)


class Flags(argparse.ArgumentParser):
    """A magic's flags. Misuse is a one-line `UsageError`."""

    def __init__(self, magic: str) -> None:
        super().__init__(magic, add_help=False, allow_abbrev=False)

    def add(self, *names: str, **options: Any) -> "Flags":
        self.add_argument(*names, **options)
        return self

    def switch(self, name: str) -> "Flags":
        return self.add(name, action="store_true")

    @property
    def names(self) -> list[str]:
        return list(self._option_string_actions)

    def read(self, text: str) -> argparse.Namespace:
        values, unknown = self.parse_known_args(self._words(text))
        if unknown:
            close = difflib.get_close_matches(unknown[0].partition("=")[0], self.names, 1)
            flags = f"It takes {', '.join(self.names)}." if self.names else f"See {self.prog}?"
            self.error(
                f"{unknown[0]} is unknown. {f'Did you mean {close[0]}?' if close else flags}"
            )
        return values

    def _words(self, text: str) -> list[str]:
        """As a shell splits, but `out.loc[0, "run_id"]`, `a, b` and `C:\\x#1` stay as they are."""
        words: list[str] = []
        depth, apart = 0, True
        for piece in _PIECE.findall(text):
            if piece in ('"', "'"):
                self.error("a quote is not closed")
            if piece == "#" and apart:
                break
            if piece.isspace() and not depth:
                apart = True
                continue
            if apart and not (words and words[-1].endswith(",") and piece.isalpha()):
                words.append("")
            apart = False
            words[-1] += piece[1:-1] if piece[0] in "\"'" and not depth else piece
            depth = max(depth + (piece in "([{") - (piece in ")]}"), 0)
        if depth:
            self.error("a bracket is not closed")
        return words

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}")


def dollars(text: str) -> float:
    """`5`, `$5` and `5.00` are the same. `0,50` and `1,000` could each be read two ways."""
    ambiguous = re.fullmatch(r"\$?\d+,\d+", text)
    if ambiguous or not _DOLLARS.fullmatch(text):
        hint = "has a comma, which could mean two things" if ambiguous else "is not an amount"
        raise argparse.ArgumentTypeError(f"{text!r} {hint}. Write dollars as 5, $5 or 0.50.")
    amount = float(re.sub("[$,_]", "", text))
    if math.isinf(amount):
        raise argparse.ArgumentTypeError(f"{text!r} is too large.")
    return amount


def unescaped(text: str) -> str:
    """Read the common escapes as Python does. Inside its own tags, Jinja reads them."""
    return _ESCAPE_OR_JINJA.sub(lambda found: _ESCAPES.get(found[1], found[0]), text)


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"needs a whole number, {least} or more, not {text!r}")
        return int(text)

    return whole_number


def split_code(line: str, is_whole: Callable[[str], bool]) -> tuple[str, str] | None:
    """Split a line into the Python that it starts with, and its flags or comment."""
    for end in [*(mark.start() for mark in _FLAG_OR_COMMENT.finditer(line)), len(line)]:
        if not (code := line[:end].strip()) or is_whole(code):
            return code, line[end:]
    return None


def is_expression(code: str) -> bool:
    try:
        ast.parse(code, mode="eval")
    except UNREADABLE:
        return False
    return True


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

"""Reading what follows a magic's name."""

import argparse
import ast
import difflib
import math
import re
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

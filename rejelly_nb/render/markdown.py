"""Markdown as a flat list of pieces, for `markdown.html` to draw.

The parser's own HTML is never used. The template escapes every text, so a page gets only the tags
that the parser names, and no attribute but a checked link, a list's start or a cell's alignment.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_MAX_PIECES = 20_000
_MAX_NESTING = 20  # the parser drops what lies deeper
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
# What Markdown would swallow, though it is seldom meant as markup.
_AS_WRITTEN = re.compile(
    r"""
    \\[^\sA-Za-z\d]                        # a backslash, as in paths, patterns and LaTeX
    | (?<=\})_                             # the subscript of \hat{x}_1
    | (?<=[\d)])\*\*?(?=[\d(])             # the stars of (2)*(3)
    | (?<=[A-Za-z\d])\*\*?(?=[A-Za-z\d])   # and of x**2
    | __[a-z][a-z_]{0,30}__                # Python's names, such as __init__
    """,
    re.ASCII | re.VERBOSE,
)
_PLAIN = frozenset({"paragraph_open", "paragraph_close", "inline", "text", "softbreak"})
_LOOKS = {
    **dict.fromkeys(["h1", "h2"], "md-title"),
    **dict.fromkeys(["h3", "h4", "h5", "h6"], "md-subtitle"),
    **dict.fromkeys(["ul", "ol"], "md-list"),
    **dict.fromkeys(["th", "td"], "md-cell"),
    **{tag: f"md-{tag}" for tag in ("p", "blockquote", "table", "pre", "code", "hr", "a")},
}


class Piece(NamedTuple):
    """A tag that opens or closes, a `void` one, or `text` that may have a tag of its own."""

    kind: Literal["open", "close", "void", "text"]
    tag: str = ""
    text: str = ""
    href: str = ""
    start: int | None = None
    style: str = ""

    @property
    def look(self) -> str:
        return _LOOKS.get(self.tag, "")


def _keep_as_written(state: StateInline, silent: bool) -> bool:
    if not (found := _AS_WRITTEN.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "maxNesting": _MAX_NESTING})
        self.enable(["table", "strikethrough"])
        # These would hide a backslash, an "&lt;", or a line such as "[1]: https://example.com".
        self.disable(["escape", "entity", "reference"])
        self.inline.ruler.before("escape", "as_written", _keep_as_written)

    def validateLink(self, url: str) -> bool:
        return _SAFE_LINK.match(url) is not None


_parser = _Parser()


@lru_cache(maxsize=256)  # a live view draws the same replies many times
def markdown_pieces(text: str) -> tuple[Piece, ...]:
    """Nothing for a text that reads better as it is: one with no markup or too much, or JSON."""
    if _is_json(text) or _most_cells(text) > _MAX_PIECES:
        return ()
    tokens = [each for token in _parser.parse(text) for each in (token, *(token.children or ()))]
    too_much = len(tokens) > _MAX_PIECES or any(t.level >= _MAX_NESTING - 1 for t in tokens)
    if too_much or all(token.type in _PLAIN for token in tokens):
        return ()
    pieces = tuple(_pieces(tokens))
    return pieces if any(piece.text for piece in pieces) else ()  # "42." is no empty list


def _most_cells(text: str) -> int:
    """Short rows are filled out, so a small text can stand for a table that takes long to parse."""
    lines = text.splitlines()
    return len(lines) * max((line.count("|") for line in lines), default=0)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _pieces(tokens: Iterable[Token]) -> Iterator[Piece]:
    for token in tokens:
        if token.hidden or token.type == "inline":
            continue
        match token.type:
            case "fence" | "code_block":
                yield Piece("text", "pre", token.content.removesuffix("\n"))
            case "image":  # loading it would tell its server that the page was opened
                yield Piece("text", "a", f"[image: {token.content}]", str(token.attrs["src"]))
            case "softbreak" | "hardbreak" | "hr":
                yield Piece("void", token.tag)
            case _ if token.nesting > 0:
                yield _opening(token)
            case _:
                yield Piece("close" if token.nesting else "text", token.tag, token.content)


def _opening(token: Token) -> Piece:
    href, start = str(token.attrs.get("href", "")), token.attrs.get("start")
    style = str(token.attrs.get("style", "text-align:left" if token.tag in ("th", "td") else ""))
    return Piece("open", token.tag, "", href, None if start is None else int(start), style)

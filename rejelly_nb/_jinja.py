"""Jinja, made to print every value whole: in `{{ }}`, after `~` or `%`, and through filters."""

import inspect
import json
import re
import secrets
import string
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial, wraps
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.filters import make_attrgetter
from jinja2.visitor import NodeTransformer

from rejelly_nb.core.llm.content import MAX_FRAME_CELLS, is_file_or_picture, to_part
from rejelly_nb.core.llm.data import Encoder, prints_whole
from rejelly_nb.core.llm.files import read_file
from rejelly_nb.core.llm.images import once_for_each_figure
from rejelly_nb.errors import PromptTemplateError

# While a template is filled, this and a number stand for a picture or a PDF. No value holds it by
# chance, and it has only digits, which filters such as `upper` leave alone.
_MARK = f"\0{secrets.randbits(64)}"
_PICTURE = re.compile(rf"{_MARK}0(\d+)\0")
_TEXT_FILTERS = (
    *("capitalize", "center", "e", "escape", "forceescape", "format", "indent", "lower", "replace"),
    *("safe", "striptags", "title", "trim", "truncate", "upper", "urlize", "wordcount", "wordwrap"),
)
_encoder: ContextVar[Encoder] = ContextVar("encoder")


def render(template: str, values: Mapping[str, Any]) -> Any:
    """The text, or a list of texts and parts if there are pictures or PDFs."""
    token = _encoder.set(encoder := Encoder(MAX_FRAME_CELLS, as_printed=True))
    try:
        text = _compile(template).render(values)
    finally:
        _encoder.reset(token)
    if not encoder.attached:
        return text
    pieces = _PICTURE.split(text)
    if any(_MARK[:4] in piece for piece in pieces[::2]):
        raise PromptTemplateError(
            "A filter in the prompt cut through an image or a PDF. Print it alone."
        )
    return [
        to_part(encoder.attached[int(piece)]) if position % 2 else piece
        for position, piece in enumerate(pieces)
        if piece
    ]


def _printable(value: Any) -> Any:
    """The value itself if `str` does it justice, and otherwise its text."""
    if type(value) is str or isinstance(value, jinja2.Undefined):
        return value
    if inspect.isroutine(value) or inspect.isclass(value):
        raise PromptTemplateError(
            f"The prompt would hold the function or class `{value.__name__}`, and not a value. "
            "Call it, or define the variable that you meant."
        )
    if is_file_or_picture(value):
        return _content_of(value)
    if not isinstance(value, dict | list | tuple) and prints_whole(value):
        return value
    if isinstance(value, list | tuple) and value and all(map(is_file_or_picture, value)):
        between = "\n\n" if any(isinstance(item, Path) for item in value) else ""
        return between.join(map(_content_of, once_for_each_figure(value)))
    return _with_pictures(_encoder.get().text, value)


def _content_of(value: Any) -> str:
    content = read_file(value) if isinstance(value, Path) else value
    if isinstance(content, str):
        return content
    return _mark(_encoder.get().attach(content))


def _with_pictures(write: Callable[[Any], str], value: Any) -> str:
    """A value's text, followed by the pictures that it refers to."""
    pictures = _encoder.get().attached
    before = len(pictures)
    return write(value) + "".join(map(_mark, range(before, len(pictures))))


def _mark(index: int) -> str:
    return f"{_MARK}0{index}\0"


def _on_whole_text(text_filter: Callable[..., Any]) -> Callable[..., Any]:
    own = int(hasattr(text_filter, "jinja_pass_arg"))  # Jinja passes some filters its own state

    @wraps(text_filter)
    def apply(*args: Any, **kwargs: Any) -> Any:
        named = {name: _printable(value) for name, value in kwargs.items()}
        return text_filter(*args[:own], *map(_printable, args[own:]), **named)

    return apply


def _string(value: Any) -> str:
    """This is how a template asks for a path's name, and not its file."""
    return str(value if isinstance(value, Path) else _printable(value))


def _join(values: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    if attribute is not None:
        values = map(make_attrgetter(environment, attribute), values)
    return str(d).join(str(_printable(value)) for value in values)


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter is for HTML, and escapes quotes, `<` and all that is not ASCII."""

    def write(value: Any) -> str:
        return json.dumps(_sorted(_encoder.get().data(value)), ensure_ascii=False, indent=indent)

    return _with_pictures(write, value)


def _sorted(data: Any) -> Any:
    """Keys in order, as Jinja has them. Those that were numbers go by value."""
    if isinstance(data, dict):
        numbers = all(key.isdecimal() for key in data)
        return {key: _sorted(data[key]) for key in sorted(data, key=int if numbers else str)}
    return list(map(_sorted, data)) if isinstance(data, list) else data


def _percent(left: Any, right: Any) -> Any:
    if not isinstance(left, str):
        return left % right
    if isinstance(right, Mapping) and "%(" in left:
        used = (key for key in right if f"%({key})" in left)
        return left % {key: _printable(right[key]) for key in used}
    return left % tuple(map(_printable, right if isinstance(right, tuple) else [right]))


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        return format(_printable(value), format_spec)


class _Environment(jinja2.Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        if attribute == "format" and isinstance(obj, str):
            return partial(_Formatter().format, obj)
        return super().getattr(obj, attribute)


class _Operators(NodeTransformer):
    """Sends the operands of `~` and `%` through our filters, as Jinja has no hook for them."""

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        node.nodes = [self._filtered(operand, "_printable") for operand in node.nodes]
        return node

    def visit_Mod(self, node: nodes.Mod) -> nodes.Node:
        return self._filtered(node.left, "_percent", self.visit(node.right))

    def _filtered(self, node: nodes.Expr, name: str, *args: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(self.visit(node), name, list(args), [], None, None, lineno=node.lineno)


environment = _Environment(
    undefined=jinja2.StrictUndefined,
    finalize=_printable,
    comment_start_string="\0#",  # "{#" is ordinary text in CSS and Markdown
    comment_end_string="#\0",
)
environment.filters |= {name: _on_whole_text(environment.filters[name]) for name in _TEXT_FILTERS}
environment.filters |= {
    "_percent": _percent,
    "_printable": _printable,
    "join": _join,
    "pprint": partial(_to_json, indent=2),
    "string": _string,
    "tojson": _to_json,
}


@lru_cache(maxsize=256)
def _compile(template: str) -> jinja2.Template:
    tree = _Operators().visit(environment.parse(template))
    return environment.from_string(tree.set_environment(environment))

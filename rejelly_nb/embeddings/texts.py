"""Checking the texts that `embed` is given, before anything is spent."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from rejelly_nb.core.llm.content import refuse_coroutine
from rejelly_nb.core.values.json import clean_text
from rejelly_nb.errors import InvalidContentError

MAX_TEXT_CHARS = 1_000_000


@dataclass(slots=True)
class Texts:
    """`firsts` has the position where each distinct text first stands. The others repeat one."""

    all: list[str]
    firsts: list[int]
    repeats: dict[int, int]


def read_texts(given: Iterable[str]) -> Texts:
    _check_collection(given)
    texts = Texts([], [], {})
    seen: dict[str, int] = {}
    for position, value in enumerate(given):
        texts.all.append(text := _checked(value, position))
        if (first := seen.setdefault(text, position)) == position:
            texts.firsts.append(position)
        else:
            texts.repeats[position] = first
    return texts


def _check_collection(given: object) -> None:
    refuse_coroutine(given)
    # Iterating over a table or a dict would give its names, and a set has no order.
    is_table = hasattr(type(given), "columns")
    if is_table or isinstance(given, Mapping | Set | bytes) or not isinstance(given, Iterable):
        raise InvalidContentError(
            f"embed takes a text, a list of texts or one column of a table, not a "
            f"{type(given).__name__}."
        )


def _checked(value: object, position: int) -> str:
    if hasattr(value, "as_py"):  # a cell of an Arrow column
        value = value.as_py()
    if not isinstance(value, str) or not value or value.isspace():
        raise InvalidContentError(
            f"Text {position:,} is {value!r:.60}, and only a str with something in it has an "
            "embedding. Leave such values out, or put text in their place."
        )
    if len(value) > MAX_TEXT_CHARS:
        raise InvalidContentError(
            f"Text {position:,} has {len(value):,} characters, and a text may have "
            f"{MAX_TEXT_CHARS:,}. Split it into passages."
        )
    return clean_text(str.__str__(value))

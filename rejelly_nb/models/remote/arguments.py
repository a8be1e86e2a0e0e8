"""The arguments of an earlier tool call, for the APIs that take them only as an object."""

from contextlib import suppress
from typing import Any

from rejelly_nb.core.values.json import parse_json


def as_object(text: str) -> dict[str, Any]:
    """The model may have written something else, which is then sent back as text."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := parse_json(text.encode(errors="replace")), dict):
            return arguments
    return {"invalid_json": text}

"""A job's rows as the texts that the student reads, and as those that show beside its answers."""

from collections.abc import Sequence
from typing import Any

from rejelly_nb.analysis.rows import input_text
from rejelly_nb.core.values.json import clean_text, dumps
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.jobs.inputs import Rows

_CHARS_OF_A_ROW = 2_000
_LEAST_CHARS_OF_A_CELL = 200


def texts_of(rows: Rows, positions: Sequence[int]) -> list[str]:
    """A cell that is the same in every row is left out, as it would only crowd out the others."""
    cells = [
        {name: _text(name, value) for name, value in rows.arguments(position).plain.items()}
        for position in positions
    ]
    names = dict.fromkeys(name for row in cells for name in row)
    varying = [name for name in names if any(row.get(name) != cells[0].get(name) for row in cells)]
    room = max(_CHARS_OF_A_ROW // max(len(varying), 1), _LEAST_CHARS_OF_A_CELL)
    texts = ("\n".join(row.get(name, "")[:room] for name in varying) for row in cells)
    return [text.strip() or "(empty)" for text in texts]


def inputs_of(rows: Rows, positions: Sequence[int]) -> dict[int, str]:
    """Each row's arguments as its trace would have shown them, with their secrets masked."""
    return {
        position: input_text(scrub(preview(rows.arguments(position).plain)))[:_CHARS_OF_A_ROW]
        for position in positions
    }


def _text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return clean_text(value.lstrip()[:_CHARS_OF_A_ROW])
    return f"{name}: {dumps(preview(value)).decode()}"[:_CHARS_OF_A_ROW]

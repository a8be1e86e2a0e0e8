"""Reading the tables of any library, and the rows of any database."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from types import GeneratorType
from typing import Any

from rejelly_nb.core.values.json import library_of
from rejelly_nb.errors import InvalidContentError


@dataclass(frozen=True, slots=True)
class Table:
    columns: Sequence[Any]
    rows: Sequence[Iterable[Any]]


def too_large(value: object, limit: int, cells: int | None = None) -> InvalidContentError:
    count = f"{cells:,} cells" if cells else "too many cells"
    return InvalidContentError(
        f"This {type(value).__name__} has {count}, and at most {limit:,} can be sent. "
        "Select or summarise first, or use map_agent for one row a call."
    )


def is_pandas(value: object, *kinds: str) -> bool:
    """Whether it is of one of these pandas classes, or of a subclass such as a GeoDataFrame."""
    return any(
        base.__name__ in kinds and base.__module__.partition(".")[0] == "pandas"
        for base in type(value).__mro__
    )


def without_style(value: Any) -> Any:
    """A Styler's frame, without what it hides. Any other value is returned as it is."""
    if not is_pandas(value, "Styler"):
        return value
    height, width = value.data.shape
    rows = sorted(set(range(height)).difference(value.hidden_rows))
    columns = sorted(set(range(width)).difference(value.hidden_columns))
    return value.data.iloc[rows if len(rows) < height else slice(None), columns]


def read_table(value: Any, limit: int) -> Table | None:
    """All the rows of a frame, a query or a cursor, or None if the value is not one.

    No more than `limit` cells are fetched, so a query over a huge table fails early.
    """
    kind = type(value)
    if kind is Table:
        return _whole_table(value, value.columns, value.rows, limit)
    if is_pandas(value, "DataFrame"):
        return _from_pandas(value, limit)
    if kind.__name__ == "DuckDBPyRelation":  # fetching from the relation itself would use it up
        rows = value.limit(_most_rows(value.columns, limit) + 1).fetchall()
        return _whole_table(value, value.columns, rows, limit)
    if hasattr(kind, "fetchone"):
        return _from_cursor(value, limit)
    if library_of(value) == "pyarrow" and hasattr(kind, "column_names"):
        _check_size(value, value.num_rows * value.num_columns, limit)
        columns = [column.to_pylist() for column in value.columns]
        return Table(value.column_names, list(zip(*columns, strict=True)))
    return _from_other_frame(value, limit) if hasattr(kind, "columns") else None


def fetched(value: Any, limit: int) -> Any:
    """Read a cursor, a relation or a generator now, as it may need this thread's connection."""
    kind = type(value)
    if kind is GeneratorType:
        return iter(list(islice(value, limit + 1)))
    return read_table(value, limit) if hasattr(kind, "fetchone") else value


def _check_size(value: object, cells: int, limit: int) -> None:
    if cells > limit:
        raise too_large(value, limit, cells)


def _most_rows(columns: Sequence[Any], limit: int) -> int:
    return limit // max(len(columns), 1)


def _whole_table(value: object, columns: Sequence[Any], rows: Iterable[Any], limit: int) -> Table:
    most = _most_rows(columns, limit)
    if len(read := list(islice(rows, most + 1))) > most:
        raise too_large(value, limit)
    return Table(columns, read)


def _from_pandas(frame: Any, limit: int) -> Table:
    _check_size(frame, frame.size, limit)
    index = frame.index
    only_counts = type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)
    if index.name is not None or not only_counts:
        frame = frame.reset_index(allow_duplicates=True)
    return Table(list(frame.columns), list(frame.itertuples(index=False, name=None)))


def _from_cursor(cursor: Any, limit: int) -> Table:
    if hasattr(cursor, "keys"):  # a result of SQLAlchemy
        columns = list(cursor.keys()) if getattr(cursor, "returns_rows", True) else []
    else:
        columns = [column[0] for column in getattr(cursor, "description", None) or ()]
    if not columns:  # an error would make the model repeat a statement that has run
        return Table(["rowcount"], [[getattr(cursor, "rowcount", None)]])
    rows = iter(cursor.fetchone, None)
    cells = (row.values() if isinstance(row, Mapping) else row for row in rows)
    return _whole_table(cursor, columns, cells, limit)


def load_frame(value: Any, limit: int | None = None) -> Any:
    """Any library's frame as an eager one of narwhals, or None if the value is not a frame.

    A lazy one is collected, and refused if it has more than `limit` cells.
    """
    narwhals = import_module("narwhals")
    frame = narwhals.from_native(value, pass_through=True)
    if not isinstance(frame, narwhals.LazyFrame):
        return frame if isinstance(frame, narwhals.DataFrame) else None
    if limit is None:
        return frame.collect()
    most = _most_rows(frame.collect_schema().names(), limit)
    if len(head := frame.head(most + 1).collect()) > most:
        raise too_large(value, limit)
    return head


def _from_other_frame(value: Any, limit: int) -> Table | None:
    if (frame := load_frame(value, limit)) is None:
        return None
    _check_size(value, len(frame) * len(frame.columns), limit)
    return Table(frame.columns, frame.rows())


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()

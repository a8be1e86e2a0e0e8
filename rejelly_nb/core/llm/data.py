"""A value as the data that a model is sent: whole, or refused by name.

`to_plain` describes any value for our own records, and falls back on its printout. Nothing here
does, as a printout leaves out rows and holds memory addresses.
"""

import dataclasses
import inspect
import io
import math
import re
from collections import UserString
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rejelly_nb.core.llm.content import refuse_coroutine
from rejelly_nb.core.llm.dumped import with_originals, with_stand_ins
from rejelly_nb.core.llm.files import begins_as_image, decode_text
from rejelly_nb.core.llm.hidden import hidden_fields
from rejelly_nb.core.llm.images import Picture, figure_of, is_picture, read_picture, to_picture
from rejelly_nb.core.llm.pdfs import Pdf, begins_as_pdf, read_pdf
from rejelly_nb.core.llm.tables import (
    csv_text,
    is_pandas,
    read_table,
    too_large,
    without_style,
)
from rejelly_nb.core.llm.typed import is_numbered
from rejelly_nb.core.values.convert import dataclass_fields, in_steady_order, to_plain
from rejelly_nb.core.values.json import SCALARS, clean_text, dumps, library_of
from rejelly_nb.errors import InvalidContentError

MAX_ATTACHED = 100
_SIMPLE = (str, int, date, time, timedelta, Decimal, UUID)
_COLUMN_TYPES = ("dtype", "ExtensionDtype", "DataType", "DuckDBPyType")  # they print as names
_ADDRESS = re.compile(r"<[^<>]* at 0x[0-9a-fA-F]+>")


class Encoder:
    """Converts values to JSON types. A picture or a PDF becomes a label, and is `attached`.

    `limit` is the most cells that a table, an array or an iterator may have. With `as_printed`,
    fields that are declared with `repr=False` are left out.
    """

    __slots__ = ("_figures", "as_printed", "attached", "limit")

    def __init__(self, limit: int, *, as_printed: bool = False) -> None:
        self.limit, self.as_printed = limit, as_printed
        self.attached: list[Picture | Pdf] = []
        self._figures: dict[object, int] = {}  # the place of each in `attached`

    def json(self, value: Any) -> str:
        return dumps(self.data(value)).decode()

    def text(self, value: Any) -> str:
        """For a prompt: a table as CSV, text as it is, and all else as JSON."""
        return self.table_text(value) or self._cell(self.data(value))

    def table_text(self, value: Any) -> str | None:
        value = without_style(value)
        if is_pandas(value, "DataFrame", "Series"):
            if value.size > self.limit:
                raise too_large(value, self.limit, value.size)
            return clean_text(self._with_whole_cells(value).to_csv(lineterminator="\n"))
        if table := read_table(value, self.limit):
            rows = (table.columns, *table.rows)
            return csv_text([self._cell(self.data(cell)) for cell in row] for row in rows)
        return None

    def _with_whole_cells(self, table: Any) -> Any:
        """pandas would write the printout of a cell that holds an array or an object."""
        if table.ndim == 1:
            # Columns of categories, and of Arrow's lists and structs, are of this kind too.
            if table.dtype.kind != "O" or all(map(prints_whole, cells := table.astype(object))):
                return table
            return cells.map(lambda cell: cell if prints_whole(cell) else self.text(cell))
        table = table.copy(deep=False)
        for position, dtype in enumerate(table.dtypes):
            if dtype.kind == "O":
                table.isetitem(position, self._with_whole_cells(table.iloc[:, position]))
        return table

    @staticmethod
    def _cell(data: Any) -> str:
        if isinstance(data, str):
            return clean_text(data)
        return "" if data is None else dumps(data).decode()

    def data(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is dict:
            return self._object(value.items())
        if kind is list or kind is tuple:
            return [self.data(item) for item in value]
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else _not_finite(value)
        if isinstance(value, BaseModel):
            return self._model(value)
        if isinstance(value, Enum):
            return value.name if is_numbered(value) and value.name else self.data(value.value)
        if isinstance(value, _SIMPLE):
            return to_plain(value)
        return self._other(value)

    def _object(self, pairs: Collection[tuple[Any, Any]]) -> Any:
        """An object, or else pairs if two names are alike, as the columns of a join may be."""
        data = {
            key if type(key) is str else str(self.data(key)): self.data(item) for key, item in pairs
        }
        return data if len(data) == len(pairs) else [self.data(tuple(pair)) for pair in pairs]

    def _record(self, names: Iterable[Any], cells: Iterable[Any]) -> Any:
        return self._object(list(zip(names, cells, strict=True)))

    def _model(self, model: BaseModel) -> Any:
        hidden = (hidden_fields(model) or None) if self.as_printed else None
        before = len(self.attached)
        try:
            data = self._dumped(model, hidden)
        except InvalidContentError:
            raise
        except (ValueError, TypeError):
            del self.attached[before:]
            self._figures = {each: n for each, n in self._figures.items() if n < before}
            data = self._dumped_with_stand_ins(model, hidden)
        return self.data(with_originals(data, model, hidden))

    def _dumped_with_stand_ins(self, model: BaseModel, hidden: Any) -> Any:
        try:
            return self._dumped(with_stand_ins(model), hidden, warnings=False)
        except InvalidContentError:
            raise
        except (ValueError, TypeError) as error:
            raise InvalidContentError(
                f"This {type(model).__name__} can't be written as JSON: {error}. "
                "Send a dict of its fields."
            ) from error

    def _dumped(self, model: BaseModel, hidden: Any, warnings: bool = True) -> Any:
        refusals: list[InvalidContentError] = []

        def fallback(value: Any) -> Any:
            try:
                return self.data(value)
            except InvalidContentError as error:  # pydantic would wrap it in an error of its own
                refusals.append(error)

        data = model.model_dump(mode="json", fallback=fallback, exclude=hidden, warnings=warnings)
        if refusals:
            raise refusals[0]
        return data

    def _other(self, value: Any) -> Any:
        if isinstance(value, type):
            raise _refusal(value)
        if isinstance(value, Picture | Pdf) or is_picture(value):
            return self._label(value)
        if isinstance(value, io.IOBase):
            return self.data(value.getvalue() if hasattr(value, "getvalue") else value.read())
        if isinstance(value, bytes | bytearray | memoryview):
            return self._bytes(bytes(value))
        if table := read_table(without_style(value), self.limit):
            return [self._record(table.columns, row) for row in table.rows]
        if self.as_printed and dataclasses.is_dataclass(value):
            shown = [field.name for field in dataclasses.fields(value) if field.repr]
            return self._record(shown, [getattr(value, name, None) for name in shown])
        if (fields := _fields_of(value)) is not None:
            return self._record(*fields)
        if library_of(value) == "numpy" and hasattr(value, "tolist"):
            return self._array(value)
        if (items := self._items_of(value)) is not None:
            return self.data(items)
        return self._single(value)

    def attach(self, value: Any) -> int:
        """Keep a picture or a PDF, and return its place. A figure is kept once for all its axes."""
        if (figure := figure_of(value)) in self._figures:
            return self._figures[figure]
        if len(self.attached) >= MAX_ATTACHED:
            raise InvalidContentError(
                f"A value may hold {MAX_ATTACHED} images and PDFs. Send fewer."
            )
        self.attached.append(value if isinstance(value, Picture | Pdf) else to_picture(value))
        if figure is not None:
            self._figures[figure] = len(self.attached) - 1
        return len(self.attached) - 1

    def _label(self, value: Any) -> str:
        """Images and PDFs are numbered apart, as a model counts them."""
        place = self.attach(value)
        kind = type(self.attached[place])
        number = sum(type(each) is kind for each in self.attached[: place + 1])
        return f"[{'document' if kind is Pdf else 'image'} {number}]"

    def _bytes(self, data: bytes) -> Any:
        if begins_as_image(data):
            return self._label(read_picture(data, "This bytes value"))
        if begins_as_pdf(data):
            return self._label(read_pdf(data))
        text = decode_text(data)
        return to_plain(data) if text is None else text

    def _array(self, array: Any) -> Any:
        if array.size > self.limit:
            raise too_large(array, self.limit, array.size)
        if names := array.dtype.names:
            if array.ndim:
                return [self.data(row) for row in array]
            return self._record(names, [array[name] for name in names])
        if array.dtype.kind in "mM":
            return to_plain(array)
        if array.dtype.char in "gG":  # Python has no number of this width, so tolist() keeps it
            array = array.astype(str)
        return self.data(array.tolist())

    def _items_of(self, value: Any) -> Any:
        """The items of a column, a tensor, a collection or an iterator. Otherwise None."""
        for method in ("tolist", "to_list", "to_pylist"):
            if hasattr(type(value), method):
                shape = getattr(value, "shape", None)
                if (cells := len(value) if shape is None else math.prod(shape)) > self.limit:
                    raise too_large(value, self.limit, cells)
                if is_pandas(value, "Series"):
                    return value.to_dict() if value.index.is_unique else list(value.items())
                return getattr(value, method)()
        if isinstance(value, UserString):
            return str(value)
        if not isinstance(value, Sequence | Set | ValuesView | Iterator):
            return None
        items = list(islice(value, self.limit + 1))
        if len(items) > self.limit:
            raise too_large(value, self.limit)
        if isinstance(value, set | frozenset):  # its order, and so the replay key, would vary
            return in_steady_order(items)
        return items

    def _single(self, value: Any) -> Any:
        if is_pandas(value, "NAType", "NaTType"):
            return None
        if library_of(value) == "pyarrow" and hasattr(value, "as_py"):
            return self.data(value.as_py())
        if isinstance(value, BaseException):
            return f"{type(value).__name__}: {value}"
        return to_jsonable_python(value, fallback=_own_text)


def _not_finite(number: float) -> str | None:
    if math.isnan(number):
        return None
    return "Infinity" if number > 0 else "-Infinity"


def _fields_of(value: Any) -> tuple[Iterable[Any], Iterable[Any]] | None:
    """The names and values of a mapping, a database row or a record. Otherwise None."""
    kind = type(value)
    if isinstance(value, Mapping):
        return value.keys(), value.values()
    if dataclasses.is_dataclass(value):
        return _fields_of(dataclass_fields(value))
    if isinstance(value, SimpleNamespace):
        return _fields_of(vars(value))
    if isinstance(value, Sequence) and hasattr(kind, "_fields"):  # a named tuple, or SQLAlchemy's
        return value._fields, value  # type: ignore[attr-defined]
    if library_of(value) == "pyarrow" and kind.__name__ == "Schema":
        return value.names, value.types
    if kind.__name__ in ("Row", "Record", "DictRow") and hasattr(kind, "keys"):
        return value.keys(), value
    if hasattr(kind, "__attrs_attrs__") and not has_own_text(value):
        names = [field.name for field in kind.__attrs_attrs__]
    elif hasattr(kind, "__mapper__") and not has_own_text(value):  # a row of SQLAlchemy's ORM
        names = kind.__mapper__.column_attrs.keys()
    else:
        return None
    return names, [getattr(value, name) for name in names]


def has_own_text(value: Any) -> bool:
    """Whether its class words it as text. A container's text is a summary, so it doesn't count."""
    kind: Any = type(value)
    if any(base.__name__ in _COLUMN_TYPES for base in kind.__mro__):
        return True
    if kind.__str__ in (object.__str__, BaseModel.__str__) or isinstance(value, type):
        return False
    if library_of(value) == "numpy":
        return not getattr(value, "ndim", 0) and not isinstance(value, bytes | Sequence)
    if library_of(value) == "bs4" or isinstance(value, Enum):
        return True
    is_container = hasattr(kind, "__len__") or hasattr(kind, "shape") or hasattr(kind, "columns")
    return not (is_container or library_of(value) == "matplotlib" or is_picture(value))


def prints_whole(value: Any) -> bool:
    """Whether `str` gives all of the value, and nothing but the value."""
    if isinstance(value, Enum):
        return not isinstance(value, int)
    if value is None or isinstance(value, str | int | float | complex):
        return True
    if type(value) in (list, tuple):
        return all(type(item) in SCALARS or type(item) is float for item in value)
    if type(value) is dict:
        return prints_whole([*value, *value.values()])
    if is_pandas(value, "NAType"):
        return True
    return has_own_text(value) and not _ADDRESS.search(str(value))


def _own_text(value: Any) -> str:
    if has_own_text(value) and not _ADDRESS.search(text := str(value)):
        return text
    refuse_coroutine(value)
    raise _refusal(value)


def _refusal(value: Any) -> InvalidContentError:
    kind = type(value).__name__
    if inspect.isroutine(value) or inspect.isclass(value):
        name = getattr(value, "__name__", kind)
        return InvalidContentError(f"A model can't be sent the function or class `{name}`.")
    advice = "Convert it to text, a dict, a list, a table or an image."
    if kind.endswith(("GroupBy", "Resampler", "Rolling")):
        advice = "Aggregate it first, as with .sum() or .agg(...)."
    return InvalidContentError(f"A model can't be sent a value of type {kind} whole. {advice}")

"""Arrays, frames and images as their contents, however they are laid out in memory."""

import sys
from collections.abc import Callable
from typing import Any


def array_contents(value: Any) -> list[Any] | None:
    """Buffers and smaller values that hold all of it. None if it is not of a known library."""
    for library, name, split in _KINDS:
        kind = getattr(sys.modules.get(library), name, None)
        if kind and issubclass(type(value), kind):
            return split(value)
    return None


def _numpy(array: Any) -> list[Any]:
    if hasattr(array, "mask"):
        return [array.data, array.mask]
    flat = sys.modules["numpy"].asarray(array).ravel()
    data = flat.tolist() if flat.dtype.hasobject else memoryview(flat.view("u1"))
    return [str(array.dtype), array.shape, data]


def _pandas_index(index: Any) -> list[Any]:
    if hasattr(index, "step"):
        return [index.name, index.start, index.stop, index.step]
    if hasattr(index, "levels"):
        return [*index.levels, *index.codes]
    return [index.name, index.array]


def _pandas_array(array: Any) -> list[Any]:
    kind = str(array.dtype)
    if hasattr(array, "categories"):
        return [array.ordered, array.categories, array.codes]
    if hasattr(array, "asi8"):
        return [kind, array.asi8]
    if getattr(array.dtype, "storage", "").startswith("pyarrow"):
        return [kind, array.__arrow_array__()]
    if hasattr(array.dtype, "itemsize") and not hasattr(array, "_ndarray"):  # it may have a mask
        return [kind, array.isna(), array.dropna().to_numpy()]
    return [kind, sys.modules["numpy"].asarray(array)]


def _arrow(column: Any) -> list[Any]:
    kind = str(column.type)
    if column.null_count:  # the memory under a null may hold anything
        return [column.is_null().to_numpy(), column.drop_null()]
    if kind in ("string", "large_string") and len(column):
        _, *buffers = sys.modules["pyarrow"].concat_arrays(column.chunks).buffers()
        return [kind, *(memoryview(buffer) for buffer in buffers)]
    return [kind, column.to_pylist() if column.type.num_fields else column.to_numpy()]


def _polars(series: Any) -> list[Any]:
    kind = str(series.dtype)
    if series.dtype.is_nested() or kind == "Object":
        return [series.name, kind, series.to_list()]
    values = series.cast(str) if kind.startswith("Categorical") else series
    return [series.name, kind, values.hash(0).to_numpy()]


_KINDS: list[tuple[str, str, Callable[[Any], list[Any]]]] = [
    ("numpy", "ndarray", _numpy),
    ("numpy", "generic", lambda number: [str(number.dtype), number.tobytes()]),
    ("pandas", "DataFrame", lambda df: [df.columns, df.index, *(c.array for _, c in df.items())]),
    ("pandas", "Series", lambda series: [series.name, series.index, series.array]),
    ("pandas", "Index", _pandas_index),
    ("pandas.api.extensions", "ExtensionArray", _pandas_array),
    ("pandas", "Period", lambda period: [repr(period)]),
    ("pandas", "Interval", lambda interval: [repr(interval)]),
    ("pyarrow", "Table", lambda table: [table.column_names, *table.columns]),
    ("pyarrow", "RecordBatch", lambda batch: [batch.schema.names, *batch.columns]),
    ("pyarrow", "Array", lambda array: [sys.modules["pyarrow"].chunked_array([array])]),
    ("pyarrow", "ChunkedArray", _arrow),
    ("polars", "DataFrame", lambda df: df.get_columns()),
    ("polars", "Series", _polars),
    ("PIL.Image", "Image", lambda image: [image.mode, image.size, image.tobytes()]),
]

"""A cell's value as the type that its parameter declares."""

import ast
import re
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict
from uuid import UUID

import numpy as np
import pandas as pd
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.types import PathType
from pydantic_core import SchemaError, from_json

from rejelly_nb.core.values.json import is_numpy_scalar
from rejelly_nb.core.values.typed_dicts import with_usable_typed_dicts
from rejelly_nb.jobs import spellings

Converter = Callable[[Any], Any]
"""Raises a `ValueError` whose message completes "This value…"."""

_CONTAINERS = (list, tuple, set, frozenset, dict)
_SEQUENCES = (list, tuple, set, frozenset, Sequence, Set)
_DATA = (str, int, float, Decimal, date, timedelta, np.ndarray, *_CONTAINERS)
_SINGLE = (str, int, float, Decimal, date, time, timedelta, Path, UUID, Enum, NoneType)
_UNCHECKED = (Any, object, Parameter.empty, Iterable, Iterator, Generator)
_READERS: dict[Any, Converter] = {
    int: spellings.read_integer,
    float: spellings.read_digits,
    Decimal: spellings.read_digits,
    date: spellings.read_date,
    datetime: spellings.read_datetime,
    pd.Timestamp: spellings.read_timestamp,
    time: spellings.read_time,
    timedelta: spellings.read_duration,
    pd.Timedelta: spellings.read_duration,
}
_TIMES = (date, datetime, pd.Timestamp, time, timedelta, pd.Timedelta)
# Pydantic can't make these, so it makes the standard library's nearest type, and we go on from it.
_MADE_FROM: dict[Any, type] = {pd.Timestamp: datetime, pd.Timedelta: timedelta, np.ndarray: list}


def options_of(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def kind_of(annotation: Any) -> Any:
    """The class that an annotation stands for, such as `list` for `list[str]`."""
    annotation = bare(annotation)
    return get_origin(annotation) or annotation


def takes_one_value(annotation: Any) -> bool:
    """Whether it declares text, a number or the like, so that a dict or a tuple can't be meant."""
    kinds = map(kind_of, options_of(bare(annotation)))
    return all(k is Literal or (isinstance(k, type) and issubclass(k, _SINGLE)) for k in kinds)


def bare(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        return bare(get_args(annotation)[0])
    inner = getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None)
    return bare(inner) if inner else annotation  # a NewType, or an alias made with `type`


def converter_to(annotation: Any) -> Converter | None:
    """None if the annotation says nothing that can be checked."""
    options = [option for option in options_of(annotation) if option is not NoneType]
    if len(options) == 1 and len(options_of(bare(options[0]))) > 1:
        return converter_to(bare(options[0]))
    if not options or any(isinstance(o, str) or kind_of(o) in _UNCHECKED for o in options):
        return None
    try:
        targets = [_Target(option) for option in options]
    except (PydanticUserError, SchemaError, NameError):
        # Pydantic can't check a protocol, or a type with a name that isn't defined.
        kind = dict if is_typeddict(options[0]) else kind_of(options[0])
        return converter_to(kind) if kind in _CONTAINERS else None

    def convert(value: Any) -> Any:
        if isinstance(value, Path) and options == [Path]:
            return spellings.read_path(str(value))
        if not isinstance(value, _DATA) or any(target.holds(value) for target in targets):
            return value
        errors = []
        for target in targets:
            try:
                return target.convert(value)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    return convert


class _Target:
    """One type that a parameter takes."""

    def __init__(self, annotation: Any) -> None:
        self._annotation, self._kind = annotation, kind_of(annotation)
        rules = getattr(annotation, "__metadata__", ())  # as `NewPath` and `FilePath` have
        self._has_path_rule = any(isinstance(rule, PathType) for rule in rules)
        self._choices = _choices_of(bare(annotation))
        self._arguments = [each for each in get_args(bare(annotation)) if each is not ...]
        # Inside a tuple, since an adapter takes no config for a model or a dataclass itself.
        config = ConfigDict(arbitrary_types_allowed=True)
        checked: Any = _MADE_FROM.get(self._kind, annotation)
        self._adapter: TypeAdapter[Any] = TypeAdapter(
            with_usable_typed_dicts(tuple[checked]), config=config
        )
        self._adapter.rebuild()

    def holds(self, value: Any) -> bool:
        """Whether the value is of this very type already."""
        if self._annotation is date:
            return type(value) is date
        return self._annotation is self._kind and self._is_of_kind(value)

    def convert(self, value: Any) -> Any:
        try:
            return self._validated(value)
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{step}: " for step in problem["loc"][1:])
            name = getattr(self._kind, "__name__", self._kind)
            said = "is not allowed" if self._choices else f"is no {name}"
            is_container = self._kind in (*_CONTAINERS, np.ndarray)
            advice = ", or write it as JSON" if is_container and isinstance(value, str) else ""
            raise ValueError(f"{said} ({where}{problem['msg']}). Mend the value{advice}") from None

    def _is_of_kind(self, value: Any) -> bool:
        with suppress(TypeError):  # a TypedDict or a Literal can't be asked
            return isinstance(value, self._kind)
        return False

    def _validated(self, value: Any) -> Any:
        try:
            return self._validate(self._prepared(value))
        except ValidationError:
            is_structure = isinstance(value, str) and value.lstrip().startswith(("[", "{", "("))
            if not is_structure or takes_one_value(self._annotation):
                raise
            return self._validate(_parsed(value.strip()))

    def _validate(self, value: Any) -> Any:
        if self._kind is np.ndarray and isinstance(value, np.ndarray):
            return value
        [result] = self._adapter.validate_python((self._with_items_read(value),))
        if self._kind is np.ndarray:
            return _array_of(result, _innermost(self._annotation))
        return self._kind(result) if self._kind in _MADE_FROM else result

    def _with_items_read(self, value: Any) -> Any:
        """Each item is read as a cell is, since pydantic alone would take 0 for a day in 1970."""
        arguments = self._arguments
        if isinstance(value, dict) and self._kind in (dict, Mapping) and len(arguments) == 2:
            read_key, read_item = self._item_readers
            return {read_key(key): read_item(item) for key, item in value.items()}
        if type(value) not in _SEQUENCES or self._kind not in _SEQUENCES or not arguments:
            return value
        if len(arguments) > 1:  # a tuple with a type for each place, whose length pydantic checks
            items = [read(item) for read, item in zip(self._item_readers, value, strict=False)]
            return (*items, *list(value)[len(items) :])
        if arguments[0] in (str, int, float) and set(map(type, value)) == {arguments[0]}:
            return value  # the quick way, as an embedding has thousands of items
        items = list(map(self._item_readers[0], value))
        return tuple(items) if type(value) is tuple else items

    @cached_property
    def _item_readers(self) -> list[Converter]:
        """They are made on first use, as a type may contain itself."""
        return list(map(_item_reader, self._arguments))

    def _prepared(self, value: Any) -> Any:
        """The value in a spelling that pydantic reads, and reads rightly."""
        kind = self._kind
        if isinstance(value, np.ndarray):  # a list that came from Parquet
            return value if kind is np.ndarray else value.tolist()
        if isinstance(value, datetime):
            return spellings.day_of(value) if kind is date else value
        if not isinstance(value, str | int | float) or isinstance(value, Enum):
            return value
        if isinstance(value, float) and value.is_integer() and kind not in (float, complex):
            text = str(spellings.read_whole(value))
        else:
            text = str(value)
        if self._choices:
            return self._choices.get(text, self._choices.get(_folded(text), value))
        if kind is Path and not self._has_path_rule:
            return spellings.read_path(text)
        if kind is str:
            return text
        if isinstance(value, str) or kind in _TIMES:
            # As text, since pydantic would take a number for seconds since 1970.
            return _READERS.get(kind, str.strip)(text)
        return value


def _item_reader(annotation: Any) -> Converter:
    convert = converter_to(annotation)
    may_be_missing = NoneType in options_of(annotation)

    def read(item: Any) -> Any:
        if convert is None:
            return item
        item = item.item() if is_numpy_scalar(item) else item
        if pd.isna(item) is True and not (annotation is float and type(item) is float):
            if may_be_missing:
                return None
            raise ValueError("has a missing item. Mend the value, or declare its items `… | None`")
        try:
            return convert(item)
        except ValueError as error:
            raise ValueError(f"has {item!r:.60}, which {error}") from None

    return read


def _innermost(annotation: Any) -> Any:
    """The last argument at any depth, which for `NDArray[np.float32]` is the type of an item."""
    arguments = get_args(annotation)
    return _innermost(arguments[-1]) if arguments else annotation


def _array_of(items: list[Any], dtype: Any) -> Any:
    try:
        array = np.array(items)
    except ValueError:
        raise ValueError("has rows of different lengths. Mend the value") from None
    if array.dtype.kind == "U" and array.tolist() != items:
        raise ValueError("mixes text with numbers. Mend the value")
    if dtype not in np.sctypeDict.values():
        return array
    with suppress(ValueError, TypeError):
        cast = array.astype(dtype)
        if cast.dtype.kind == "f" or (cast == array).all():
            return cast
    raise ValueError(f"has an item that is no {dtype.__name__}. Mend the value")


def _parsed(text: str) -> Any:
    """JSON, or a Python literal, which is how `to_csv` writes a list or a dict."""
    with suppress(ValueError):
        return from_json(text)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        # Python would join the items of NumPy's ['a' 'b'] into one.
        if not re.search(r"""['"]\s+['"]""", text):
            return ast.literal_eval(text)
    raise ValueError("is not valid JSON. Mend the value")


def _choices_of(annotation: Any) -> dict[str, Any]:
    """The members of an Enum or a Literal, by each spelling that means only one of them."""
    if get_origin(annotation) is Literal:
        exact = {str(getattr(item, "value", item)): item for item in get_args(annotation)}
    elif isinstance(annotation, type) and issubclass(annotation, Enum):
        values = {str(member.value): member for member in annotation}
        exact = {str(member): member for member in annotation} | {**annotation.__members__} | values
    else:
        return {}
    meanings: dict[str, list[Any]] = {}
    for text, member in exact.items():
        meanings.setdefault(_folded(text), []).append(member)
    return {text: found[0] for text, found in meanings.items() if len(set(found)) == 1} | exact


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("_", " ").split()).casefold()

"""A user's data as the arguments of an agent, row by row."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import pandas as pd

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.values.convert import to_plain
from rejelly_nb.core.values.json import digest, dumps, library_of
from rejelly_nb.errors import JobInputError
from rejelly_nb.jobs.arguments import OMITTED, Arguments, Reader
from rejelly_nb.jobs.declared import takes_one_value
from rejelly_nb.jobs.items import spread
from rejelly_nb.jobs.tables import as_pandas

Columns = Mapping[str, Hashable]

_MEMORY_ADDRESS = re.compile(rb" at 0x[0-9a-fA-F]+")
_SHOWN_COLUMNS = 20


class Rows:
    """The rows of a job, as arguments for its agent.

    By position, `salts` identifies each usable row by its content and its ordinal among identical
    rows, `sizes` is its size in bytes, and `faults` says why each other row can't run.
    """

    def __init__(self, agent: Agent[..., Any], data: Iterable[Any], columns: Columns | None):
        if not isinstance(agent, Agent):
            raise TypeError(
                f"A {type(agent).__name__} is not an agent. Pass the agent first, without calling "
                "it, and make one of an async function with @create_agent."
            )
        data = as_pandas(data)
        self.index = data.index
        matched = _match(agent, data, columns or {})
        self.columns = [column.name for column in matched.values()]
        self._cells = {
            name: (column.array.copy(), Reader(agent, name, column.name))
            for name, column in matched.items()
        }
        self._converters = {n: r.declared for n, (_, r) in self._cells.items() if r.converts}
        self.salts: dict[int, str] = {}
        self.sizes: dict[int, int] = {}
        self.faults: dict[int, str] = {}
        self._identify_rows()

    def __len__(self) -> int:
        return len(self.index)

    def arguments(self, position: int) -> Arguments:
        values = {name: read.plain(cells[position]) for name, (cells, read) in self._cells.items()}
        plain = {name: value for name, value in values.items() if value is not OMITTED}
        if not self._converters:
            return Arguments(plain, plain)
        typed = {name: to(plain[name]) for name, to in self._converters.items() if name in plain}
        return Arguments(plain, plain | typed)

    def index_of(self, positions: Sequence[int]) -> "pd.Index[Any]":
        """The labels of these rows, which are in order."""
        return self.index if len(positions) == len(self) else self.index[list(positions)]

    def digest(self) -> str:
        """The same for the same rows, in any order."""
        return digest("".join(sorted(self.salts.values())).encode())

    def _identify_rows(self) -> None:
        seen: Counter[str] = Counter()
        for position in range(len(self)):
            try:
                content = b"".join(map(_content, self.arguments(position).plain.items()))
            except JobInputError as error:
                self.faults[position] = f"{type(error).__name__}: {error}"
                continue
            name = digest(content)
            seen[name] += 1
            self.salts[position], self.sizes[position] = f"{name}.{seen[name]}", len(content)


def _content(argument: tuple[str, Any]) -> bytes:
    name, value = argument
    if isinstance(value, str | int):
        return dumps(argument)
    if isinstance(value, set | frozenset):  # its order differs from process to process
        value = sorted(value, key=repr)
    elif isinstance(value, Iterator):  # reading it would use it up
        value = type(value).__name__
    elif library_of(value) == "PIL":
        value = digest(value.tobytes())
    return _MEMORY_ADDRESS.sub(b"", dumps([name, to_plain(value)]))


def _match(
    agent: Agent[..., Any], data: "pd.DataFrame | pd.Series[Any]", columns: Columns
) -> dict[str, "pd.Series[Any]"]:
    """The column of each parameter that has one."""
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    parameters = {n: p for n, p in agent.signature.parameters.items() if p.kind not in variadic}
    required = [name for name, p in parameters.items() if p.default is p.empty]
    if not isinstance(columns, Mapping) or columns.keys() - parameters.keys():
        raise JobInputError(
            f"columns maps parameters to columns, as in {{parameter: column}}, and {agent.id} "
            f"takes: {', '.join(parameters) or 'nothing'}. It was given {columns!r:.200}."
        )
    if isinstance(data, pd.Series):
        data, columns = _as_table(agent.id, data, parameters, columns)
    found = {name: find_column(data, columns.get(name, name)) for name in parameters}
    matched = {name: column for name, column in found.items() if column is not None}
    wanted = [*required, *columns] or ([] if matched else list(parameters)[:1])
    if (lacking := next((name for name in wanted if name not in matched), None)) is None:
        return matched
    if data.shape == (0, 0):
        return {}
    shown = ", ".join(f"{label!r:.60}" for label in data.columns[:_SHOWN_COLUMNS])
    if data.shape[1] > _SHOWN_COLUMNS:
        shown += ", …"
    column = columns.get(lacking, lacking)
    raise JobInputError(
        f"{agent.id} needs {lacking}, and the data has no column {column!r}. "
        f"It has: {shown}. Choose one with "
        f"columns={{{lacking!r}: …}}. If those names look wrong, check the separator and header "
        "row that the file was read with."
    )


def _as_table(
    agent_id: str, items: "pd.Series[Any]", parameters: dict[str, Parameter], columns: Columns
) -> tuple[pd.DataFrame, Columns]:
    """Items that are rows spread over the parameters. Any other is one argument."""
    if items.empty or not parameters:
        return pd.DataFrame(index=items.index), columns
    required = [name for name, p in parameters.items() if p.default is p.empty]
    first = [*columns, *required, *parameters][0]
    if (table := spread(agent_id, items, parameters, first)) is not None:
        # A dict that doesn't name the one parameter is its value, if the parameter can take one.
        is_row = columns or len(required) > 1 or takes_one_value(parameters[first].annotation)
        if is_row or find_column(table, first) is not None:
            return table, columns
    label = items.name if isinstance(items.name, str) else "item"
    return items.to_frame(label), {first: label}


def find_column(frame: pd.DataFrame, wanted: Hashable) -> "pd.Series[Any] | None":
    """The column or index level of this name. Failing that, case and punctuation are ignored."""
    labels = [*frame.columns, *frame.index.names]
    # A set compares hashes first, whereas `==` with a label of pd.NA is neither true nor false.
    exact = {wanted} if isinstance(wanted, Hashable) else set()
    places = [place for place, label in enumerate(labels) if label in exact]
    if not places:
        plain = _folded(wanted)
        places = [place for place, label in enumerate(labels) if plain and _folded(label) == plain]
    places = [place for place in places if place < frame.shape[1]] or places
    if len(places) > 1:
        raise JobInputError(
            f"Several columns could be {wanted!r}: {[labels[place] for place in places]}. "
            "Rename or drop all but one."
        )
    if not places:
        return None
    if (level := places[0] - frame.shape[1]) >= 0:
        return pd.Series(frame.index.get_level_values(level))
    return frame.iloc[:, places[0]]


def _folded(label: Hashable) -> str:
    return re.sub(r"[\W_]+", "", label).casefold() if isinstance(label, str) else ""

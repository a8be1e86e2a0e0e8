"""Reading the ledger of one store, in parts so that any size fits in memory."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from rejelly_nb.core.runtime.run import ROW
from rejelly_nb.store.spool import FIELDS, Batch

JSON_FIELDS = ("details", "costs", "attributes")
ROW_ID = f"""coalesce(json_extract(attributes, '$."{ROW}"'), run_id)"""

_ROWS_AT_ONCE = 4_000  # SQLite groups so many in memory, which is a third faster
_IN_PART = "FROM ledger WHERE rowid > :after AND rowid <= :last"
# Python reads a whole column as JSON far faster than it fetches each value. SQLite rounds a float
# that it writes as JSON, so those follow as rows. In one statement, both see the same records.
_FLOATS = ("time", "quantity", "duration_s", "ttft_s")
_AS_JSON = {
    name: f"group_concat({name})" if name in JSON_FIELDS else f"json_group_array({name})"
    for name in FIELDS
    if name not in _FLOATS
}
_LAYOUT = ",".join("[%s]" if name in JSON_FIELDS else "%s" for name in _AS_JSON)
_READ_BATCH = (
    f"SELECT printf('[{_LAYOUT}]', {', '.join(_AS_JSON.values())}), NULL, NULL, NULL {{rows}}"
    f" UNION ALL SELECT {', '.join(_FLOATS)} {{rows}}"
)

Part = dict[str, int]
"""The values that `_IN_PART` takes."""


@dataclass(slots=True)
class History:
    """One store's ledger. The rows up to `after` are left out, as another store has them too.

    `read` takes a query and its values. A `condition` is SQL, whose parameters are in `values`.
    """

    name: str | None
    read: Callable[[str, Any], list[Any]]
    after: int = 0

    def batches(self, condition: str = "1", **values: Any) -> Iterator[Batch]:
        """The records that meet the condition, oldest first."""
        for part in self._parts():
            yield from self._batch(condition, part | values)

    def batches_around(self, id_sql: str, ids: Set[str]) -> Iterator[Batch]:
        """The parts of the ledger that have any of these ids. Only the ids of the rest are read."""
        for part in self._parts():
            found = self.read(f"SELECT json_group_array({id_sql}) {_IN_PART}", part)
            if found and not ids.isdisjoint(from_json(found[0][0])):
                yield from self._batch("1", part)

    def select(self, columns: str, condition: str, **values: Any) -> Iterator[list[Any]]:
        """The result of a query for each part of the ledger that gives one."""
        query = f"SELECT {columns} {_IN_PART} AND {condition}"
        return filter(None, (self.read(query, part | values) for part in self._parts()))

    def named(self, batch: Batch) -> Batch:
        return {**batch, "store": [self.name] * len(batch["time"])} if self.name else batch

    def last_row(self) -> int:
        found = self.read("SELECT max(rowid) FROM usage", ())
        return (found[0][0] or 0) if found else 0

    def _parts(self) -> Iterator[Part]:
        for after in range(self.after, self.last_row(), _ROWS_AT_ONCE):
            yield {"after": after, "last": after + _ROWS_AT_ONCE}

    def _batch(self, condition: str, values: dict[str, Any]) -> Iterator[Batch]:
        """One batch, or none if it would be empty."""
        rows = self.read(_READ_BATCH.format(rows=f"{_IN_PART} AND {condition}"), values)
        if len(rows) > 1:
            columns = [*from_json(rows[0][0]), *zip(*rows[1:], strict=True)]
            yield self.named(dict(zip([*_AS_JSON, *_FLOATS], columns, strict=True)))

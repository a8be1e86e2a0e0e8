"""The ledgers of stores, to be read in parts: this process's own store, or other people's."""

import glob
import os
import sqlite3
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rejelly_nb.errors import StoreError
from rejelly_nb.store.database import explain
from rejelly_nb.store.formats import add_ledger_view, format_of
from rejelly_nb.store.spool import Batch
from rejelly_nb.store.store import COLUMNS, FILE_NAME, open_store, usage_batch

Place = str | os.PathLike[str]
Stores = Place | Iterable[Place]

_ROWS_AT_ONCE = 4_000  # SQLite groups so many in memory, which is a third faster
_SUFFIXES = (".sqlite", ".sqlite3", ".db")


@dataclass(slots=True)
class History:
    """One store's ledger. The rows up to `after` are left out, as another store has them too."""

    name: str | None
    read: Callable[..., list[Any]]
    after: int = 0

    def select(self, columns: str, since: float, *values: Any, rest: str = "") -> Iterator[Any]:
        """The result of a query for each part of the ledger. `values` are those of `columns`."""
        query = f"SELECT {columns} FROM ledger WHERE rowid > ? AND rowid <= ? AND time >= ? {rest}"
        for start in range(self.after, self.last_row(), _ROWS_AT_ONCE):
            if rows := self.read(query, *values, start, start + _ROWS_AT_ONCE, since):
                yield rows

    def batches(self, since: float) -> Iterator[Batch]:
        return map(self.named, map(usage_batch, self.select(", ".join(COLUMNS), since)))

    def named(self, batch: Batch) -> Batch:
        return {**batch, "store": [self.name] * len(batch["time"])} if self.name else batch

    def last_row(self) -> int:
        return max((last or 0 for (last,) in self.read("SELECT max(rowid) FROM usage")), default=0)

    def row_from(self, rowid: int) -> tuple[Any, ...]:
        return tuple(self.read("SELECT time, run_id FROM usage WHERE rowid >= ? LIMIT 1", rowid))


@contextmanager
def histories(stores: Stores | None) -> Iterator[Iterable[History]]:
    """Without `stores`, that of this process. Others are neither migrated nor written to."""
    if stores is None:
        yield [History(None, open_store().file.read)]
        return
    with ExitStack() as opened:
        found: list[History] = []
        for path in _files(stores):
            with _blaming(path):
                connection = opened.enter_context(closing(_read_only(path)))
                if not format_of(connection):
                    continue
                add_ledger_view(connection)
            found.append(History(str(path), partial(_read, path, connection)))
        _leave_out_copies(found)
        yield found


def _files(stores: Stores) -> Iterable[Path]:
    places = [stores] if isinstance(stores, str) or not isinstance(stores, Iterable) else stores
    files = [path for place in places for path in _files_at(place)]
    return {path.resolve(): path for path in files}.values()


def _files_at(place: Place) -> list[Path]:
    if not isinstance(place, str | os.PathLike):
        raise TypeError(f"stores takes paths, or a glob such as 'team/*', not {place!r:.60}.")
    if os.path.isfile(text := os.path.expanduser(place)):
        return [Path(text)]
    pattern = glob.escape(text) if os.path.isdir(text) else text
    matches = sorted(glob.glob(pattern, recursive=True, include_hidden=True))
    tried = (
        path
        for match in map(Path, matches)
        for path in (match, match / FILE_NAME, match / ".rejelly" / FILE_NAME)
    )
    if found := [path for path in tried if path.suffix in _SUFFIXES and os.path.isfile(path)]:
        return found
    raise StoreError(
        f"There is no store at {text!r}. Give a {FILE_NAME} file, its folder, the folder of a "
        "notebook that has a .rejelly beside it, or a glob of these."
    )


def _read_only(path: Path) -> sqlite3.Connection:
    # A store with no log is not in use. To lock it we would have to leave files of ours beside it,
    # which its owner might not be allowed to write to.
    path = path.resolve()
    mode = "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1"
    return sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)


def _read(path: Path, connection: sqlite3.Connection, query: str, *values: Any) -> list[Any]:
    with _blaming(path):
        return connection.execute(query, values).fetchall()


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StoreError(
            f"The store {path} can't be read: {explain(error)}. Leave it out of `stores`, or "
            "get another copy."
        ) from None


def _leave_out_copies(found: list[History]) -> None:
    """A copied folder brings its store along, and the calls before the copy were paid for once."""
    by_first_row: dict[tuple[Any, ...], list[History]] = {}
    for history in found:
        relatives = by_first_row.setdefault(history.row_from(0), [])
        history.after = max((_rows_in_common(history, other) for other in relatives), default=0)
        relatives.append(history)


def _rows_in_common(a: History, b: History) -> int:
    rowids = range(1, a.last_row() + 1)
    return bisect_left(rowids, True, key=lambda rowid: a.row_from(rowid) != b.row_from(rowid))

"""Finding the stores that a user names, and opening them without changing them."""

import glob
import os
import sqlite3
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rejelly_nb.errors import StoreError
from rejelly_nb.store.database import explain
from rejelly_nb.store.formats import add_ledger_view, format_of
from rejelly_nb.store.history import History
from rejelly_nb.store.store import FILE_NAME, open_store

Place = str | os.PathLike[str]
Stores = Place | Iterable[Place]

_SUFFIXES = (".sqlite", ".sqlite3", ".db")


@contextmanager
def histories(stores: Stores | None) -> Iterator[Iterable[History]]:
    """Without `stores`, that of this process. Others are neither migrated nor written to."""
    if stores is None:
        yield open_store().histories()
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


def _read(path: Path, connection: sqlite3.Connection, query: str, values: Any) -> list[Any]:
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
        relatives = by_first_row.setdefault(_row_from(history, 0), [])
        history.after = max((_rows_in_common(history, other) for other in relatives), default=0)
        relatives.append(history)


def _rows_in_common(a: History, b: History) -> int:
    rowids = range(1, a.last_row() + 1)
    return bisect_left(rowids, True, key=lambda rowid: _row_from(a, rowid) != _row_from(b, rowid))


def _row_from(history: History, rowid: int) -> tuple[Any, ...]:
    """What identifies the first record at or after this place."""
    return tuple(history.read("SELECT time, run_id FROM usage WHERE rowid >= ? LIMIT 1", (rowid,)))

"""The store's SQLite file, and a temporary one that takes its place when it can't be used."""

import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any

from rejelly_nb.core.events.bus import log
from rejelly_nb.store.formats import FORMAT_VERSION, add_ledger_view, format_of, migrate

BUSY_SECONDS = 30

Statement = tuple[str, Sequence[Any]]


class StoreFile:
    """Runs statements from any thread. A problem with the file is logged, and never raised.

    After the first failure, writes go to a temporary fallback database that ends with the process.
    Reads go to both. With no path, there is only the fallback.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.fault: str | None = None  # why the file can't be used
        self.deletions = 0  # how often it was deleted while it was open
        self._inode = 0
        self._not_migrated: sqlite3.Error | None = None  # why the file is still in an old format
        self._warned_of: str | None = None
        self._lock = RLock()
        self._main: sqlite3.Connection | None = None
        self._fallback: sqlite3.Connection | None = None

    def write(self, *statements: Statement) -> list[int | None]:
        """Run the statements as one transaction. Returns the rowid that each one inserted."""
        with self._lock:
            try:
                if main := self._writable():
                    return _transact(main, statements)
            except (sqlite3.Error, OSError) as error:
                self._give_up(error)
            with suppress(sqlite3.Error):  # if this fails too, the user has already been warned
                self._fallback = self._fallback or _temporary()
                return _transact(self._fallback, statements)
            return [None] * len(statements)

    def erase(self, *statements: Statement) -> None:
        """Like `write`, for deletions, which must reach the fallback too."""
        with self._lock:
            if self._readable():
                self.write(*statements)
            if self._fallback:
                with suppress(sqlite3.Error):
                    _transact(self._fallback, statements)

    def read(self, query: str, *parameters: Any) -> list[Any]:
        """The file's rows, then the fallback's."""
        return [row for source in self._sources() for row in self._fetch(source, query, parameters)]

    def readers(self) -> list[Callable[[str, Any], list[Any]]]:
        """A function that queries the file, and one for the fallback if there is one."""
        return [partial(self._fetch, source) for source in self._sources()]

    def _sources(self) -> list[sqlite3.Connection]:
        with self._lock:
            return [source for source in (self._readable(), self._fallback) if source]

    def _fetch(self, source: sqlite3.Connection, query: str, values: Any) -> list[Any]:
        with self._lock:
            try:
                return source.execute(query, values).fetchall()
            except sqlite3.Error as error:
                self._give_up(error)
                return []

    def compact(self) -> None:
        """Give deleted pages back, so that what they held is gone from the disk."""
        with self._lock:
            if not self.fault and (main := self._readable()):
                try:
                    main.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
                except sqlite3.Error as error:
                    self._give_up(error)

    def close_if_deleted(self) -> None:
        """Close the file if it was deleted, since writes to it would succeed and then be lost."""
        with self._lock:
            if self._main and self.path and _inode_of(self.path) != self._inode:
                self.close()
                self.fault = self._warned_of = None
                self.deletions += 1

    def try_again(self) -> None:
        """Forget a fault, which the user may have mended."""
        with self._lock:
            if self.fault and self._main:
                self._main.close()
                self._main = None
            self.fault = None

    def close(self) -> None:
        with self._lock:
            for connection in filter(None, (self._main, self._fallback)):
                connection.close()
            self._main = self._fallback = None

    def _writable(self) -> sqlite3.Connection | None:
        if self.path is None or self.fault:
            return None
        if self._main is None:
            _create(self.path)
            self._open(self.path)
        if self._not_migrated:
            raise self._not_migrated
        return self._main

    def _readable(self) -> sqlite3.Connection | None:
        if self._main is None and not self.fault and self.path and os.path.exists(self.path):
            try:
                self._open(self.path)
            except (sqlite3.Error, OSError) as error:
                self._give_up(error)
        return self._main

    def _open(self, path: Path) -> None:
        with ExitStack() as on_failure:
            connection = connect_to(path)
            on_failure.callback(connection.close)
            self._not_migrated = _bring_up_to_date(connection)
            add_ledger_view(connection)
            # With these, a commit survives a killed process but doesn't wait for the disk.
            connection.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 8000"
            )
            on_failure.pop_all()
        self._main, self._inode = connection, _inode_of(path)

    def _give_up(self, error: Exception) -> None:
        if not self.fault:
            self.fault = explain(error)
        if self.fault != self._warned_of:
            self._warned_of = self.fault
            log.warning(
                "rejelly_nb can't use its store, %s: %s. The file is left as it is, and new "
                "replies, traces and usage last only until this process ends. To keep them, "
                "set REJELLY_HOME to another folder, or mend this one and restart.",
                self.path or "a temporary file",
                self.fault,
            )


def explain(error: Exception) -> str:
    if getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return f"it is damaged ({error})"
    return getattr(error, "strerror", None) or str(error)


def _inode_of(path: Path) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0


def _transact(connection: sqlite3.Connection, statements: Sequence[Statement]) -> list[int | None]:
    with connection:
        execute = connection.cursor().execute
        return [execute(*statement).lastrowid for statement in statements]


def _create(path: Path) -> None:
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError), (path.parent / ".gitignore").open("x") as ignore:
            # Not "*": REJELLY_HOME may be a folder that holds other things.
            ignore.write(f"/.gitignore\n/{path.stem}.*\n")
        path.touch(0o600)


def _connect(target: str) -> sqlite3.Connection:
    return sqlite3.connect(
        target, timeout=BUSY_SECONDS, isolation_level="IMMEDIATE", check_same_thread=False, uri=True
    )


def _temporary() -> sqlite3.Connection:
    connection = _connect("")  # SQLite makes a private file, and deletes it at once
    migrate(connection)
    add_ledger_view(connection)
    return connection


def connect_to(path: Path) -> sqlite3.Connection:
    # In a read-only folder SQLite can't create its lock file, so the file is opened as immutable.
    frozen = not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-shm")
    return _connect(f"{path.as_uri()}?immutable=1" if frozen else path.as_uri())


def _bring_up_to_date(connection: sqlite3.Connection) -> sqlite3.Error | None:
    """An older store that can't be written can still be read, so that error is only returned."""
    if (version := format_of(connection)) == FORMAT_VERSION:
        return None
    if not version:
        _use_write_ahead_log(connection)
    try:
        migrate(connection)
    except sqlite3.OperationalError as error:
        if not version:
            raise
        return error
    return None


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Switch to WAL mode, with retries: SQLite ignores the busy timeout for this statement."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)

"""The store's formats: telling which one a file has, migrating it, and reading any of them."""

import sqlite3
from importlib.resources import files

from rejelly_nb.core.budget.usage import ADDED_IN_FORMAT_2
from rejelly_nb.store.spool import FIELDS

APPLICATION_ID = int.from_bytes(b"RjNb")
_STEPS = ("schema.sql", "schema_2.sql")  # each makes the next format, starting from an empty file
FORMAT_VERSION = len(_STEPS)


class ForeignFileError(sqlite3.DatabaseError):
    """A valid database that belongs to another program, or to a newer version of this one."""


def format_of(connection: sqlite3.Connection) -> int:
    """The file's format, or 0 if it is empty."""
    owner, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and owner != APPLICATION_ID:
        raise ForeignFileError("it is another program's database")
    if version > FORMAT_VERSION:
        raise ForeignFileError(
            f"a newer rejelly_nb wrote it in format {version}, and this one knows format "
            f"{FORMAT_VERSION}, so upgrade the package to read it"
        )
    return version if tables else 0


def migrate(connection: sqlite3.Connection) -> None:
    """Bring the file to today's format in one transaction, so that a kill leaves it as it was."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        # Another process may have migrated it while this one waited for the lock.
        for step in _STEPS[format_of(connection) :]:
            for statement in files(__package__).joinpath(step).read_text("utf-8").split(";\n"):
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def add_ledger_view(connection: sqlite3.Connection) -> None:
    """Let this connection read `ledger`: the usage in today's format, whatever the file's is."""
    lacking = ADDED_IN_FORMAT_2 if format_of(connection) == 1 else ()
    sql = {name: "NULL" if name in lacking else name for name in FIELDS}
    sql["outcome"] = f"coalesce({sql['outcome']}, CASE WHEN status != 'ok' THEN 'failed' END)"
    columns = ", ".join(f"{value} AS {name}" for name, value in sql.items())
    connection.execute(f"CREATE TEMP VIEW ledger AS SELECT {columns}, rowid AS rowid FROM usage")

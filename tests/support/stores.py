"""Stores for tests to read."""

import sqlite3
from contextlib import closing
from pathlib import Path

FORMAT_1 = Path(__file__).parents[1] / "tracing" / "format_1"


def write_format_1(home):
    """A store as version 0.1.0 left it, with one call of `greet` that cost $0.0002."""
    home.mkdir(parents=True)
    with closing(sqlite3.connect(path := home / "store.sqlite")) as database:
        database.executescript((FORMAT_1 / "store.sql").read_text("utf-8"))
    return path

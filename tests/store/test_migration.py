import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from rejelly_nb import map_agent, usage_frame
from rejelly_nb.store import database
from tests.jobs.agents import cent_model, echo
from tests.support.stores import write_format_1

READ = "from rejelly_nb.store.store import open_store\n"
READ += "print(sum(len(batch['job']) for batch in open_store().histories()[0].batches()))"
DIE_MIDWAY = """
import os, sqlite3
connect = sqlite3.connect
def connect_and_die(*args, **options):
    connection = connect(*args, **options)
    connection.set_trace_callback(lambda sql: "COLUMN outcome" in sql and os.kill(os.getpid(), 9))
    return connection
sqlite3.connect = connect_and_die
"""


@pytest.fixture
def old():
    return write_format_1(Path(os.environ["REJELLY_HOME"]))


def shape_of(path):
    with closing(sqlite3.connect(path)) as file:
        assert file.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        columns = file.execute("SELECT * FROM usage").description
        return file.execute("PRAGMA user_version").fetchone()[0], len(columns)


def start(script):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, "-c", script], text=True, **pipes)


async def test_old_rows_stay_beside_new_ones_and_only_a_failure_has_an_outcome(old):
    with closing(sqlite3.connect(old)) as file, file:
        file.execute("INSERT INTO usage SELECT * FROM usage")
        file.execute("UPDATE usage SET status = 'error' WHERE rowid = 2")
    await map_agent(echo, ["a"], model=cent_model())
    usage = usage_frame(history=True)
    assert list(usage.outcome.fillna("")) == ["", "failed", "accepted"]
    assert list(usage.job.notna()) == [False, False, True]
    assert shape_of(old) == (2, 34)


def test_a_process_killed_midway_leaves_the_old_format_whole(old):
    with start(DIE_MIDWAY + READ) as doomed:
        assert doomed.wait() == -9
    assert shape_of(old) == (1, 28)
    assert start(READ).communicate()[0] == "1\n"
    assert shape_of(old) == (2, 34)


def test_processes_that_all_saw_the_old_format_migrate_it_once(old):
    announce = DIE_MIDWAY.replace("COLUMN outcome", "BEGIN").replace(
        "os.kill(os.getpid(), 9)", "print('waiting', flush=True)"
    )
    with closing(sqlite3.connect(old)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        processes = [start(announce + READ) for _ in range(2)]
        assert [process.stdout.readline() for process in processes] == ["waiting\n"] * 2
    assert [process.communicate()[0] for process in processes] == ["1\n"] * 2
    assert shape_of(old) == (2, 34)


def test_an_older_kernel_that_has_the_file_open_goes_on_writing(old):
    with closing(sqlite3.connect(old)) as kernel:
        names = ", ".join(column[0] for column in kernel.execute("SELECT * FROM usage").description)
        assert len(usage_frame(history=True)) == 1
        with kernel:
            kernel.execute(f"INSERT INTO usage ({names}) SELECT {names} FROM usage")
    assert list(usage_frame(history=True).cost_usd) == [0.0002] * 2


async def test_a_store_that_can_not_be_migrated_is_read_and_left_as_it_is(old, monkeypatch, caplog):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.01)
    with closing(sqlite3.connect(old)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert len(usage_frame(history=True)) == 1
        await map_agent(echo, ["a"], model=cent_model())
        assert "database is locked" in caplog.text
    assert shape_of(old) == (1, 28)
    await map_agent(echo, ["b"], model=cent_model())
    assert shape_of(old) == (2, 34)

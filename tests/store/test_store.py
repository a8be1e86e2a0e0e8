import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from rejelly_nb import (
    create_agent,
    equip_memory,
    equip_scope,
    equip_system,
    last_run,
    map_agent,
    usage_frame,
)
from rejelly_nb.errors import RunNotFoundError
from rejelly_nb.store import store as store_module
from rejelly_nb.store.redact import privacy, without_text
from rejelly_nb.store.store import open_store
from rejelly_nb.tracing import Run, load_run
from tests.jobs.agents import CENT, cent_model, echo, texts, use_tool, with_tool

priced_echo = echo.fork(model=cent_model())


@pytest.fixture
def home():
    return Path(os.environ["REJELLY_HOME"])


async def saved_run(text="a"):
    await priced_echo(text)
    open_store().save_run(last_run())
    return last_run()


def bytes_in(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


async def test_no_file_is_made_until_the_first_write(home):
    await priced_echo("a")
    assert usage_frame(history=True).empty
    open_store().clear()
    assert not home.exists()


async def test_the_store_is_private_and_git_ignores_it(home):
    await saved_run()
    assert {path.stat().st_mode & 0o077 for path in [home, *home.glob("store.*")]} == {0}
    subprocess.run(["git", "init", "-q"], cwd=home.parent, check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=home.parent) == b""


async def test_a_run_comes_back_by_its_id_or_the_start_of_it():
    first, second = await saved_run("a"), await saved_run("b")
    open_store().save_run(first)
    loaded = load_run(first.id[:8])
    assert (loaded.events, loaded.usage, loaded.value) == (first.events, first.usage, "A")
    assert load_run(second.id[:8]).value == "B"


async def test_an_unknown_or_ambiguous_id_is_refused():
    starts = [(await saved_run()).id[0] for _ in range(17)]
    with pytest.raises(RunNotFoundError, match="Several"):
        load_run(max(starts, key=starts.count))
    for unknown in ("0" * 16, "", None):
        with pytest.raises(RunNotFoundError):
            load_run(unknown)


async def test_the_oldest_traces_make_room_and_the_ledger_stays(monkeypatch):
    monkeypatch.setattr(store_module, "MAX_TRACE_BYTES", 10_000)
    out = await map_agent(priced_echo, texts(40), concurrency=1)
    assert load_run(out.run_id[39]).value == "ROW 39"
    with pytest.raises(RunNotFoundError, match="newest"):
        load_run(out.run_id[0])
    assert len(usage_frame(history=True)) == 40
    assert open_store().load_run(last_run().id).name == "map_agent(echo)"


async def test_clear_wipes_replies_and_traces_but_not_the_ledger_or_an_open_jobs_spend(home):
    model = cent_model()
    out = await map_agent(echo, texts(3), model=model, budget=2 * CENT, concurrency=1)
    assert b"ROW 0" in bytes_in(home)
    open_store().clear()
    assert b"ROW 0" not in bytes_in(home)
    with pytest.raises(RunNotFoundError):
        load_run(out.run_id[0])
    await map_agent(echo, texts(3), model=model, budget=2 * CENT)
    assert len(model.calls) == len(usage_frame(history=True)) == 2


async def test_a_store_that_was_deleted_is_made_again(home):
    await saved_run()
    shutil.rmtree(home)
    run = await saved_run()
    assert home.exists()
    assert open_store().load_run(run.id).events == run.events


async def test_with_text_off_none_is_written(home, monkeypatch):
    def leak(text: str):
        """Private description."""
        raise ValueError(text)

    @create_agent(model=cent_model(use_tool))
    async def private(text):
        equip_system("Private system.")
        equip_scope(word=text)
        equip_memory("note", "")[1](text)
        return await with_tool(leak)(text)

    await private("private words")
    events = without_text(last_run().events)
    data = repr([event.data for event in events])
    assert "words" not in data
    assert "Private" not in data
    bare = Run.from_events(events)
    assert bare.usage == last_run().usage
    assert [span.name for span in bare.trace.walk()] == [s.name for s in last_run().trace.walk()]

    monkeypatch.setattr(privacy, "keep_text", False)
    open_store().replay_source().put("key", {"content": "private words"})
    open_store().save_run(last_run())
    assert open_store().replay_source().get("key") is None
    assert open_store().load_run(last_run().id).events == events


def write_database(path, *statements):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(";".join(statements))


def not_a_database(path):
    path.write_bytes(b"These are someone's notes. " * 100)


def cut_short(path):
    store = store_module.Store(path)
    store.replay_source().put("key", {"content": "x"})
    store.file.close()
    os.truncate(path, 5000)


def newer(path):
    owner = int.from_bytes(b"RjNb")
    write_database(path, f"PRAGMA application_id={owner}", "PRAGMA user_version=3")


def foreign(path):
    write_database(path, "CREATE TABLE customers (name)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(not_a_database, "damaged"), (cut_short, "damaged"), (newer, "newer"), (foreign, "another")],
)
async def test_a_file_that_can_not_be_used_is_left_alone_with_one_message(
    home, caplog, spoil, cause
):
    home.mkdir()
    spoil(path := home / "store.sqlite")
    before, model = path.read_bytes(), cent_model()
    outs = [await map_agent(echo, texts(3), model=model) for _ in range(2)]
    assert load_run(outs[0].run_id[0]).value == outs[1].value[0] == "ROW 0"
    assert len(model.calls) == 3
    assert len(caplog.messages) == 1
    assert cause in caplog.text
    open_store().file.close()
    assert path.read_bytes() == before


JOB = """
import asyncio, os, resource, signal, sys
from rejelly_nb import map_agent
from rejelly_nb.tracing import load_run
from tests.jobs.agents import cent_model, echo

def run(rows, name="row", padding=""):
    data = [f"{name} {number}{padding}" for number in range(rows)]
    out = asyncio.run(map_agent(echo, data, model=(model := cent_model())))
    assert list(out.value) == [text.upper() for text in data]
    return len(model.calls)
"""


def start(script, **options):
    return subprocess.Popen([sys.executable, "-c", JOB + script], text=True, **options)


def finish(script):
    process = start(script, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out.split(), errors.count("can't use its store")


def test_a_full_disk_loses_no_answer_and_stored_replies_still_serve():
    script = """
run(5, "early")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))
print(run(200), run(200), run(5, "early"))
"""
    assert finish(script) == (["200", "0", "0"], 1)


def test_a_read_only_folder_still_serves_what_it_holds():
    script = """
import tempfile
from rejelly_nb.store.store import open_store
with tempfile.TemporaryDirectory() as home:
    os.environ["REJELLY_HOME"] = home
    run(5)
    open_store().file.close()
    os.chmod(f"{home}/store.sqlite", 0o444)
    os.chmod(home, 0o555)
    if root := os.getuid() == 0:  # who may write anywhere
        os.setresuid(65534, 65534, 0)
    print(run(7))
    if root:
        os.setresuid(0, 0, 0)
"""
    assert finish(script) == (["2"], 1)


def test_processes_share_a_new_store_and_one_killed_mid_write_harms_nothing(home):
    quiet = {"stderr": subprocess.PIPE}
    with start("run(50_000, 'doomed', ' ' * 2000)", **quiet) as doomed:
        others = [start(f"run(400, {name!r})", **quiet) for name in ("one", "two")]
        while not (home / "store.sqlite").exists() or len(usage_frame(history=True)) < 900:
            assert doomed.poll() is None
            time.sleep(0.05)
        doomed.kill()
    for process in others:
        assert "can't use its store" not in process.communicate()[1]
        assert process.returncode == 0
    with closing(sqlite3.connect(home / "store.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        (replies,) = database.execute("SELECT count(*) FROM replies").fetchone()
    calls = usage_frame(history=True).query("not estimated").groupby("run_id").size()
    assert (len(calls), calls.max()) == (replies, 1)

"""A capped job must be able to record what it spends, or each restart would spend the cap again."""

import os
import shutil
from pathlib import Path

import pytest

from rejelly_nb import last_run, map_agent
from rejelly_nb.errors import UnrecordedSpendError
from rejelly_nb.store.store import open_store
from tests.jobs.agents import CENT, cent_model, echo, shout, texts


@pytest.fixture
def home():
    return Path(os.environ["REJELLY_HOME"])


def damage(home):
    home.mkdir()
    (home / "store.sqlite").write_bytes(b"not a database" * 100)


def block(home):
    home.write_text("A file is in the folder's place.")


@pytest.mark.parametrize("spoil", [damage, block])
async def test_nothing_is_spent_and_each_piece_of_advice_works(home, spoil, monkeypatch):
    spoil(home)
    model = cent_model()
    with pytest.raises(UnrecordedSpendError, match=r"REJELLY_HOME.*reuse=False"):
        await map_agent(echo, texts(30), model=model, budget=1)
    assert not model.calls
    assert (
        len(
            (await map_agent(echo, texts(3), model=model, budget=1, reuse=False)).dropna(
                subset="value"
            )
        )
        == 3
    )
    with monkeypatch.context() as patch:
        patch.setenv("REJELLY_HOME", f"{home}2")
        await map_agent(echo, texts(3), model=model, budget=1)
    shutil.move(home, f"{home}.broken")
    await map_agent(echo, texts(3), model=model, budget=1)
    assert len(model.calls) == 9


def delete(home):
    shutil.rmtree(home)


def fill(home):
    open_store().file.read("PRAGMA max_page_count = 1")


def make_read_only(home):
    open_store().file.read("PRAGMA query_only = 1")


def spoiling_at_row_10(spoil, home):
    def reply(call):
        if call.input.startswith("row 10 "):
            spoil(home)
        return shout(call)

    return cent_model(reply)


ROWS = [f"{text} " + "x" * 9_000 for text in texts(60)]


@pytest.mark.parametrize("spoil", [delete, fill, make_read_only])
async def test_a_job_stops_when_its_store_fails_and_the_cap_still_holds(home, spoil):
    model = spoiling_at_row_10(spoil, home)
    with pytest.raises(UnrecordedSpendError):
        await map_agent(echo, ROWS, model=model, budget=30 * CENT, concurrency=1)
    assert len(model.calls) == last_run().value.run_status.eq("ok").sum() == 11
    await map_agent(echo, ROWS, model=(again := cent_model()), budget=30 * CENT, concurrency=1)
    assert len(again.calls) == 19


async def test_with_no_cap_it_goes_on_and_says_what_was_lost(home, caplog):
    out = await map_agent(echo, ROWS, model=spoiling_at_row_10(delete, home))
    assert out.run_status.eq("ok").all()
    assert "was deleted while a job ran" in caplog.text

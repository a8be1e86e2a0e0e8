"""What a release stored must open in every later one. Never rewrite the files in `format_1`."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from pydantic import BaseModel

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_system,
    map_agent,
    prompt_agent,
    run_with,
    usage_frame,
)
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import load_run, restore_snapshot

FILES = Path(__file__).with_name("format_1")


class Greeting(BaseModel):
    text: str


@create_agent
async def greet(name: str) -> Greeting:
    equip_system("Be brief.")
    equip_instruction(f"Greet {name}.")
    return await prompt_agent(Greeting)


def model(text):
    return MockModel({"text": text}, usage=Usage(100, 10), price=Price(1, 10))


@pytest.fixture
def old_store(tmp_path):
    (home := tmp_path / ".rejelly").mkdir()
    with closing(sqlite3.connect(home / "store.sqlite")) as database:
        database.executescript((FILES / "store.sql").read_text("utf-8"))


async def test_a_store_still_gives_its_ledger_its_traces_and_its_replies(old_store):
    [row] = usage_frame(history=True).itertuples()
    assert (row.agent, row.total_tokens, row.cost_usd) == ("greet", 110, 0.0002)
    assert load_run(row.run_id).trace.find("turn")[0].messages[1]["content"] == "Greet Ada."
    out = await map_agent(greet, ["Ada"], model=model("Paid for again."))
    assert out.text.tolist() == ["Héllo."]


async def test_a_trace_file_is_still_shown_and_replayed():
    run = load_run(FILES / "run.jsonl")
    assert "Héllo." in run._repr_mimebundle_()["text/html"]
    async with run_with(model=model("Paid for again."), snapshot=restore_snapshot(run)):
        assert await greet("Ada") == Greeting(text="Héllo.")

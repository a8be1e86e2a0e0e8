import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rejelly_nb import record_tool_usage, run_with
from rejelly_nb.store.ledger import BATCH, Ledger


@pytest.fixture
def numbered():
    with run_with() as run:
        record_tool_usage("search")
    event = next(event for event in run.events if event.type == "budget:update")
    return [replace(event, data=event.data | {"turn": n}) for n in range(2 * BATCH + 5)]


def turns(ledger):
    return [turn for batch in ledger.batches() for turn in batch["turn"]]


def test_records_come_back_in_order_from_the_file_and_from_memory(numbered):
    ledger = Ledger()
    for event in numbered:
        ledger.add(event)
        if event.data["turn"] == BATCH + 1:
            assert len(turns(ledger)) == BATCH + 2
    assert turns(ledger) == list(range(len(numbered)))
    assert [len(batch["turn"]) for batch in ledger.batches()] == [BATCH, BATCH, 5]


def test_threads_lose_no_record(numbered):
    ledger = Ledger()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(ledger.add, numbered))
    assert sorted(turns(ledger)) == list(range(len(numbered)))


def test_with_nowhere_to_spill_no_record_is_lost(numbered, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    ledger = Ledger()
    for event in numbered:
        ledger.add(event)
    assert turns(ledger) == list(range(len(numbered)))

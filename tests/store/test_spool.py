import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from rejelly_nb import record_tool_usage, run_with
from rejelly_nb.store.spool import BATCH, Spool


@pytest.fixture
def numbered():
    with run_with() as run:
        record_tool_usage("search")
    event = next(event for event in run.events if event.type == "budget:update")
    return [event.data | {"turn": n} for n in range(2 * BATCH + 5)]


def turns(spool):
    return [turn for batch in spool.batches() for turn in batch["turn"]]


def test_records_come_back_in_order_from_the_file_and_from_memory(numbered):
    spool = Spool()
    for record in numbered:
        spool.add(record)
        if record["turn"] == BATCH + 1:
            assert len(turns(spool)) == BATCH + 2
    assert turns(spool) == list(range(len(numbered)))
    assert [len(batch["turn"]) for batch in spool.batches()] == [BATCH, BATCH, 5]


def test_a_search_reads_only_the_batches_that_have_its_runs(numbered):
    spool = Spool()
    for record in numbered:
        spool.add(record | {"run_id": f"run {record['turn']}"})
    assert [batch["turn"][0] for batch in spool.batches({f"run {BATCH + 1}"})] == [BATCH, 2 * BATCH]
    assert len(list(spool.batches({numbered[0]["root_id"]}))) == 3


def test_threads_lose_no_record(numbered):
    spool = Spool()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(spool.add, numbered))
    assert sorted(turns(spool)) == list(range(len(numbered)))


def test_with_nowhere_to_spill_no_record_is_lost(numbered, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    spool = Spool()
    for record in numbered:
        spool.add(record)
    assert turns(spool) == list(range(len(numbered)))

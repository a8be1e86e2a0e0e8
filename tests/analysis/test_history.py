import os
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

from rejelly_nb import (
    cost_report,
    cost_summary,
    create_agent,
    equip_trace_attr,
    map_agent,
    plot_costs,
    record_tool_usage,
    usage_frame,
)
from rejelly_nb.errors import ModelError, StoreError
from rejelly_nb.models import Price, Usage
from rejelly_nb.store import history
from rejelly_nb.store.ledger import ledger
from rejelly_nb.store.recorder import recorder
from rejelly_nb.store.spool import Spool
from rejelly_nb.store.store import open_store
from rejelly_nb.testing import MockModel, streams
from tests.jobs.agents import CENT, cent_model, echo, texts
from tests.support.stores import write_format_1

THINKER = MockModel("a", id="big", usage=Usage(90, 50, 20, 10, 30), price=Price(0.1, 0.3))
PARTLY = MockModel("a", id="eye", usage=Usage(5, 5, extras={"images": 1}), price=Price(1, 1))
BROKEN = MockModel(streams("half", ModelError("cut")), id="bad", price=Price(1, 1))


@create_agent
async def mixed(text):
    number = int(text.split()[1])
    equip_trace_attr({"even": number % 2 == 0, "a.b": [number % 3], 'q"': number % 2})
    record_tool_usage("search", costs={"micro_usd": 7, "credits": number % 2}, quantity=2.5)
    model = [THINKER, PARTLY, BROKEN, MockModel("a", price=None), cent_model()][number % 5]
    return await echo.fork(model=model)(text)


def set_times(*seconds):
    with closing(sqlite3.connect(open_store().file.path)) as file, file:
        rowids = [rowid for (rowid,) in file.execute("SELECT rowid FROM usage")]
        pairs = zip(seconds, rowids, strict=False)
        file.executemany("UPDATE usage SET time = ? WHERE rowid = ?", pairs)


async def spend_in(home, rows, monkeypatch):
    monkeypatch.setenv("REJELLY_HOME", str(home))
    await map_agent(echo, rows, model=cent_model())
    open_store().file.close()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_sums_in_sql_equal_those_of_the_frame(monkeypatch):
    monkeypatch.setattr(history, "_ROWS_AT_ONCE", 13)
    monkeypatch.setattr("rejelly_nb.analysis.usage._ROWS_AT_ONCE", 13)
    for rows in (10, 20):
        await map_agent(mixed, texts(rows))
    set_times(*(1.8e9 + n * 40_000 for n in range(60)))
    usage = usage_frame(history=True)
    assert usage.reused.any() and usage.estimated.any() and not usage.priced.all()
    for by in (
        *("agent", "model", "outcome", "priced", "day", "run_id"),
        *(["week", "job"], ["type", "month"], ["attr.even", "attr.a.b"], 'attr.q"'),
    ):
        pd.testing.assert_frame_equal(cost_summary(by=by, history=True), cost_summary(usage, by))
    big = cost_summary(by="model", history=True).loc["big"]
    assert (big.calls, big.reused, big.cache_read_tokens, big.reasoning_tokens) == (4, 2, 80, 120)


async def test_the_store_gives_back_exactly_the_frame_of_the_process(monkeypatch):
    monkeypatch.setattr(history, "_ROWS_AT_ONCE", 7)
    model = MockModel("a", id='"a\\b"\n\0 %s {é}', price=Price(1, 1))
    outs = [await map_agent(mixed, texts(10)), await map_agent(echo, texts(2), model=model)]
    own = usage_frame(pd.concat(outs))
    pd.testing.assert_frame_equal(usage_frame(history=True), own, check_exact=True)


async def test_a_few_rows_of_an_earlier_process_are_found_among_many(monkeypatch):
    monkeypatch.setattr(history, "_ROWS_AT_ONCE", 7)
    out = (await map_agent(mixed, texts(20))).iloc[[3, 17]]
    own = usage_frame(out)
    monkeypatch.setattr(ledger, "_spool", Spool())
    assert len(own) == 4 and usage_frame(out).equals(own)


async def test_periods_are_in_utc_and_in_order_and_weeks_begin_on_monday():
    await map_agent(echo, texts(4), model=cent_model())
    moments = ["2027-01-31 23:59:59", "2027-02-01", "2027-02-07 12:00", "2027-02-07 13:00"]
    set_times(*(pd.Timestamp(moment).timestamp() for moment in moments))

    def calls_by(period):
        return [
            (f"{start:%m-%d}", n) for start, n in cost_summary(None, period, True).calls.items()
        ]

    assert calls_by("day") == [("01-31", 1), ("02-01", 1), ("02-07", 2)]
    assert calls_by("week") == [("01-25", 1), ("02-01", 3)]
    assert calls_by("month") == [("01-01", 1), ("02-01", 3)]


async def test_a_frame_whose_times_were_converted_is_summed_by_that_zones_days():
    await map_agent(echo, texts(2), model=cent_model())
    # In Los Angeles the first is on Sunday evening, just after the clocks went forward.
    set_times(*(pd.Timestamp(f"2027-03-15 {hour}").timestamp() for hour in ("06:59", "07:00")))
    usage = usage_frame(history=True)
    usage["time"] = usage.time.dt.tz_convert("America/Los_Angeles")
    assert list(cost_summary(usage, by="day").index.day) == [14, 15]
    assert list(cost_summary(usage, by="week").index.day) == [8, 15]


async def test_since_takes_an_age_or_a_time(monkeypatch):
    monkeypatch.setattr(recorder, "stores_every_run", True)  # a script would add earlier tests
    await map_agent(echo, texts(3), model=cent_model())
    set_times(time.time() - 20 * 86_400, time.time() - 5 * 86_400)
    ago, everything = datetime.now(UTC) - timedelta(days=7), usage_frame(history=True)
    for since in ("7d", "1w", "168 h", timedelta(7), ago, ago.date(), ago.isoformat(), f"{ago:%F}"):
        assert len(usage_frame(since=since)) == len(usage_frame(everything, since=since)) == 2
        assert cost_summary(since=since).calls.item() == 2
    assert cost_report(since="30min").cost_usd == cost_report(since="1 hour").cost_usd == CENT
    assert len(usage_frame(since="7 days")) == 2
    assert (
        cost_report(since="999999w").cost_usd == cost_report(since=timedelta.max).cost_usd == 0.03
    )
    assert plot_costs(since="7d").axes[0].patches[0].get_width() == 2 * CENT
    assert cost_summary(by=["day", "attr.project"], since=date(2999, 1, 1)).empty


@pytest.mark.parametrize("since", ["3m", "yesterday", 7, pd.NaT, timedelta(-1)])
def test_an_unclear_since_is_refused(since):
    with pytest.raises(ValueError, match="such as '30min'"):
        usage_frame(since=since)


async def test_stores_of_either_format_are_read_and_left_as_they_are(tmp_path, monkeypatch):
    old = write_format_1((team := tmp_path / "team") / "ada" / ".rejelly")
    await spend_in(team / "bob [x]" / ".rejelly", texts(2), monkeypatch)
    (team / "notes.txt").write_text("Not a store.")
    before = files_in(team)
    for stores in (f"{team}/*", f"{team}/**/store.*", [old, team / "bob [x]", team / "ada"]):
        assert list(usage_frame(stores=stores).agent.sort_values()) == ["echo", "echo", "greet"]
        assert list(cost_summary(by="store", stores=stores).cost_usd) == [2 * CENT, 0.0002]
        assert cost_report(stores=stores).cost_usd == 0.0202
    assert files_in(team) == before


async def test_a_store_that_is_in_use_is_read_with_its_latest_rows():
    await map_agent(echo, texts(2), model=cent_model())
    assert len(usage_frame(stores=os.environ["REJELLY_HOME"])) == 2


async def test_what_a_copied_store_shares_with_its_original_counts_once(tmp_path, monkeypatch):
    await spend_in(tmp_path / "a", texts(5), monkeypatch)
    for copy in "bc":
        shutil.copytree(tmp_path / "a", tmp_path / copy)
    await spend_in(tmp_path / "a", ["x"], monkeypatch)
    await spend_in(tmp_path / "b", ["y", "z"], monkeypatch)
    assert cost_summary(stores=f"{tmp_path}/?").calls.item() == 8


def test_a_store_that_is_missing_or_damaged_is_named(tmp_path):
    with pytest.raises(StoreError, match=r"no store at '.*nobody/\*'"):
        usage_frame(stores=f"{tmp_path}/nobody/*")
    Path(path := tmp_path / "broken.sqlite").write_text("Notes. " * 999)
    with pytest.raises(StoreError, match=r"broken.sqlite can't be read: it is damaged"):
        cost_summary(stores=path)
    with pytest.raises(ValueError, match="not both"):
        cost_summary([], stores=path)

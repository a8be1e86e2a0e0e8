import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from rejelly_nb import (
    cost_report,
    create_agent,
    last_run,
    map_agent,
    record_tool_usage,
    reprice,
    run_with,
)
from rejelly_nb.analysis import savings, usage
from rejelly_nb.models import Price, Usage
from rejelly_nb.store import history
from rejelly_nb.store.recorder import recorder
from rejelly_nb.testing import MockModel
from tests.jobs.agents import CENT, cent_model, echo, texts
from tests.support.stores import write_format_1

HOSTILE = "<script>alert(1)</script> `x` <img src=x>"


@pytest.fixture(autouse=True)
def as_in_a_notebook(monkeypatch):
    """In a script, a report would add the calls of all earlier tests."""
    monkeypatch.setattr(recorder, "stores_every_run", True)


async def test_every_breakdown_adds_up_to_the_total_and_tokens_are_priced_by_kind():
    price = Price(1, 10, cache_read=0.1, cache_write=2)
    model = MockModel("a", usage=Usage(6_000, 700, 2_000, 1_000, 500), price=price)

    @create_agent
    async def search(text):
        record_tool_usage("search", costs={"micro_usd": 40})
        return await echo(text)

    for _ in range(2):
        await map_agent(search, ["a"], model=model)
    report = cost_report()
    assert report.spend["kind"].cost_usd.to_dict() == {
        "reasoning": 0.005,
        "input": 0.003,
        "cache writes": 0.002,
        "output": 0.002,
        "cache reads": 0.0002,
        "tools": 0.00008,
    }
    assert list(report.spend) == ["time", "notebook", "agent", "model", "kind"]
    for spend in report.spend.values():
        assert (spend.cost_usd.sum(), spend.tokens.sum()) == (pytest.approx(report.cost_usd), 6_700)
    assert "1 call reused, saving $0.0122" in repr(report)


async def test_a_ledger_that_is_read_in_parts_gives_the_same_report(monkeypatch):
    await map_agent(echo, texts(4) * 3, model=cent_model())
    whole = cost_report()
    for module in history, usage:
        monkeypatch.setattr(module, "_ROWS_AT_ONCE", 5)
    assert repr(cost_report()) == repr(whole)
    assert whole.savings[["cause", "usd"]].values.tolist() == [["identical requests", 8 * CENT]]


async def test_a_labelling_job_is_found_although_no_part_of_the_ledger_has_enough_of_it(
    monkeypatch,
):
    monkeypatch.setattr(savings, "_ANSWERS_OF_A_BIG_JOB", 10)
    await map_agent(echo, texts(12), model=cent_model())
    for module in history, usage:
        monkeypatch.setattr(module, "_ROWS_AT_ONCE", 5)
    assert cost_report().savings[["cause", "usd"]].values.tolist() == [
        ["big labelling jobs", 6 * CENT]
    ]


async def test_an_unknown_cost_is_never_shown_as_nothing():
    async with run_with() as run:
        await echo.fork(id="mystery", model=MockModel("?", price=None))("a")
        assert "Cost report: unknown" in repr(cost_report(run))
        await echo.fork(model=cent_model())("a")
    assert "Cost report: ≥ $0.01" in repr(cost_report(run))
    assert "1 call with no known price" in repr(cost_report(run))


def test_older_rows_are_split_at_list_prices_and_the_report_says_what_they_lack():
    path = write_format_1(Path(os.environ["REJELLY_HOME"]))
    assert list(cost_report().spend["kind"].query("cost_usd > 0").index) == ["not split"]
    with closing(sqlite3.connect(path)) as file, file:
        file.execute("UPDATE usage SET provider = 'openai', model = 'gpt-4o'")
    assert cost_report().spend["kind"].cost_usd.output == pytest.approx(0.0002 * 100 / 350, 1e-4)
    assert "1 call from an older version" in repr(cost_report())


async def test_a_scripts_report_counts_its_jobs_and_its_other_calls_once(monkeypatch):
    monkeypatch.setattr(recorder, "stores_every_run", False)
    await map_agent(echo.fork(id="stored once"), ["a", "b"], model=cent_model())
    await echo.fork(id="unstored", model=cent_model())("a")
    costs = cost_report().spend["agent"].cost_usd
    assert (costs["stored once"], costs["unstored"]) == (2 * CENT, CENT)
    assert cost_report(since="2999-01-01").cost_usd == 0
    for source in last_run().usage, reprice(last_run(), Price(10, 0)):
        assert cost_report(source).cost_usd == CENT


def test_an_empty_report_says_so():
    report = cost_report([])
    assert list(report.savings) == ["cause", "usd", "advice"]
    assert "No usage is recorded" in report._repr_html_()


async def test_a_saved_page_has_no_script_and_names_stay_text(tmp_path):
    out = await map_agent(echo.fork(id=HOSTILE), ["a", "a"], model=cent_model(id=HOSTILE))
    (report := cost_report(out)).save(tmp_path / "costs.html")
    for html in (tmp_path / "costs.html").read_text("utf-8"), report._repr_html_():
        page = BeautifulSoup(html, "html.parser")
        assert not page.select("script, img, link")
        assert page.text.count(HOSTILE) == 2
        assert page.select(".rj-term")[0].text == "%cache on"
    with pytest.raises(ValueError, match=r"must end in \.html"):
        report.save(tmp_path / "costs.pdf")

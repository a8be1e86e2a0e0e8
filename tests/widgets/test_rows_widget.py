"""The table of a result's rows, with what users may have done to the result."""

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from rejelly_nb import compare, map_agent
from rejelly_nb.store import open_store
from rejelly_nb.store.redact import privacy
from rejelly_nb.widgets import RowsWidget
from tests.evaluation.labelling import messages, route, wrong_on
from tests.jobs.agents import cent_model, echo, sort_ticket, texts, triage
from tests.support.tickets import map_agreeing, team_model
from tests.support.tickets import route as route_ticket
from tests.support.tickets import tickets as tickets_for_a_student


def click(widget, action, id):
    widget._handle_custom_msg({"action": action, "id": id}, [])


def shown(widget, selector):
    return [
        each.text.strip() for each in BeautifulSoup(widget.html, "html.parser").select(selector)
    ]


def column(widget, name):
    return shown(widget, f".rj-entry .rj-in-{name}")


async def test_a_joined_and_filtered_result_shows_its_answers_and_the_users_own_score():
    tickets = pd.DataFrame({"ticket": ["pay!", "box", "pay"], "label": "billing"}, [5, 5, 9])
    out = await map_agent(triage, tickets, model=cent_model(sort_ticket))
    joined = pd.concat([tickets, out], axis=1).assign(run_score=lambda f: f.team == f.label)
    widget = RowsWidget(joined.head(2).assign(run_source="rules", run_confidence=[0.25, 0.5]))
    assert column(widget, "input") == ["pay!", "box"]
    assert column(widget, "confidence") == ["0.25", "0.5"]
    click(widget, "only", "mistakes")
    assert column(widget, "answer") == ["team: shipping, urgent: False"]


async def test_the_students_rows_show_their_input_and_are_found_by_it(tmp_path):
    rows = tickets_for_a_student(600)
    out = await map_agreeing(route_ticket, rows, model=team_model(), agree=0.9)
    out[out.run_source == "student"].to_csv(tmp_path / "rows.csv")
    students = pd.read_csv(tmp_path / "rows.csv", index_col=0)
    widget, inputs = RowsWidget(students), [rows[row] for row in students.index]
    assert column(widget, "input") == inputs[:50]
    widget.query = inputs[-1]
    assert column(widget, "input") == inputs[-1:]


async def test_a_row_with_no_trace_says_why():
    out = await map_agent(echo, [None, *texts(30)], model=cent_model(), budget=0.01, concurrency=1)
    open_store().clear()
    widget = RowsWidget(out)
    assert column(widget, "status")[:3] == ["failed", "ok", "over cap"]
    assert column(widget, "answer")[1] == "ROW 0"
    reasons = {0: "were refused. JobInputError", 1: "not in the store", 25: "Raise the cap"}
    for place, why in reasons.items():
        click(widget, "row", str(place))
        assert why in shown(widget, ".rj-beside")[0]


async def test_rows_without_a_value_sort_last_in_both_directions():
    out = await map_agent(echo, ["b", None, "C", "a"], model=cent_model(), reuse=False)
    widget = RowsWidget(out)
    for order in ["a", "b", "C", ""], ["C", "b", "a", ""]:
        click(widget, "sort", "input")
        assert column(widget, "input") == order


@pytest.mark.parametrize("via_csv", [False, True])
async def test_a_comparison_keeps_the_arms_of_a_row_together_on_a_repeated_index(via_csv, tmp_path):
    data, models = messages(3).set_axis([7, 7, 1]), {"old": wrong_on({1}), "new": wrong_on(())}
    rows = (await compare(route, data, models=models, score="label")).rows
    if via_csv:
        rows.to_csv(tmp_path / "rows.csv")
        rows = pd.read_csv(tmp_path / "rows.csv", index_col=2, dtype={"run_id": str})
    widget = RowsWidget(rows)
    assert column(widget, "input") == [f"message {n}" for n in (0, 0, 1, 1, 2, 2)]
    click(widget, "only", "disagreements")
    assert column(widget, "arm") == ["old", "new"]
    assert column(widget, "answer") == ["technical", "shipping"]


async def test_arms_with_no_score_disagree_by_their_answers_and_mistakes_can_be_explored():
    models = {"old": wrong_on({2}), "new": wrong_on(())}
    unscored = await compare(route, messages(3), models=models)
    assert unscored.rows.run_disputed.tolist() == [False, False, True] * 2
    scored = await compare(route, messages(3), models=models, score="label")
    assert column(RowsWidget(scored.mistakes("old")), "input") == ["message 2"]
    assert shown(RowsWidget(scored.mistakes("new")), "[role=status]") == ["No row matches"]


async def test_what_a_notebook_saves_of_it_has_text_only_if_text_is_kept(monkeypatch):
    widget = RowsWidget(await map_agent(echo, ["<b>hello"], model=cent_model()))
    assert "&lt;b&gt;hello" in widget._repr_mimebundle_()[0]["text/html"]
    monkeypatch.setattr(privacy, "keep_text", False)
    assert "hello" not in str(widget._repr_mimebundle_()).lower()


async def test_an_empty_comparison_can_be_shown_saved_and_explored(tmp_path):
    result = await compare(route, messages(0), models=[wrong_on(()), wrong_on({1})], score="label")
    result.save(tmp_path / "x.html")
    assert "2 arms on 0 rows" in result._repr_html_()
    assert column(RowsWidget(result.rows), "row") == []

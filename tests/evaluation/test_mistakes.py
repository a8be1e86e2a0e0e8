"""Reading what an arm got wrong, and saving it as a page."""

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from rejelly_nb import compare, create_agent
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import load_run
from tests.evaluation.labelling import TEAMS, messages, route, wrong_on
from tests.jobs.agents import cent_model, echo, texts

ATTACK = "<script>alert(1)</script><img src=x onerror=alert(1)>"


@pytest.fixture
async def result():
    failing = wrong_on({4}).when("message 5").then(ValueError("no"))
    data = messages(9).set_axis([7, 7, 7, 3, 3, 3, 1, 1, 1])
    return await compare(
        route, data, models={"old": wrong_on({0, 3}), "new": failing}, score="label"
    )


async def test_mistakes_have_the_data_the_answer_and_the_run_even_on_a_repeated_index(result):
    mistakes = result.mistakes("new")
    assert list(mistakes) == ["text", "label", "answer", "run_score", "run_error", "run_id"]
    assert mistakes[["text", "label"]].values.tolist() == [
        ["message 4", "shipping"],
        ["message 5", "technical"],
    ]
    assert mistakes.run_error.iloc[1] == "ValueError: no"
    assert load_run(mistakes.run_id.iloc[0]).value == mistakes.answer.iloc[0] == "technical"
    assert result.mistakes(("route", "old")).index.tolist() == [7, 3]


@pytest.mark.parametrize(
    ("arm", "said"),
    [(None, "There are several arms"), ("route", "Several arms fit"), ("newer", "There is no arm")],
)
async def test_an_unclear_name_gets_the_names_of_the_arms(result, arm, said):
    with pytest.raises(ValueError, match=rf"{said}.*\('route', 'old'\), \('route', 'new'\)"):
        result.mistakes(arm)


async def test_the_data_keeps_a_column_of_its_own_called_answer():
    data = pd.DataFrame({"text": ["a", "b"], "answer": ["A", "C"]})
    result = await compare(echo, data, model=cent_model(), score="answer")
    assert result.mistakes()[["answer", "run_answer"]].values.tolist() == [["C", "B"]]


async def test_with_numbers_the_mistakes_are_the_rows_below_the_best_worst_first():
    marks = {"ROW 0": 3, "ROW 1": 5, "ROW 2": 1}
    result = await compare(echo, texts(3), model=cent_model(), score=lambda row, a: marks[a])
    assert result.mistakes()[["input", "answer"]].values.tolist() == [
        ["row 2", "ROW 2"],
        ["row 0", "ROW 0"],
    ]
    with pytest.raises(ValueError, match="takes a column of labels"):
        result.confusion()


async def test_a_confusion_is_a_frame_of_counts_that_shows_as_a_heat_map(result):
    confusion = result.confusion("new")
    assert isinstance(confusion, pd.DataFrame)
    assert (list(confusion.index), list(confusion)) == ([*TEAMS], [*TEAMS, "(failed)"])
    assert confusion.values.tolist() == [[3, 0, 0, 0], [0, 2, 1, 0], [0, 0, 2, 1]]
    coloured = BeautifulSoup(confusion._repr_html_(), "html.parser").select("td[style]")
    assert [cell.text for cell in coloured] == ["3", "2", "1", "2", "1"]


async def test_labels_that_are_not_text_sit_beside_failures():
    @create_agent
    async def is_even(number: int) -> bool | None:
        return {1: False, 2: True, 3: None}[number]

    data = pd.DataFrame({"number": range(4), "label": [True, False, True, False]})
    confusion = (await compare(is_even, data, score="label")).confusion()
    assert list(confusion) == [False, True, "(none)", "(failed)"]
    assert confusion.values.tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]
    assert "(failed)" in confusion._repr_html_()


async def test_of_many_labels_the_heat_map_shows_the_most_confused():
    data = pd.DataFrame({"text": texts(150), "label": [text.upper() for text in texts(150)]})
    model = cent_model().when("row 149").then("ROW 77")
    confusion = (await compare(echo, data, model=model, score="label")).confusion()
    page = BeautifulSoup(confusion._repr_html_(), "html.parser")
    assert confusion.shape == (150, 150)
    assert [name.text for name in page.select("tbody th")] == ["ROW 149", "ROW 77"]
    assert "The most confused of 150 labels" in page.text


async def test_a_saved_page_has_no_script_no_secret_and_no_column_that_no_agent_took(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-4f9a8b7c6d5e4f3a2b1c0d9e8f")
    data = pd.DataFrame({"text": [f"{ATTACK} {key}"], "label": [ATTACK], "email": ["ann@shop"]})
    models = {ATTACK: cent_model(f"{ATTACK}!"), "new": MockModel(ValueError(ATTACK))}
    result = await compare(echo, data, models=models, score={ATTACK: "label"})
    result.save(tmp_path / "x.html")
    page = BeautifulSoup(text := (tmp_path / "x.html").read_text(), "html.parser")
    assert not page.select("script, [onerror]")
    assert [image["src"][:10] for image in page.select("img")] == ["data:image"]
    assert "new: 1 mistake" in page.text
    assert f"ValueError: {ATTACK}" in page.text
    assert key not in text
    assert "ann@shop" not in text
    with pytest.raises(ValueError, match=r"must end in \.html"):
        result.save(tmp_path / "x.csv")

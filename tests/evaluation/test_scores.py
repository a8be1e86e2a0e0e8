"""Scores that are columns, several scores, and scores that call agents."""

import asyncio
from datetime import date
from decimal import Decimal
from enum import Enum, auto
from typing import Literal

import pandas as pd
import pytest
from pydantic import BaseModel

from rejelly_nb import (
    compare,
    cost_report,
    cost_summary,
    create_agent,
    equip_instruction,
    prompt_agent,
)
from rejelly_nb.errors import JobInputError, ModelError
from rejelly_nb.testing import MockModel
from tests.evaluation.labelling import messages, route, wrong_on
from tests.jobs.agents import Triage, cent_model, echo, sort_ticket, texts, triage

TICKETS = pd.DataFrame({"ticket": ["pay!", "pay", "box"], "label": ["Billing ", "shipping", None]})


class Mood(Enum):
    GLAD = auto()
    SAD = auto()


class Place(BaseModel):
    city: str


class Person(BaseModel):
    name: str
    home: Place


def answering(value):
    @create_agent
    async def fixed(text):
        return value

    return fixed


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("a\n", " a", "b"),
        ("7", 7.0, 8),
        ("7.0", 7, 8),
        ("2.50", 2.5, 2),
        ("false", False, True),
        (7, "7", "seven"),
        (0.1 + 0.2, 0.3, 0.31),
        (123456789.01, "123456789.01", 123456789.02),
        (Decimal("1.10"), "1.1", 1.2),
        ("caf\u00e9", "cafe\u0301", "cafe"),
        (True, "yes", 0),
        (Mood.GLAD, "glad", "SAD"),
        (Mood.GLAD, Mood.GLAD, Mood.SAD),
        (date(2026, 3, 25), "2026-03-25", pd.Timestamp("2026-03-26")),
        (["a", "b"], "['a', 'b']", ["a"]),
        ({"label": 7, "why": "so"}, "7", "so"),
        (Place(city="Oslo"), "Oslo", "Rome"),
        (Place(city="Oslo"), '{"city": "Oslo"}', {"city": "Rome"}),
    ],
)
async def test_a_label_is_read_as_the_type_of_the_answer(answer, right, wrong):
    data = [{"text": "x", "label": right}, {"text": "y", "label": wrong}]
    result = await compare(answering(answer), data, score="label")
    assert result.rows.run_score.tolist() == [1, 0]
    assert result.confusion().to_numpy().trace() == 1


@pytest.mark.parametrize("dtype", ["float32", "Float32"])
async def test_a_narrow_float_label_matches_the_number_that_it_shows(dtype):
    data = pd.DataFrame({"text": [*"xyz"], "label": pd.array([1.1, 1.2, None], dtype)})
    result = await compare(answering(1.1), data, score="label")
    assert result.rows.run_score.fillna(-1).tolist() == [1, 0, -1]


async def test_whole_labels_in_a_column_with_gaps_have_one_name_in_a_confusion():
    data = pd.DataFrame({"text": ["7", "seven", "8"], "label": [7, 7, None]})
    result = await compare(echo, data, model=cent_model(), score="label")
    assert list(result.confusion().index) == ["7", "SEVEN"]


async def test_a_scores_name_picks_the_field_and_rows_with_no_label_are_left_out():
    result = await compare(triage, TICKETS, model=cent_model(sort_ticket), score={"team": "label"})
    assert result.rows.run_score.fillna(-1).tolist() == [1, 0, -1]
    nested = answering(Person(name="Ann", home=Place(city="Oslo")))
    data = pd.DataFrame({"text": ["x"], "town": ["Oslo"]})
    assert (await compare(nested, data, score={"home.city": "town"})).table.score.item() == 1


async def test_a_failed_row_with_no_label_is_no_mistake():
    model = MockModel(ValueError("no"))
    result = await compare(triage, TICKETS, model=model, score={"team": "label"})
    assert result.rows.run_mistake.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("score", "error", "said"),
    [
        ("lable", JobInputError, "lacks. It has: 'ticket', 'label'"),
        ("label", JobInputError, "Name one, as in score={'team': 'label'}"),
        (["label"], TypeError, "score must be the name of a column"),
        ({"a": 1}, TypeError, "score must be the name of a column"),
    ],
)
async def test_a_wrong_score_is_refused_before_anything_is_spent(score, error, said):
    with pytest.raises(error, match=said):
        await compare(triage, TICKETS, model=(model := cent_model(sort_ticket)), score=score)
    assert not model.calls


async def test_answers_that_are_wrong_only_in_case_are_pointed_out():
    data = pd.DataFrame({"text": ["a", "b"], "label": ["a", "B"]})
    result = await compare(echo, data, model=cent_model(), score="label")
    assert result.table.score.item() == 0.5
    assert "Case alone makes 1 answer wrong" in repr(result)


async def test_of_several_scores_the_first_decides(tmp_path):
    models = {"old": wrong_on(range(0, 60, 3)), "new": wrong_on(())}
    score = {"right": "label", "long": lambda row, answer: len(answer)}
    result = await compare(route, messages(60), models=models, score=score)
    new = result.table.iloc[1]
    assert (new.score, new["score.right"], new.verdict) == (1, 1, "better")
    assert (new["score.long"], new["verdict.long"]) == (8, "worse")
    assert "long (95% interval)" in repr(result)
    result.table.to_parquet(tmp_path / "table.parquet")
    result.rows.to_parquet(tmp_path / "rows.parquet")


def a_judge(model):
    @create_agent(model=model)
    async def judge(answer: str) -> bool:
        equip_instruction(answer)
        return await prompt_agent(bool)

    return judge


def ways_to_call(judge):
    async def awaits(row, answer):
        return await judge(answer)

    def hides_errors(row, answer):
        try:
            return judge.run_sync(answer)
        except Exception:
            return None

    return {"async": awaits, "lambda": lambda row, answer: judge(answer), "sync": hides_errors}


@pytest.mark.parametrize("way", ["async", "lambda", "sync"])
async def test_a_judge_is_capped_reused_and_costed_apart(way):
    model = cent_model(lambda call: len(model.calls) % 2 == 0, id="judge")
    score, options = ways_to_call(a_judge(model))[way], {"model": cent_model()}
    capped = await compare(echo, texts(10), score=score, budget=0.14, **options)
    assert capped.table[["spent_usd", "score_spent_usd"]].values.tolist() == [[0.1, 0.04]]
    assert capped.rows.run_score.count() == len(model.calls) == 4
    if way != "sync":  # that one hides the cap's error, so its last rows look free
        assert capped.table.score_cost_per_1k_usd.item() == 10
    first = await compare(echo, texts(10), score=score, budget=1, **options)
    again = await compare(echo, texts(10)[::-1], score=score, **options)
    assert again.rows.run_score.tolist()[::-1] == first.rows.run_score.tolist()
    assert (len(model.calls), again.table.score_spent_usd.item()) == (10, 0)
    costs = again.table[["cost_per_1k_usd", "score_cost_per_1k_usd", "models"]]
    assert costs.values.tolist() == [[10, 10, "mock"]]
    assert "and $0.06 on scoring" in first._repr_html_()


async def test_a_judge_that_the_cap_never_let_start_is_not_called_free():
    score = ways_to_call(a_judge(cent_model(True, id="judge")))["async"]
    result = await compare(echo, texts(4), model=cent_model(), score=score, budget=0.04)
    assert result.table.score_cost_per_1k_usd.isna().all()
    assert "nan" not in repr(result)


async def test_a_comparison_is_a_source_of_costs_with_its_judges():
    score = ways_to_call(a_judge(cent_model(True, id="judge")))["async"]
    await echo.fork(model=cent_model())("no part of it")
    result = await compare(echo, texts(3), model=cent_model(), score=score)
    assert cost_summary(result).cost_usd.to_dict() == {"echo": 0.03, "judge": 0.03}
    assert cost_report(result).cost_usd == cost_report([result]).cost_usd == 0.06


async def test_a_judge_that_only_some_rows_need_is_paid_once_for_the_same_answer():
    judge = a_judge(model := cent_model(True, id="judge"))
    models = {"old": wrong_on({3, 4}), "new": wrong_on({4, 5})}
    result = await compare(
        route, messages(9), models=models, score=lambda row, a: a == row.label or judge(a)
    )
    assert (result.table.score.tolist(), len(model.calls)) == ([1, 1], 3)


async def test_async_scores_run_side_by_side():
    waiting = asyncio.Barrier(4)

    async def score(row, answer):
        return await asyncio.wait_for(waiting.wait(), 20)

    result = await compare(echo, texts(4), model=cent_model(), score=score)
    assert sorted(result.rows.run_score) == [0, 1, 2, 3]


async def test_a_row_that_the_judge_fails_on_is_left_out_and_a_bug_is_raised():
    judge = a_judge(model := cent_model(True).when("ROW 1").then(ModelError("refused")))
    result = await compare(echo, texts(3), model=cent_model(), score=lambda row, a: judge(a))
    assert result.rows.run_score.count() == 2
    assert "Scoring failed with ModelError, which leaves out 1 row." in repr(result)

    async def buggy(row, answer):
        return await judge(answer + "?") / 0

    with pytest.raises(ZeroDivisionError):
        await compare(echo, texts(200), model=cent_model(), score=buggy, concurrency=4)
    assert len(model.calls) < 12


async def test_a_typed_answer_matches_its_field_of_the_columns_name():
    data = pd.DataFrame({"ticket": ["pay!", "box"], "urgent": ["true", "true"]})
    result = await compare(triage, data, model=cent_model(sort_ticket), score="urgent")
    assert result.rows.run_score.tolist() == [1, 0]
    assert list(result.mistakes().filter(like="answer")) == [
        "answer",
        *(f"answer.{f}" for f in Triage.model_fields),
    ]


@pytest.mark.parametrize(
    ("labels", "named"),
    [
        (["Card", "cards", "cards", "pin"], "3 rows, since its type doesn't allow 'cards', 'pin'."),
        (["Card", "cash", None, " card"], None),
    ],
)
async def test_labels_that_no_answer_can_match_are_named(labels, named):
    @create_agent
    async def topic(text: str) -> Literal["card", "cash"]:
        return "card"

    data = pd.DataFrame({"text": list("abcd"), "label": labels})
    caveats = (await compare(topic, data, score="label")).caveats
    assert [named in caveat for caveat in caveats] == ([True] if named else [])

from uuid import uuid4

import pandas as pd
import pytest

from rejelly_nb import compare, create_agent, equip_instruction, prompt_agent
from rejelly_nb.errors import ModelConfigError
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel
from tests.jobs.agents import cent_model, echo, sort_ticket, texts, triage

TICKETS = pd.DataFrame(
    {"ticket": [f"pay {n}" for n in range(40)] + texts(10), "label": "billing"}, range(100, 150)
)


def is_right(row, answer):
    return answer.team == row.label


async def test_each_model_gets_a_score_with_its_interval_a_cost_and_a_latency(tmp_path):
    wrong = {"team": "shipping", "urgent": False}
    cheap = MockModel(wrong, id="cheap", usage=Usage(100, 0), price=Price(1, 1))
    models = [cent_model(sort_ticket, id="good", delay=0.03), cheap]
    for spent in (0.5, 0):  # live, then reused
        result = await compare(triage, TICKETS, models=models, score=is_right)
        good = result.table.loc["triage", "mock:good"]
        # The Clopper-Pearson interval of 40 in 50.
        assert [good.score, good.score_low, good.score_high] == pytest.approx(
            [0.8, 0.663, 0.9], abs=0.01
        )
        assert list(result.table.cost_per_1k_usd) == pytest.approx([10, 0.1])
        assert good.latency_p50_s >= 0.03
        assert good.spent_usd == pytest.approx(spent)
    assert result.rows.loc[("triage", "mock:cheap", 100), "run_score"] == 0
    result.table.to_parquet(tmp_path / "table.parquet")
    result.rows.to_parquet(tmp_path / "rows.parquet")


@pytest.mark.parametrize(("given", "mean"), [(1, 0.5), (-3, -3)])
async def test_a_failed_row_gets_the_worst_score(given, mean):
    model = MockModel("x").when("b").then(ValueError("no"))
    result = await compare(echo, ["a", "b", None], model=model, score=lambda row, answer: given)
    assert result.table[["rows", "failed", "not_run", "score"]].values.tolist() == [[2, 1, 1, mean]]


async def test_agents_and_models_can_be_named_and_twins_stay_apart():
    result = await compare({"v1": echo, "v2": echo}, ["a"], models=[cent_model(), cent_model()])
    assert list(result.table.index) == [(v, m) for v in ("v1", "v2") for m in ("mock", "mock (2)")]
    assert "score" not in repr(result)


async def test_the_budget_caps_all_the_runs_together_and_across_resumes():
    models = {name: cent_model(id=name) for name in "ab"}
    for budget, calls in (0.15, 15), (0.15, 15), (0.18, 18):
        result = await compare(echo, texts(10), models=models, budget=budget)
        assert sum(len(model.calls) for model in models.values()) == calls
    assert list(result.table.not_run) == [0, 2]


async def test_a_wrong_model_name_is_found_before_anything_is_spent():
    with pytest.raises(ModelConfigError):
        await compare(echo, ["a"], models=[model := cent_model(), "opnai:gpt"])
    assert model.calls == []


async def test_a_broken_score_function_loses_no_reply():
    model = cent_model()
    with pytest.raises(TypeError, match="score must give"):
        await compare(echo, ["a"], model=model, score=lambda row, answer: answer)
    result = await compare(echo, ["a"], model=model, score=lambda row, answer: answer == "A")
    assert (result.table.score.item(), len(model.calls)) == (1, 1)


async def test_it_shows_a_table_and_a_plot_in_which_names_stay_text():
    models = {"<script>$\\nope$": cent_model(), "unpriced": MockModel("x", id="u", price=None)}
    result = await compare(echo, ["a"], models=models, score=lambda row, answer: True)
    page = result._repr_html_()
    assert "<td>&lt;script&gt;" in page
    assert "<td>unknown</td>" in page
    assert "data:image/png;base64," in page
    assert "unpriced" in result.plot().get_supxlabel()


def prompted(template):
    @create_agent
    async def ask(text: str) -> str:
        equip_instruction(template.format(text))
        return await prompt_agent()

    return ask


async def test_two_agents_of_one_name_are_told_apart():
    result = await compare([prompted("{}"), prompted("{}?")], ["a"], model=cent_model())
    assert list(result.table.index) == [("ask", "mock"), ("ask (2)", "mock")]
    assert result.caveats == []


async def test_arms_that_send_the_same_requests_are_pointed_out_whatever_their_replies():
    model = cent_model(lambda call: uuid4().hex)
    result = await compare([echo, prompted("{}?"), prompted("{}")], texts(3), model=model)
    assert len(model.calls) == 9
    assert [said[:46] for said in result.caveats] == [
        "ask (2) sent the same requests as echo, so thi"
    ]


@pytest.mark.parametrize("costs", [(0.019, 0.486), (0, 0.002, 70), (1.1, 1.9)])
async def test_the_ticks_of_the_plot_span_its_points_and_a_log_scale_is_named(costs):
    models = {str(c): MockModel("x", usage=Usage(1000, 0), price=Price(c, 0)) for c in costs}
    [axes] = (await compare(echo, ["a"], models=models, score=lambda *_: 1)).plot().axes
    left, right = axes.get_xlim()
    ticks = [tick for tick in axes.get_xticks() if left <= tick <= right]
    assert ticks[0] <= costs[0] < costs[-1] <= ticks[-1]
    assert ("log scale" in axes.get_xlabel()) == (axes.get_xscale() != "linear")


async def test_the_plot_of_free_models_makes_up_no_scale_of_dollars():
    models = {name: MockModel(name, price=Price(0, 0)) for name in "ab"}
    [axes] = (await compare(echo, ["a"], models=models, score=lambda *_: 1)).plot().axes
    assert list(axes.get_xticks()) == [0]


@pytest.mark.parametrize(
    "name", ["accounts/fireworks/models/llama-v3p1-{}b-instruct", "long-" * 12 + "{}" + "-end" * 12]
)
async def test_long_names_still_differ_in_the_plot(name):
    models = [cent_model(id=name.format(size)) for size in (8, 405)]
    [legend] = (await compare(echo, ["a"], models=models, score=lambda *_: 1)).plot().legends
    small, large = (text.get_text() for text in legend.get_texts())
    assert ("8" in small, "405" in large, len(large) <= 40) == (True, True, True)

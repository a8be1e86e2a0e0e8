import pandas as pd
import pytest
from pydantic import BaseModel

from rejelly_nb import (
    cost_report,
    cost_summary,
    create_agent,
    equip_instruction,
    last_run,
    map_agent,
    plot_costs,
    prompt_agent,
    record_tool_usage,
    reprice,
    usage_frame,
)
from rejelly_nb.models import Price
from tests.jobs.agents import CENT, cent_model, echo, texts


class Car(BaseModel):
    model: str
    type: str
    status: str
    team: str


@create_agent(model=cent_model(lambda call: dict.fromkeys(Car.model_fields, call.input)))
async def describe(text: str) -> Car:
    record_tool_usage("lookup", costs={"credits": 2})
    equip_instruction(text)
    return await prompt_agent(Car)


@pytest.fixture
async def out():
    return await map_agent(describe, ["a", "b", "c"])


@pytest.mark.parametrize("usage_first", [True, False])
def test_a_joined_and_filtered_frame_gives_only_its_rows(out, usage_first):
    left, right = (usage_frame(out), out) if usage_first else (out, usage_frame(out))
    chosen = left.merge(right, on="run_id").query("team != 'c'")
    summary = cost_summary(chosen, by="team")
    assert summary[["calls", "cost_usd", "cost_credits"]].values.tolist() == [[1, CENT, 2]] * 2
    assert reprice(chosen, Price(20, 0)).cost_usd.sum() == 4 * CENT
    assert sum(bar.get_width() for bar in plot_costs(chosen).axes[0].patches) == 2 * CENT
    assert cost_report(chosen).spend["model"].cost_usd.to_dict() == {"mock": 2 * CENT, "lookup": 0}


def test_rows_that_an_outer_join_left_without_usage_count_for_nothing(out):
    joined = out.merge(usage_frame(out[:1]), on="run_id", how="left")
    assert cost_summary(joined, by="team").calls.to_dict() == {"a": 1}
    assert cost_report(joined).cost_usd == CENT


def test_a_usage_frame_that_lost_columns_is_refused_and_not_looked_up_again(out):
    with pytest.raises(ValueError, match="has no time, agent"):
        cost_summary(usage_frame(out)[["run_id", "cost_usd"]][:1])


async def test_an_answer_with_a_field_like_ours_is_still_a_jobs_result():
    out = await map_agent(echo, texts(2), model=cent_model())
    assert cost_summary(out.assign(priced=True)).cost_usd.item() == 2 * CENT


@pytest.mark.parametrize("center", ["sales", 4100])
def test_a_users_own_cost_column_is_left_alone(out, center):
    usage = usage_frame(out).assign(cost_center=center)
    assert list(cost_summary(usage).filter(like="cost_")) == ["cost_usd", "cost_credits"]
    assert cost_summary(usage, by="cost_center").cost_usd.to_dict() == {center: 3 * CENT}


def test_a_frame_that_an_older_version_saved_is_still_summed(out):
    usage = usage_frame(out)
    old = usage.loc[:, :"ttft_s"].drop(columns=["notebook", "job", "outcome", "unconfirmed_usd"])
    old["cost_credits"] = old.pop("cost_credits")
    assert cost_summary(old)[["cost_usd", "cost_credits"]].values.tolist() == [[3 * CENT, 6]]
    assert cost_report(old).cost_usd == 3 * CENT


async def test_totals_count_every_reused_reply():
    for _ in range(2):
        await map_agent(echo, texts(3), model=cent_model())
    assert cost_summary(last_run().usage).reused.item() == 3


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: cost_summary("model"), "by='model'"),
        (lambda: cost_summary(["week", "attr.project"]), r"by=\['week'"),
        (lambda: cost_report("7d"), "since='7d'"),
        (lambda: usage_frame("team/store.sqlite"), "stores='team"),
    ],
)
def test_an_option_given_as_the_source_gets_a_hint(call, hint):
    with pytest.raises(ValueError, match=hint):
        call()


def test_a_report_of_a_frame_read_back_from_csv_is_the_same(out, tmp_path):
    usage_frame(out).to_csv(tmp_path / "usage.csv")
    assert repr(cost_report(pd.read_csv(tmp_path / "usage.csv"))) == repr(cost_report(out))

import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rejelly_nb import (
    cost_summary,
    create_agent,
    equip_trace_attr,
    last_run,
    map_agent,
    plot_costs,
    record_tool_usage,
    reprice,
    run_with,
    span_frame,
    usage_frame,
)
from rejelly_nb.errors import MissingExtraError, UnpricedModelError
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import load_run
from tests.jobs.agents import CENT, cent_model, echo, texts

COLUMNS = [
    *("time", "run_id", "notebook", "job", "cell", "agent", "path", "prompt_version"),
    *("generation", "turn", "type", "provider"),
    *("model", "tool", "prompt_tokens", "completion_tokens", "total_tokens", "cache_read_tokens"),
    *("cache_write_tokens", "reasoning_tokens", "quantity", "unit", "cost_usd", "saved_usd"),
    *("unconfirmed_usd", "priced", "estimated", "reused", "status", "outcome"),
    *("duration_s", "ttft_s", "tier", "request", "rates", "repeated_tokens", "resent_tool_tokens"),
]
unpriced = echo.fork(id="mystery", model=MockModel("?", id="u", usage=Usage(5, 5), price=None))


@create_agent(model=cent_model())
async def research(topic: str):
    equip_trace_attr({"topic": topic, "tags": ["a"]})
    record_tool_usage("search", costs={"micro_usd": 5_000, "credits": 3}, quantity=2, unit="query")
    return await echo(topic)


@pytest.fixture
async def run():
    async with run_with() as run:
        await research("owls")
        await unpriced("what")
    return run


def test_there_is_a_row_for_each_call_and_an_unknown_cost_is_missing(run):
    usage = usage_frame(run)
    assert list(usage.drop(columns="cost_credits")) == [*COLUMNS, "attr.tags", "attr.topic"]
    assert list(usage.path) == ["research", "research/echo", "mystery"]
    assert list(usage.cost_usd.fillna(-1)) == [0.005, CENT, -1]
    assert list(usage.priced) == [True, True, False]
    assert list(usage.cost_credits) == [3, 0, pd.NA]
    assert list(usage["attr.topic"]) == ["owls", "owls", pd.NA]
    assert abs(pd.Timestamp.now("UTC") - usage.time[0]) < pd.Timedelta(minutes=1)
    assert usage_frame().run_id.eq(run.id).sum() == 3


def test_an_empty_frame_has_the_same_dtypes(run):
    pd.testing.assert_series_equal(usage_frame([]).dtypes, usage_frame(run).dtypes[COLUMNS])
    assert span_frame([]).dtypes.to_dict().items() <= span_frame(run).dtypes.to_dict().items()
    assert cost_summary([]).empty


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 10**9)), max_size=5))
def test_the_sums_equal_the_runs_aggregate(calls):
    @create_agent
    async def spend():
        for tokens, nano in calls:
            record_tool_usage("api", costs={"nano_usd": nano})
            await echo.fork(model=MockModel("x", usage=Usage(tokens, 1), price=Price(0.15, 3)))("a")

    spend.run_sync()
    total = last_run().usage
    for source in last_run(), total:
        usage = usage_frame(source)
        assert usage.cost_usd.sum() == pytest.approx(total.cost_usd)
        assert usage.total_tokens.sum() == total.total_tokens
        assert cost_summary(source, by="type").calls.sum() == total.call_count


async def test_runs_inside_one_another_are_counted_once():
    async with run_with(model=cent_model()) as outer, run_with() as inner:
        await echo("a")
    assert len(usage_frame([outer, inner, outer])) == 1


async def test_a_job_is_found_by_its_result_a_part_of_it_or_its_run():
    @create_agent
    async def nested(text):
        async with run_with(budget=1):
            return await echo(text)

    out = await map_agent(nested, texts(4), model=cent_model())
    assert list(usage_frame(out[1:2]).run_id) == [out.run_id[1]]
    assert len(usage_frame(out)) == len(usage_frame(last_run())) == 4
    assert set(span_frame().run_id) == set(span_frame(out).run_id) == set(out.run_id)


async def test_history_and_jobs_are_read_from_the_store_in_another_process(tmp_path):
    out = await map_agent(research, ["owls", "bats"])
    out.to_csv(tmp_path / "out.csv")
    script = f"""
import pandas as pd
from rejelly_nb import usage_frame
from rejelly_nb.tracing import load_run
assert usage_frame().empty
job = load_run({last_run().id!r})
assert job.usage.cost_usd == 0.03
assert len(usage_frame(job)) == len(usage_frame(pd.read_csv("out.csv"))) == 4
usage_frame(history=True).to_parquet("history.parquet")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "history.parquet"), usage_frame(out))


def test_every_frame_goes_to_parquet_and_csv(run, tmp_path):
    for frame in usage_frame(run), span_frame(run), cost_summary(run), reprice(run, Price(1, 1)):
        frame.to_parquet(tmp_path / "frame.parquet")
        back = pd.read_parquet(tmp_path / "frame.parquet")
        pd.testing.assert_frame_equal(back, frame, check_index_type=False)
        frame.to_csv(tmp_path / "frame.csv")
        assert len(pd.read_csv(tmp_path / "frame.csv")) == len(frame)


def test_a_usage_frame_read_back_from_csv_gives_the_same_summary(run, tmp_path):
    usage_frame(run).to_csv(tmp_path / "usage.csv")
    back = pd.read_csv(tmp_path / "usage.csv")
    assert cost_summary(back).to_csv() == cost_summary(run).astype({"cost_credits": float}).to_csv()
    assert len(plot_costs(back).axes) == 2


def test_a_summary_keeps_every_group_and_marks_partial_totals(run):
    by_type = cost_summary(run, by="type")
    assert by_type[["calls", "cost_usd", "partial"]].values.tolist() == [
        [2, CENT, True],
        [0, 0.005, False],
    ]
    by_model = cost_summary(run, by=["agent", "model"]).cost_usd
    assert list(by_model.fillna(-1)) == [CENT, 0.005, -1]
    with pytest.raises(ValueError, match="must name columns"):
        cost_summary(run, by="modle")


def test_spans_come_with_their_parents_and_usage(run):
    spans = span_frame(run).set_index("span_id")
    call = spans[spans.kind == "model:call"].iloc[0]
    assert (call.agent, call.cost_usd, call.status) == ("echo", CENT, "ok")
    assert spans.loc[call.parent_span_id, ["kind", "depth"]].tolist() == ["turn", call.depth - 1]
    assert spans.query("name == 'research'").cost_usd.item() == 0.015
    assert pd.isna(spans.cost_usd.iloc[0])


def test_reprice_prices_every_model_call_and_leaves_tools_alone(run):
    usage = usage_frame(run)
    repriced = reprice(usage, Price(input=100, output=1000))
    assert list(repriced.cost_usd) == pytest.approx([0.005, 0.11, 0.0055])
    assert list(repriced.original_usd.fillna(-1)) == [0.005, CENT, -1]
    assert not usage.priced.all()
    assert reprice(usage, "openai:gpt-5-mini").cost_usd[1] == pytest.approx(0.00027)
    with pytest.raises(UnpricedModelError):
        reprice(usage, MockModel(price=None))


async def test_reprice_keeps_a_reused_reply_free():
    outs = [await map_agent(echo, ["a"], model=cent_model()) for _ in range(2)]
    repriced = reprice(outs[1], Price(20, 0))
    assert repriced[["cost_usd", "saved_usd"]].values.tolist() == [[0, 2 * CENT]]
    assert load_run(outs[1].run_id[0]).usage.saved_usd == CENT


def test_the_plot_has_each_agents_cost_and_says_what_it_leaves_out(run):
    figure = plot_costs(run)
    bars = figure.axes[0]
    assert [label.get_text() for label in bars.get_yticklabels()][:2] == ["echo", "research"]
    assert sum(bar.get_width() for bar in bars.patches) == pytest.approx(0.015)
    assert bars.texts[-1].get_text() == "unknown"
    assert "1 call with no known price" in figure.get_supxlabel()
    assert figure._repr_png_()[0].startswith(b"\x89PNG")


async def test_free_models_are_plotted_in_tokens():
    await echo.fork(model=MockModel("x"))("a")
    assert plot_costs(last_run().usage).axes[0].get_title("left") == "Tokens by agent and model"


def test_plotting_without_matplotlib_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(MissingExtraError, match="plot"):
        plot_costs(run)

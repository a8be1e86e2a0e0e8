import pytest

from rejelly_nb import cost_summary, map_agent, reprice, run_with, usage_frame
from rejelly_nb.models import Price, Usage
from rejelly_nb.render.budget import cap_gauges
from rejelly_nb.render.format import tokens_text, usage_notes
from rejelly_nb.testing import MockModel
from tests.jobs.agents import cent_model, echo, texts
from tests.models.helpers import ask
from tests.support.openai_server import Raw, Say, chunk, server  # noqa: F401


async def test_many_tiny_costs_add_up_exactly_in_a_summary():
    async with run_with(model=MockModel("OK", usage=Usage(1, 1), price=Price(0.1, 0.2))) as run:
        await echo("Hi")
    frame = usage_frame(run)
    assert cost_summary(frame.loc[[0] * 10_000]).cost_usd.item() == 0.003


async def test_tokens_leave_reuse_out():
    await map_agent(echo, texts(3), model=cent_model())
    async with run_with() as run:
        await map_agent(echo, texts(4), model=cent_model())
    for source in run, run.usage:
        summary = cost_summary(source, by="model").iloc[0]
        assert (summary.calls, summary.total_tokens) == (1, 1010)
    assert tokens_text(run.usage) == "1,010"
    assert cap_gauges("it", {"tokens": 5000}, run.usage)[0].text == "1,010 of 5,000 tokens"


async def test_summed_tokens_are_repriced_only_at_a_flat_price():
    async with run_with(model=MockModel("OK", usage=Usage(100_000, 10))) as run:
        for text in texts(5):
            await echo(text)
    assert reprice(run.usage, Price(1, 0)).cost_usd.sum() == 0.5
    tiered = MockModel("OK")
    tiered.calculate_cost = lambda usage: Price(1 + (usage.prompt_tokens > 200_000), 0).cost(usage)
    with pytest.raises(ValueError, match=r"reprice\(run, "):
        reprice(run.usage, tiered)
    assert reprice(run, tiered).cost_usd.sum() == 0.5


async def test_what_is_unconfirmed_is_shown_apart(server):  # noqa: F811
    server.script(Raw([chunk({"content": "Half"})], then="drop", pace=0.01), Say(usage=(1, 2)))
    run = await ask(server.model(price=Price(0, 10_000), max_tokens=50), budget=2)
    assert usage_frame(run).unconfirmed_usd.tolist() == [0.5, 0]
    assert cost_summary(run.usage, by="model").unconfirmed_usd.item() == 0.5
    assert usage_notes(run.usage) == ["~ 1 call estimated, at most $0.50"]
    (gauge,) = cap_gauges("it", {"nano_usd": 2e9}, run.account)
    assert (gauge.text, gauge.percent) == ("$0.02 of $2.00, and up to $0.50 unconfirmed", 26)

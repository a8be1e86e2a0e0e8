import json

import pytest

from rejelly_nb import map_agent
from rejelly_nb.models.local.embedder import LocalEmbedder
from tests.batches.jobs import BATCH_RATES, PRICE, interrupted, ledger_usd
from tests.support.tickets import Words, route, team_of, tickets

ROWS = tickets(600)


@pytest.fixture
def options(openai, monkeypatch):
    def reply(request):
        return json.dumps({"value": team_of(request.body["messages"][-1]["content"])})

    monkeypatch.setattr(LocalEmbedder, "embed", Words.embed)
    openai.default, openai.checks = reply, False
    return {"agree": 0.9, "model": openai.model(price=PRICE, api="chat")}


async def test_each_round_is_a_batch_and_one_that_was_left_is_picked_up_by_its_round(
    openai, options
):
    await interrupted(openai, route, ROWS, batches=2, **options)
    out = await map_agent(route, ROWS, batch=True, **options)
    assert openai.sizes == [each["rows"] for each in out.attrs["agreement"]["rounds"]]
    assert out.run_status.eq("ok").all() and "student" in set(out.run_source)
    assert out.run_cost_usd.gt(0).sum() == sum(openai.sizes[1:])
    assert openai.usd(*BATCH_RATES) == ledger_usd() and not openai.requests


@pytest.mark.parametrize("batch", ["cancel", True])
async def test_a_cancelled_round_stops_the_job_and_is_sent_again_by_the_next_run(
    openai, options, batch
):
    await interrupted(openai, route, ROWS, batches=2, **options)
    openai.holds = True
    if batch is True:
        openai.end(ending="cancelled", answered=0)
    out = await map_agent(route, ROWS, batch=batch, **options)
    kept = out.run_source.count()
    assert len(openai.sizes) == 2 and 100 <= kept == out.value.count() < sum(openai.sizes)
    assert out.attrs["agreement"]["bound"] is None
    openai.holds = False
    out = await map_agent(route, ROWS, batch=True, **options)
    assert kept + sum(openai.sizes[2:]) == out.run_source.eq("agent").sum() < len(ROWS) / 2

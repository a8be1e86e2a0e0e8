import pytest

from rejelly_nb import cost_report, map_agent, usage_frame
from tests.support.tickets import map_agreeing, route, team_model, tickets

CAUSE = "big labelling jobs"


def savings(source):
    return cost_report(source).savings.set_index("cause")


async def test_the_cost_report_names_agree_for_a_big_labelling_job_and_following_it_saves_that():
    rows = tickets(2_000)
    before = await map_agent(route, rows, model=team_model(), reuse=False)
    usage = usage_frame(before)
    line = savings(usage).loc[CAUSE]
    assert "`agree=0.95`" in line.advice and line.usd == pytest.approx(10)
    after = await map_agreeing(route, rows, model=team_model(), reuse=False)
    assert before.run_cost_usd.sum() - after.run_cost_usd.sum() >= line.usd

    [name] = usage_frame(after).job.unique()
    for other in usage.head(1_999), usage.assign(completion_tokens=200), usage.assign(job=name):
        assert CAUSE not in savings(other).index

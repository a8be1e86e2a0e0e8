import asyncio
import gc

import pytest

from rejelly_nb import create_agent, map_agent
from rejelly_nb.core.runtime.run import Run
from tests.jobs.agents import cent_model, echo, texts


@pytest.fixture
def usual():
    """Python's default, which a library that another test loaded may have changed."""
    before = gc.get_threshold()
    gc.set_threshold(700)
    yield gc.get_threshold()
    gc.set_threshold(*before)


@create_agent
async def threshold(row=None):
    await asyncio.sleep(0.01)
    return gc.get_threshold()[0]


async def test_the_collector_waits_longer_only_while_a_job_runs(usual):
    assert set(await asyncio.gather(*(threshold() for _ in range(100)))) == {usual[0]}
    jobs = await asyncio.gather(map_agent(threshold, [1]), map_agent(threshold, [2, 3]))
    assert jobs[0].value[0] > usual[0]
    assert gc.get_threshold() == usual


async def test_a_finished_row_is_freed_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        await map_agent(echo, texts(50), model=cent_model(), budget=5)
        runs = [each for each in gc.get_objects() if isinstance(each, Run) and each.kind == "row"]
    finally:
        gc.enable()
    assert len(runs) < 25

import asyncio
import gc

from rejelly_nb import create_agent


@create_agent
async def threshold():
    await asyncio.sleep(0.01)
    return gc.get_threshold()


async def test_the_collector_waits_longer_only_while_many_agents_run():
    usual = gc.get_threshold()
    assert await threshold() == usual
    seen = await asyncio.gather(*(threshold() for _ in range(100)))
    assert max(seen)[0] > usual[0]  # the last to wake find the crowd gone
    assert gc.get_threshold() == usual

"""Starting batch jobs, and interrupting them."""

import asyncio

import pytest

from rejelly_nb import (
    create_agent,
    equip_instruction,
    last_run,
    map_agent,
    prompt_agent,
    usage_frame,
)
from rejelly_nb.models import Price
from tests.support.batch_server import until

PRICE = Price(input=2, output=10)
BATCH_RATES = 1, 5


@create_agent(id="echo")
async def edited(text: str) -> str:
    equip_instruction(f"{text}!")
    return await prompt_agent()


async def interrupted(server, agent, rows, batches=1, **options):
    """Leave a job once the server has so many batches and holds the last. Returns its summary."""
    server.holds = True
    job = asyncio.create_task(map_agent(agent, rows, batch=True, **options))
    for number in range(1, batches + 1):
        polled = f"/batch_{number}"
        await until(lambda: job.done() or any(c[1].endswith(polled) for c in server.calls))  # noqa: B023
        if number < batches:
            server.end()
    job.cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    server.holds = False
    return last_run().progress["summary"]


def ledger_usd():
    return pytest.approx(usage_frame(history=True)["cost_usd"].sum())

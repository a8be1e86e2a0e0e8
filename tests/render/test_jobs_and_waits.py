import asyncio

import pandas as pd

from rejelly_nb import (
    augment_model,
    create_agent,
    equip_instruction,
    last_run,
    map_agent,
    prompt_agent,
    run_with,
)
from rejelly_nb.models import with_limit
from rejelly_nb.store.redact import privacy
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import load_run


@create_agent(model=MockModel("Yes."))
async def ask(text):
    equip_instruction(text)
    return await prompt_agent()


def text_of(run):
    return run._repr_mimebundle_()["text/plain"]


async def test_each_job_in_a_block_has_its_own_gauge():
    async with run_with():
        await map_agent(ask, ["a"])
        await map_agent(ask.fork(id="again"), ["a", "b"])
    assert "map_agent(ask): 1 of 1 row\n" in text_of(last_run())
    assert "map_agent(again): 2 of 2 rows\n" in text_of(last_run())


async def test_a_row_is_named_by_its_label_unless_no_text_is_kept(monkeypatch):
    rows = pd.Series(["a"], index=pd.MultiIndex.from_tuples([("ada@example.com", 7)]))
    assert load_run((await map_agent(ask, rows)).run_id.iloc[0]).name == "row ada@example.com, 7"
    monkeypatch.setattr(privacy, "keep_text", False)
    assert load_run((await map_agent(ask, rows)).run_id.iloc[0]).name == "row at position 0"


async def test_a_view_says_which_limit_a_call_waits_for():
    paced = ask.fork(model=augment_model(MockModel("Yes.", id="paced"), [with_limit(rpm=1)]))
    await paced("first")
    second = asyncio.create_task(paced("second"))
    async with asyncio.timeout(30):
        while "for the limit of 1 requests a minute" not in text_of(last_run()):
            await asyncio.sleep(0.01)
    second.cancel()
    await asyncio.wait([second])
    assert "Waiting" not in text_of(last_run())

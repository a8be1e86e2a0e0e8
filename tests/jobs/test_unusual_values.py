import asyncio
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated

import pytest

from rejelly_nb import augment_model, call_tool, create_agent, last_run, map_agent
from tests.jobs.agents import cent_model, echo, texts


async def test_a_tool_may_return_something_that_gives_itself_when_awaited():
    class Lazy:
        awaited = 0

        def __await__(self):
            self.awaited += 1
            assert self.awaited < 10
            yield from asyncio.sleep(0).__await__()
            return self

    def load():
        return Lazy()

    @create_agent
    async def agent():
        return (await call_tool(load)).awaited

    assert await agent() == 1


async def test_middleware_that_reads_a_users_module_gets_new_replies_when_it_changes(monkeypatch):
    monkeypatch.setitem(sys.modules, "my_settings", settings := ModuleType("my_settings"))

    async def polite(ctx, next):
        ctx.messages = [{"role": "system", "content": settings.TONE}, *ctx.messages]
        async for event in next():
            yield event

    model = cent_model()
    for settings.TONE in "Be kind.", "Be kind.", "Be brief.":
        await map_agent(echo, texts(2), model=augment_model(model, [polite]))
    assert len(model.calls) == 4


@pytest.mark.parametrize(("declared", "given"), [(Path, Path), (Annotated[Path, "A scan."], str)])
async def test_a_missing_file_fails_its_row_however_it_is_given(tmp_path, declared, given):
    @create_agent
    async def name_of(path: declared):
        return path.name

    out = await map_agent(name_of, [given(tmp_path), given(tmp_path / "missing.jpg")])
    assert out.run_status.tolist() == ["ok", "error"]


async def test_a_connection_strings_password_stays_out_of_the_trace():
    @create_agent
    async def connect(conn):
        return None

    await connect("Server=db;User Id=me;Password=Zq81kLm0Xc77Tn;")
    assert "Zq81kLm0Xc77Tn" not in str([event.data for event in last_run().events])

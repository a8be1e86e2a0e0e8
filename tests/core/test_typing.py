from pathlib import Path

from mypy import api

SAMPLE = """
from collections.abc import Mapping
from typing import Any, assert_type

from pydantic import BaseModel

import rejelly_nb as rj
from rejelly_nb.middleware import retry
from rejelly_nb.policy import PromptRuntime, create_agent_policy
from rejelly_nb.testing import MockModel

class Triage(BaseModel):
    team: str

async def fetch(n: int) -> int:
    return n

@rj.tool(name="find")
def lookup(order: int) -> list[str]:
    return []

@create_agent_policy
async def policy(runtime: PromptRuntime, votes: int) -> float:
    return 0

@rj.create_agent(model=MockModel())
async def triage(ticket: str, *, strict: bool = False) -> Triage:
    assert_type(await rj.prompt_agent(Triage), Triage)
    assert_type(await rj.prompt_agent(list[int]), list[int])
    assert_type(await rj.prompt_agent(), str)
    assert_type((await rj.prompt_chat("hi", schema=Triage)).data, Triage)
    assert_type(await policy(3), float)
    assert_type(rj.expect_scope(Triage), Triage)
    assert_type(rj.expect_scope(), Mapping[str, Any])
    assert_type(await rj.equip_memo("key", lambda: fetch(1)), int)
    assert_type(await rj.equip_resource("key", lambda: Triage(team="")), Triage)
    assert_type(await rj.equip_resource("key", lambda: fetch(1)), int)
    assert_type(lookup(1), list[str])
    rj.equip_tool(lookup, middleware=[retry()])
    count, set_count = rj.equip_memory("count", 0)
    assert_type(count, int)
    set_count(lambda latest: latest + 1)
    set_count("one")  # type: ignore[arg-type]
    return rj.reborn(strict=True)

@rj.create_agent
async def plain(n: int) -> int:
    assert_type(await triage("text", strict=True), Triage)
    assert_type(triage.fork(max_retries=0).run_sync("text"), Triage)
    assert_type(await rj.augment_agent(triage, [retry()])("text"), Triage)
    await triage(1)  # type: ignore[arg-type]
    return n
"""


def test_a_type_checker_infers_answers_memory_scope_and_signatures(tmp_path, monkeypatch):
    """Under --strict, an ignore that isn't needed is an error too."""
    (tmp_path / "sample.py").write_text(SAMPLE)
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nfollow_imports = silent\nmypy_path = {Path(__file__).parents[2]}\n"
        # The layers above the core would only make this slow.
        "[mypy-rejelly_nb.analysis.*,rejelly_nb.jobs.*,rejelly_nb.evaluation.*,"
        "rejelly_nb._wiring,rejelly_nb.models.*,rejelly_nb.tracing.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    monkeypatch.chdir(tmp_path)
    report, _, status = api.run(["sample.py"])
    assert status == 0, report

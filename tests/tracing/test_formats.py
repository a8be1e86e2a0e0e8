"""What a release stored must open in every later one. Never rewrite the files in `format_1`."""

import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    map_agent,
    prompt_agent,
    run_with,
    usage_frame,
)
from rejelly_nb.middleware import require_approval, retry, timeout
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import load_run, restore_snapshot
from tests.support.stores import write_format_1

FILES = Path(__file__).with_name("format_1")


class Greeting(BaseModel):
    text: str


@create_agent
async def greet(name: str) -> Greeting:
    equip_system("Be brief.")
    equip_instruction(f"Greet {name}.")
    return await prompt_agent(Greeting)


def model(text):
    return MockModel({"text": text}, usage=Usage(100, 10), price=Price(1, 10))


@pytest.fixture
def old_store(tmp_path):
    write_format_1(tmp_path / ".rejelly")


async def test_a_store_still_gives_its_ledger_its_traces_and_its_replies(old_store):
    [row] = usage_frame(history=True).itertuples()
    assert (row.agent, row.total_tokens, row.cost_usd) == ("greet", 110, 0.0002)
    assert load_run(row.run_id).trace.find("turn")[0].messages[1]["content"] == "Greet Ada."
    out = await map_agent(greet, ["Ada"], model=model("Paid for again."))
    assert out.text.tolist() == ["Héllo."]


async def test_a_trace_file_is_still_shown_and_replayed():
    run = load_run(FILES / "run.jsonl")
    assert "Héllo." in run._repr_mimebundle_()["text/html"]
    async with run_with(model=model("Paid for again."), snapshot=restore_snapshot(run)):
        assert await greet("Ada") == Greeting(text="Héllo.")


refunds = []


@create_agent
async def refund(order: str) -> str:
    """Refund an order."""
    equip_instruction(f"Write a note on {order}.")
    return await prompt_agent()


def send(order: str):
    refunds.append(order)
    return "sent"


@create_agent
async def clerk(order: str) -> str:
    guards = [retry(), timeout(5), require_approval(lambda call: True)]
    equip_tool(refund, middleware=guards)
    equip_tool(send, middleware=guards)
    equip_instruction(f"Refund {order}.")
    return await prompt_agent()


def clerk_model(text):
    calls = [calls_tool("refund", order="A-17"), calls_tool("send", order="A-17")]
    return MockModel(text).sequence(calls)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a tool's key covers its bytecode")
async def test_tools_under_our_middleware_and_the_agents_in_them_are_still_replayed():
    snapshot = restore_snapshot(load_run(FILES / "tools.jsonl"))
    async with run_with(model=(unused := clerk_model("Paid for again.")), snapshot=snapshot):
        assert await clerk("A-17") == "Refunded."
    assert (unused.calls, refunds) == ([], [])

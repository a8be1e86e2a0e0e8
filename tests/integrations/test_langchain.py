import asyncio
import json
import sqlite3
import threading
import time
from base64 import b64encode
from contextlib import closing
from datetime import date
from typing import Annotated

import pytest
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, Tool, ToolException
from langchain_core.tools import tool as langchain_tool
from pydantic import BaseModel

from rejelly_nb import (
    call_tool,
    create_agent,
    equip_tool,
    last_run,
    prompt_chat,
    record_tool_usage,
    run_with,
)
from rejelly_nb.errors import ToolDefinitionError
from rejelly_nb.integrations.langchain import from_langchain_tool
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import restore_snapshot
from tests.support.pdfs import pdf_bytes

PNG = "iVBORw0KGgo="
URL = f"data:image/png;base64,{PNG}"


@langchain_tool
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@langchain_tool("add")
async def add_async(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


class Add(BaseTool):
    name: str = "add"
    description: str = "Add two numbers."

    def _run(self, a: int, b: int = 1):
        return a + b


class AddAsync(Add):
    def _run(self, a: int, b: int = 1):
        raise NotImplementedError

    async def _arun(self, a: int, b: int = 1):
        return a + b


async def result_of(theirs, **arguments):
    """What a model is told when it calls the tool."""
    ours = from_langchain_tool(theirs)

    @create_agent(model=MockModel("Done").sequence(calls_tool(ours.name, **arguments)))
    async def agent():
        equip_tool(ours)
        return (await prompt_chat("Go.")).delta[1]["content"]

    return await agent()


def returning(value, **options):
    return StructuredTool.from_function(lambda: value, name="get", description="Get.", **options)


@pytest.mark.parametrize("theirs", [add, add_async, Add(), AddAsync()])
async def test_each_kind_of_tool_is_described_and_runs(theirs):
    ours = from_langchain_tool(theirs)
    assert (ours.name, ours.description) == ("add", "Add two numbers.")
    assert (list(ours.parameters["properties"]), ours.parameters["required"]) == (["a", "b"], ["a"])
    assert await result_of(theirs, a=2, b=3) == "5"
    assert await call_tool(ours, a=2) == 3


def test_the_name_and_description_can_be_replaced():
    ours = from_langchain_tool(add, name="plus", description="Sum.")
    assert (ours.name, ours.description) == ("plus", "Sum.")


async def test_a_single_input_tool_with_a_spaced_name_works():
    shout = Tool("Shout It", lambda text: text.upper(), "Shout.")
    ours = from_langchain_tool(shout)
    (parameter,) = ours.parameters["properties"]
    assert ours.name == "Shout_It"
    assert await result_of(shout, **{parameter: "hi"}) == "HI"


async def test_a_sync_tool_runs_off_the_loop_and_can_use_hooks():
    @langchain_tool
    def where() -> bool:
        """Say where."""
        record_tool_usage("where", costs={"micro_usd": 5})
        return threading.current_thread() is threading.main_thread()

    assert await result_of(where) == "false"
    assert last_run().usage.cost_usd == 5e-6


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": PNG, "mime_type": "image/png"},
        {"type": "image", "url": URL},
        {"type": "image", "source_type": "base64", "data": PNG, "mime_type": "image/png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "image_url", "image_url": URL},
    ],
)
async def test_an_image_in_any_of_langchains_forms_reaches_the_model(block):
    assert await result_of(returning(["Look:", block])) == [
        {"type": "text", "text": "Look:"},
        {"type": "image", "image": {"url": URL}},
    ]


async def test_a_pdf_reaches_the_model_and_a_broken_one_becomes_a_note():
    blocks = [
        {"type": "file", "base64": b64encode(data).decode(), "mime_type": "application/pdf"}
        for data in (pdf_bytes(2), b"%PDF-")
    ]
    whole, broken = await result_of(returning(blocks))
    assert whole["document"]["pages"] == 2
    assert broken["text"].startswith("[Left out: document.pdf can't be read")


async def test_data_stays_data():
    class Order(BaseModel):
        day: date

    rows = [{"type": "text", "text": "Hi", "author": "Ann"}, {"type": "image", "size": 3}]
    assert json.loads(await result_of(returning(rows))) == rows
    assert await result_of(returning(Order(day="2024-05-01"))) == '{"day":"2024-05-01"}'


async def test_an_artifact_is_kept_from_the_model():
    theirs = returning(("3 rows", [1, 2, 3]), response_format="content_and_artifact")
    assert await result_of(theirs) == "3 rows"


async def test_an_injected_argument_is_filled_in_and_hidden_from_the_model():
    @langchain_tool
    def echo(text: str, call_id: Annotated[str, InjectedToolCallId]) -> str:
        """Echo."""
        return text if call_id else ""

    assert list(from_langchain_tool(echo).parameters["properties"]) == ["text"]
    assert await result_of(echo, text="hi") == "hi"


@pytest.mark.parametrize(("handling", "message"), [(False, "No stock"), ("Try later", "Try later")])
async def test_a_failure_is_a_tool_error_even_if_langchain_handles_it(handling, message):
    def order():
        """Order."""
        raise ToolException("No stock")

    report = await result_of(StructuredTool.from_function(order, handle_tool_error=handling))
    assert json.loads(report)["error"] is True and message in report


async def test_bad_arguments_go_back_to_the_model():
    assert "valid integer" in json.loads(await result_of(add, a="two"))["message"]


async def test_a_replay_reruns_a_tool_only_if_its_code_was_edited():
    def made_of(function):
        return StructuredTool.from_function(function, name="get", description="Get.")

    values = iter("ab")
    same = made_of(lambda: next(values))
    await result_of(same)
    snapshot = restore_snapshot(last_run())
    for theirs, expected in [(same, "a"), (made_of(lambda: "edited"), "edited")]:
        async with run_with(snapshot=snapshot):
            assert await result_of(theirs) == expected


def test_what_is_not_a_langchain_tool_is_refused():
    with pytest.raises(ToolDefinitionError, match="not a LangChain tool"):
        from_langchain_tool([add])


async def test_calls_that_share_a_database_connection_take_turns():
    database, inside = sqlite3.connect(":memory:", check_same_thread=False), threading.Lock()

    @langchain_tool
    def count(n: int) -> int:
        """Count."""
        assert inside.acquire(blocking=False)
        time.sleep(0.02)
        inside.release()
        return database.execute("select ?", [n]).fetchone()[0]

    with closing(database):
        calls = [call_tool(from_langchain_tool(count), n=n) for n in range(4)]
        assert await asyncio.gather(*calls) == [0, 1, 2, 3]

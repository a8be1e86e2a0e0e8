import subprocess
import sys
from collections.abc import Sized
from datetime import date

import pytest

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    last_run,
    prompt_agent,
    run_with,
)
from rejelly_nb.errors import SnapshotError
from rejelly_nb.testing import MockModel, assert_replays, calls_tool
from tests.support.kernel import start_kernel
from tests.support.openai_server import OpenAIServer, Say

looked_up = []


def find_order(order_id: str) -> str:
    looked_up.append(order_id)
    return "lost"


def make(system="Be kind.", finish=str):
    @create_agent
    async def support(message: str, day: date | None = None, db=None) -> str:
        equip_system(system)
        equip_tool(find_order)
        equip_instruction(f"{message} {day.year}" if day else message)
        return finish(await prompt_agent())

    return support


@pytest.fixture
async def path(tmp_path):
    model = MockModel("Refunded.").sequence(calls_tool("find_order", order_id="A-17"), "Lost.")
    chat = make().fork(model=model).chat(day=date(2026, 1, 2))
    await chat("Where is A-17?")
    await chat("Refund it.")
    chat.save(tmp_path / "chat.jsonl")
    looked_up.clear()
    return tmp_path / "chat.jsonl"


async def test_a_conversation_replays_with_no_model_and_no_tool(path):
    assert await assert_replays(path, make()) == ["Lost.", "Refunded."]
    assert not looked_up


async def test_a_replayed_turn_is_listed_under_its_agents_name(path):
    await assert_replays(path, make())
    assert last_run().name == "support"


async def test_a_changed_prompt_fails_and_is_named(path):
    with pytest.raises(AssertionError, match=r"message 1 of 2: .*\(system\) changed.*'Be curt.'"):
        await assert_replays(path, make("Be curt."))


async def test_a_mock_that_happens_to_give_the_same_answer_hides_no_change(path):
    with pytest.raises(AssertionError, match="no reply for turn 1 of support"):
        await assert_replays(path, make().fork(model=MockModel("Lost.")))


async def test_a_changed_answer_fails_with_the_difference(path):
    with pytest.raises(AssertionError, match=r"(?s)message 2 of 2.*-Refunded\.\n\+Paid\."):
        await assert_replays(path, make(finish=lambda text: text.replace("Refunded", "Paid")))


async def test_an_agent_that_no_longer_asks_fails(path):
    @create_agent
    async def support(message, day, db):
        return "Lost."

    with pytest.raises(AssertionError, match="makes 0 of the 2 recorded requests"):
        await assert_replays(path, support)


async def test_the_agents_own_error_is_raised_as_it_is(path):
    with pytest.raises(ValueError, match="invalid literal"):
        await assert_replays(path, make(finish=int))


async def test_an_argument_that_a_trace_cannot_hold_is_asked_for(tmp_path):
    await make().fork(model=MockModel("Hi."))("Hello", db=object())
    last_run().save(path := tmp_path / "run.jsonl")
    with pytest.raises(SnapshotError, match=r"assert_replays\(path, support, db=…\)"):
        await assert_replays(path, make())
    assert await assert_replays(path, make(), db=object()) == ["Hi."]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        ("date", date(2026, 1, 2)),  # as under `from __future__ import annotations`
        (float, 3),
        (list[float], [1, 2.5]),
        (int, "7"),
        (str, 7),
        (Sized, ["pydantic knows no such type"]),
    ],
)
async def test_an_argument_comes_back_as_it_was_given(annotation, value, tmp_path):
    @create_agent(model=MockModel("Hi."))
    async def ask(given: annotation):
        equip_instruction(repr(given))
        return await prompt_agent()

    await ask(value)
    last_run().save(path := tmp_path / "run.jsonl")
    assert await assert_replays(path, ask) == ["Hi."]


async def test_an_argument_that_the_agent_does_not_take_is_refused(path):
    with pytest.raises(TypeError, match="support has no parameter `dya`"):
        await assert_replays(path, make(), dya=date(2027, 1, 2))


async def test_a_run_of_several_calls_is_refused_with_the_way_to_test_it(tmp_path):
    async with run_with(model=MockModel("Hi.")) as run:
        await make()("a")
        await make()("b")
    run.save(path := tmp_path / "run.jsonl")
    with pytest.raises(SnapshotError, match="not one call of an agent"):
        await assert_replays(path, make())


TOOL = '''\
def find_order(order_id: str) -> str:
    """Look an order up."""
    print("looked up")
    return "lost"
'''
TEST = """\
import asyncio
from rejelly_nb.testing import assert_replays
from support import support
print(asyncio.run(assert_replays("refund.jsonl", support)))
"""


def test_a_notebooks_conversation_tests_its_exported_agent_without_key_or_server(tmp_path):
    with OpenAIServer() as server:
        replies = [Say(calls=[("find_order", {"order_id": "A-17"})]), Say("Lost."), Say("Paid.")]
        server.default = lambda request: replies.pop(0)
        with start_kernel(tmp_path, OPENAI_BASE_URL=server.url, OPENAI_API_KEY="k") as kernel:
            for cell in [
                f"%load_ext rejelly_nb\n%model openai:scripted\n{TOOL}",
                "%%prompt support(message) --tools find_order\nAnswer: {{ message }}",
                "%%chat support\nWhere is A-17?",
                "%%chat support\nRefund it.",
                "chat = %chat support\nchat.save('refund.jsonl')\n%agent_export support",
            ]:
                kernel.run(cell)
    test = [
        sys.executable,
        "-c",
        f"import os; os.environ['OPENAI_BASE_URL'] = {server.url!r}\n{TEST}",
    ]
    done = subprocess.run(test, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "['Lost.', 'Paid.']\n", done.stderr

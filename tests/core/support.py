import asyncio
import json

from rejelly_nb import create_agent, equip_instruction, equip_tool, last_run, prompt_agent
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel


def priced(default="ok", **options):
    """A model whose every call takes 10 + 5 tokens, and costs 20,000 nanodollars."""
    return MockModel(default, usage=Usage(10, 5), price=Price(1, 2), **options)


async def ask(text="Go.", schema=None, tools=()):
    equip_instruction(text)
    for fn in tools:
        equip_tool(fn)
    return await prompt_agent(schema)


asker = create_agent(ask, id="asker")


def events(type, run=None):
    return [event for event in (run or last_run()).events if event.type == type]


def tool_replies(model):
    """What the tools told the model, as of its last call."""
    return [m["content"] for m in model.calls[-1].messages if m["role"] == "tool"]


def tool_error(model):
    (reply,) = map(json.loads, tool_replies(model))
    assert reply["error"] is True
    return reply["message"]


def other_tasks():
    return asyncio.all_tasks() - {asyncio.current_task()}


async def forever():
    await asyncio.Event().wait()


async def steps(count=30):
    for _ in range(count):
        await asyncio.sleep(0)


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()

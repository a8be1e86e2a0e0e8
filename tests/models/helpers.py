import asyncio

from rejelly_nb import create_agent, equip_tool, prompt_chat, run_with
from tests.support.openai_server import Raw, chunk


@create_agent
async def chat(message="Hello", schema=None, tools=()):
    for tool in tools:
        equip_tool(tool)
    return await prompt_chat(message, schema=schema)


async def ask(model, message="Hello", schema=None, tools=(), budget=None):
    """The run, whose `value` has the answer (`data`) and the new messages (`delta`)."""
    async with run_with(model=model, budget=budget) as run:
        await chat(message, schema, tools)
    return run


async def answer(model, *args, **options):
    return (await ask(model, *args, **options)).value.data


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


def rows(run):
    return [event.data for event in run.events if event.type == "budget:update"]


def attempts(run):
    return [event.data for event in run.events if event.type == "model:call:end"]


def deltas(*parts, finish="stop", **fields):
    """A whole Chat Completions stream. A string is a delta of text."""
    chunks = [chunk({"content": part} if isinstance(part, str) else part) for part in parts]
    return Raw([*chunks, chunk(finish=finish, **fields), "[DONE]"], pace=0.001)


def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    return a + b

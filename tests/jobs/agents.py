"""Small agents and models for the tests of jobs."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from rejelly_nb import create_agent, equip_instruction, equip_tool, prompt_agent
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel, calls_tool, streams

CENT = 0.01


class Triage(BaseModel):
    team: Literal["billing", "shipping"]
    urgent: bool


@create_agent
async def echo(text: str) -> str:
    equip_instruction(text)
    return await prompt_agent()


@create_agent
async def triage(ticket: str) -> Triage:
    equip_instruction(ticket)
    return await prompt_agent(Triage)


def with_tool(fn):
    @create_agent
    async def clerk(text: str) -> str:
        equip_tool(fn)
        equip_instruction(text)
        return await prompt_agent()

    return clerk


def shout(call):
    return call.input.upper()


def sort_ticket(call):
    return {"team": "billing" if "pay" in call.input else "shipping", "urgent": "!" in call.input}


def use_tool(call):
    """Call the tool on the prompt, then answer with its result."""
    last = call.messages[-1]
    if last["role"] == "tool":
        return last["content"]
    return calls_tool(call.options.tools[0]["name"], text=call.input)


def cent_model(reply=shout, **options):
    """Each call costs one cent, all of it for the prompt."""
    return MockModel(reply, usage=Usage(1000, 10), price=Price(10, 0), **options)


def texts(count):
    return [f"row {number}" for number in range(count)]


def uneven_rows(seed, rows, length_spread, reply_spread):
    """Rows of log-normal length, with replies whose length nothing in the row gives away."""
    random = np.random.default_rng(seed)
    lengths = random.lognormal(4, length_spread, rows).clip(1, 50_000).astype(int)
    replies = random.lognormal(4, reply_spread, rows).astype(int)
    data = [f"{number} {'x' * length}" for number, length in enumerate(lengths)]
    usage = {
        text: Usage(20 + len(text) // 4, int(n)) for text, n in zip(data, replies, strict=True)
    }
    model = MockModel(lambda call: streams("done", usage[call.input]), price=Price(1, 1))
    return data, model, sum(each.total_tokens for each in usage.values()) / 1e6

"""Small agents and models for the tests of jobs."""

from typing import Literal

from pydantic import BaseModel

from rejelly_nb import create_agent, equip_instruction, equip_tool, prompt_agent
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel, calls_tool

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

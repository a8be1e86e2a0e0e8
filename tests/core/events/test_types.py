from pathlib import Path

from rejelly_nb import (
    create_agent,
    custom_span,
    embed,
    equip_instruction,
    equip_memory,
    equip_resource,
    equip_tool,
    equip_trace_attr,
    instrument,
    map_agent,
    prompt_agent,
    reborn,
    run_with,
)
from rejelly_nb.core.events import types
from rejelly_nb.errors import RateLimitError
from rejelly_nb.testing import MockModel, calls_tool
from tests.support.tickets import map_agreeing, route, team_model, tickets

SPANS = [each for each in vars(types).values() if isinstance(each, types.SpanType)]
POINTS = [each for each in vars(types).values() if isinstance(each, types.EventType)]
DECLARED = {each.name: each.data for s in SPANS for each in (s.start, s.end, *POINTS)}


def look_up() -> int:
    return instrument({"a": 1}, ops=["get"]).get("a")


@create_agent
async def everything(text, again=True):
    equip_memory("seen", text)
    if again:
        return reborn(again=False)
    equip_trace_attr({"rejelly.reserved": "so it is logged"})
    await equip_resource("db", dict)
    equip_tool(look_up)
    equip_instruction(text)
    with custom_span("asking"):
        return await prompt_agent(int)


async def test_every_event_has_the_keys_that_its_type_declares():
    busy = RateLimitError("Slow down.", retries=1, retry_after=0.001)
    model = MockModel(1).sequence(busy, calls_tool("look_up"), "not a number")
    async with run_with(model=model, scope={"user": 7}, budget=1) as run:
        await map_agent(everything, ["a"])
        await embed("a", model)
        await map_agreeing(route, tickets(3), model=team_model())
    assert {event.type for event in run.events} == set(DECLARED)
    for event in run.events:
        declared = DECLARED[event.type]
        assert declared.__required_keys__ <= set(event.data) <= set(declared.__annotations__)


def test_every_event_is_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/events.md").read_text("utf-8")
    for name in DECLARED:
        assert f"`{name.removesuffix(':start').removesuffix(':end')}`" in manual

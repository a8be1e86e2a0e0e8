"""How often a local model gets small tasks right. The items are model-written and model-labelled.

python tests/benchmarks/local_model.py [repo or folder]
"""

import asyncio
import resource
import sys
from typing import Literal

from pydantic import BaseModel, create_model

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    last_run,
    prompt_agent,
)
from rejelly_nb.errors import RejellyError
from rejelly_nb.models import LocalModel

REVIEWS = {
    "I love this kettle, it boils in seconds.": "positive",
    "Broke after two days. Waste of money.": "negative",
    "Great sound and very comfortable.": "positive",
    "The screen arrived cracked and support ignored me.": "negative",
    "Best purchase I have made this year!": "positive",
    "Terrible battery, I want a refund.": "negative",
    "Works well and looks lovely.": "positive",
    "It leaks and smells awful.": "negative",
    "It broke at once. Awful.": "negative",
    "Slow delivery and the wrong size.": "negative",
    "My kids adore it.": "positive",
    "Sturdy, quiet and cheap.": "positive",
}
PEOPLE = {
    "Maria is 34 and lives in Lisbon.": ("Maria", "Lisbon", 34),
    "Tom, a 51-year-old baker from Leeds, won.": ("Tom", "Leeds", 51),
    "In Osaka I met Kenji, who is 27.": ("Kenji", "Osaka", 27),
    "My name is Ada. I am 19 and I study in Paris.": ("Ada", "Paris", 19),
    "Omar moved to Cairo at age 42.": ("Omar", "Cairo", 42),
    "Lena (63) has a flat in Berlin.": ("Lena", "Berlin", 63),
}
QUESTIONS = {  # the call that is needed, and what the answer must mention
    "What is the weather in Paris?": (("get_weather", "Paris"), "21"),
    "How warm is it in Oslo today?": (("get_weather", "Oslo"), "21"),
    "Is it raining in Tokyo?": (("get_weather", "Tokyo"), "sunny"),
    "Where is order A17?": (("find_order", "A17"), "delayed"),
    "What is the status of my order B-204?": (("find_order", "B-204"), "delayed"),
    "Has order 5521 shipped?": (("find_order", "5521"), "delayed"),
    "What is 17 plus 25?": (("add", 17, 25), "42"),
    "Add 1203 and 488.": (("add", 1203, 488), "1691"),
    "What is the sum of 8 and 9?": (("add", 8, 9), "17"),
}
OPEN_ENDED = {
    "List three fruits.": list[str],
    "List some colours.": list[str],
    "Give keywords for: The kettle leaks and the lid broke.": list[str],
    "List the first five even numbers.": list[int],
    "Summarise: The kettle leaks, so I want a refund.": create_model("Summary", summary=str),
    "Write a slogan for a bakery.": create_model("Slogan", slogan=str),
}
calls = []


class Person(BaseModel):
    name: str
    city: str
    age: int


def get_weather(city: str):
    """Get the weather in a city."""
    calls.append(("get_weather", city))
    return {"sky": "sunny", "celsius": 21}


def find_order(order_id: str):
    """Look an order up by its id."""
    calls.append(("find_order", order_id))
    return {"status": "delayed"}


def add(a: int, b: int):
    """Add two numbers."""
    calls.append(("add", a, b))
    return a + b


TOOLS = {tool.__name__: tool for tool in (get_weather, find_order, add)}


@create_agent(model=LocalModel(*sys.argv[1:], max_tokens=120))
async def ask(text, system=None, schema=None, tools=()):
    if system:
        equip_system(system)
    for tool in tools:
        equip_tool(tool)
    equip_instruction(text)
    try:
        return await prompt_agent(schema)
    except RejellyError:
        return None


async def review(text, label):
    system = "Classify the review as positive or negative."
    return await ask(text, system, Literal["positive", "negative"]) == label


async def person(text, fields):
    answer = await ask(text, "Extract the person's name, city and age.", Person)
    return bool(answer) and (answer.name, answer.city, answer.age) == fields


async def tool_use(text, expected, tools=None):
    call, mention = expected
    calls.clear()
    answer = await ask(text, tools=tools or [TOOLS[call[0]]])
    return calls == [call], mention in (answer or "")


async def ends(text, schema):
    return await ask(text, schema=schema) is not None


async def report(name, task, items):
    results = [await task(*item) for item in items.items()]
    rows = [result if isinstance(result, tuple) else (result,) for result in results]
    scores = [f"{sum(column)}/{len(items)}" for column in zip(*rows, strict=True)]
    print(f"{name}: {', '.join(scores)}", flush=True)


async def report_speed(text):
    await ask(text)
    (record,) = [event.data for event in last_run().events if event.type == "budget:update"]
    reading = record["ttft_s"] or record["duration_s"]
    writing = record["duration_s"] - reading
    print(
        f"read {record['prompt_tokens']} tokens in {reading:.1f} s, "
        f"wrote {record['completion_tokens']} in {writing:.1f} s, "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB (on Linux)"
    )


async def main():
    await report("positive or negative", review, REVIEWS)
    await report("name, city and age", person, PEOPLE)
    await report("open-ended answers that end", ends, OPEN_ENDED)
    await report("one tool (call, answer)", tool_use, QUESTIONS)
    await report("three tools", lambda *item: tool_use(*item, TOOLS.values()), QUESTIONS)
    await report_speed("Tell a story.")
    await report_speed("cat dog " * 4_000)


asyncio.run(main())

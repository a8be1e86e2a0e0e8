"""Labelled messages, and models that get a chosen set of them wrong."""

import pandas as pd

from rejelly_nb import create_agent, equip_instruction, prompt_agent
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel

TEAMS = ("billing", "shipping", "technical")


def messages(count):
    labels = [TEAMS[n % 3] for n in range(count)]
    return pd.DataFrame({"text": [f"message {n}" for n in range(count)], "label": labels})


@create_agent
async def route(text: str) -> str:
    equip_instruction(text)
    return await prompt_agent()


def wrong_on(rows, price=1, **options):
    """It gives those rows the next team. `price` is in dollars for 1,000 calls."""

    def reply(call):
        number = int(call.input.split()[-1])
        return TEAMS[(number + (number in rows)) % 3]

    price = price and Price(price, 0)
    return MockModel(reply, usage=Usage(1000, 1), price=price, **options)

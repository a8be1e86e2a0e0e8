"""A labelling job that a student can learn, with an embedding model that needs no download."""

import random
from typing import Literal
from zlib import crc32

import numpy as np

from rejelly_nb import create_agent, equip_instruction, map_agent, prompt_agent, run_with
from rejelly_nb.core.llm.embedding import Embeddings
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel

TEAMS = {"refund": "billing", "parcel": "shipping", "password": "accounts"}
FILLER = ["my", "the", "please", "today", "again", "help", "with", "about", "new", "old"]
Team = Literal["billing", "shipping", "accounts"]


class Words:
    id, provider = "words", "test"

    def calculate_cost(self, usage):
        return {"nano_usd": 0}

    async def embed(self, texts):
        vectors = np.zeros((len(texts), 64))
        for vector, text in zip(vectors, texts, strict=True):
            vector[[crc32(word.encode()) % 64 for word in text.split()[:3]]] = 1
        return Embeddings(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def tickets(count):
    chance = random.Random(0)
    return [
        f"{chance.choice(list(TEAMS))} {' '.join(chance.sample(FILLER, 2))} {number}"
        for number in range(count)
    ]


def team_of(ticket):
    """One ticket in fifty goes to accounts, for no reason that a student could see."""
    return "accounts" if crc32(ticket.encode()) % 50 == 0 else TEAMS[ticket.split()[0]]


def team_model(**options):
    """Each call costs one cent."""

    def reply(call):
        return team_of(call.input)

    return MockModel(reply, usage=Usage(1000, 10), price=Price(10, 0), **options)


@create_agent
async def route(ticket: str) -> Team:
    equip_instruction(ticket)
    return await prompt_agent(Team)


async def map_agreeing(agent, data, agree=0.95, **options):
    async with run_with(model_registry={"local": Words()}):
        return await map_agent(agent, data, agree=agree, **options)

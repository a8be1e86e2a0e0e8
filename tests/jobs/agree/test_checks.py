import subprocess
import sys
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Literal, NotRequired

import pytest
from pydantic import BaseModel, RootModel
from typing_extensions import TypedDict

from rejelly_nb import create_agent, map_agent
from rejelly_nb.errors import JobInputError, MissingExtraError


class Colour(Enum):
    RED = 1


@dataclass
class Flags:
    colour: "Colour"
    urgent: bool | None


class Tags(TypedDict):
    kind: NotRequired[Literal["a", "b"]]


class Nested(BaseModel):
    flags: Flags | None
    tags: Tags


class Explained(BaseModel):
    urgent: bool
    reason: str


class Open(BaseModel, extra="allow"):
    urgent: bool


class Tree(BaseModel):
    parent: "Tree | None"


def returning(kind, calls):
    async def label(text: str):
        calls.append(text)

    if kind is not ...:
        label.__annotations__["return"] = kind
    return create_agent(label)


@pytest.mark.parametrize(
    "kind",
    [
        bool,
        "bool",
        Colour,
        Literal[1] | Literal["a"] | None,
        Annotated[bool, "x"],
        Nested,
        RootModel[bool],
    ],
    ids=str,
)
async def test_answers_made_of_labels_are_taken(kind):
    out = await map_agent(returning(kind, []), ["a"], agree=0.95)
    assert out.run_source.tolist() == ["agent"]


@pytest.mark.parametrize(
    ("kind", "told"),
    [
        (..., "label declares no return type"),
        (str, "label returns str"),
        (None, "label returns None"),
        (bool | int, r"label returns bool \| int"),
        (list[Literal["a"]], "label returns list"),
        (dict[str, bool], "label returns dict"),
        (Explained, "The field reason of label's answer is str"),
        (Open, "label returns .*Open"),
        (Tree, "The field parent.parent"),
    ],
)
async def test_any_other_answer_is_refused_before_a_row_runs(kind, told):
    with pytest.raises(JobInputError, match=told):
        await map_agent(returning(kind, calls := []), ["a"], agree=0.95)
    assert not calls


@pytest.mark.parametrize("agree", [95, 0, -0.5, True, "0.95", float("nan")])
async def test_agree_must_be_a_share(agree):
    with pytest.raises(ValueError, match=f"as in agree=0.95. It was given {agree!r}"):
        await map_agent(returning(bool, []), ["a"], agree=agree)


async def test_without_its_libraries_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(MissingExtraError, match=r"\[agree\]"):
        await map_agent(returning(bool, []), ["a"], agree=0.95)


def test_an_ordinary_job_does_not_load_scikit_learn():
    code = """
import asyncio, sys
from rejelly_nb import map_agent
from tests.jobs.agents import cent_model, echo
assert asyncio.run(map_agent(echo, ["a"], model=cent_model())).value[0] == "A"
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)

import enum
import json
from dataclasses import dataclass
from typing import Annotated, Literal, NotRequired, TypedDict

import pytest
from pydantic import BaseModel, Field

from rejelly_nb import call_tool, tool
from rejelly_nb.policy import parse_reply
from rejelly_nb.testing import MockModel, calls_tool
from tests.core.support import asker, tool_error, tool_replies

Mood = enum.Enum("Mood", "GLAD SAD")
Size = enum.Enum("Size", "SMALL LARGE")
Stars = enum.IntEnum("Stars", "ONE TWO")


class Review(BaseModel):
    mood: Mood = Mood.SAD
    note: str = ""


class Glad(BaseModel):
    kind: Literal[Mood.GLAD]


class Sad(BaseModel):
    kind: Literal[Mood.SAD]


class Tree(TypedDict):
    """A node."""

    name: str
    children: NotRequired[list["Tree"]]


async def test_the_model_sees_the_names_of_an_enum_and_a_number_is_asked_for_again():
    model = MockModel().sequence({"mood": 1}, Review(mood=Mood.GLAD))
    assert await asker.fork(model=model)(schema=Review) == Review(mood=Mood.GLAD)
    schema = model.calls[0].options.schema
    assert schema["$defs"]["Mood"] == {"enum": ["GLAD", "SAD"], "title": "Mood", "type": "string"}
    assert schema["properties"]["mood"]["default"] == "SAD"
    assert "mood: Input should be 'GLAD' or 'SAD'" in model.calls[1].input


@pytest.mark.parametrize(
    ("schema", "reply", "answer"),
    [
        (Mood, "SAD", Mood.SAD),
        (Mood | None, '{"value": null}', None),
        (list[Mood | Size], '["SAD", "LARGE"]', [Mood.SAD, Size.LARGE]),
        (tuple[str, Mood], '["SAD", "SAD"]', ("SAD", Mood.SAD)),
        (dict[Mood, int], '{"SAD": 1}', {Mood.SAD: 1}),
        (list[Stars], '["ONE", 2]', [Stars.ONE, Stars.TWO]),
        (Review, '{"mood": "GLAD", "note": "SAD"}', Review(mood=Mood.GLAD, note="SAD")),
        (Annotated[Glad | Sad, Field(discriminator="kind")], '{"kind": "SAD"}', Sad(kind=Mood.SAD)),
        (list[Tree] | None, '[{"name": "a", "children": []}]', [{"name": "a", "children": []}]),
    ],
)
def test_a_reply_is_read_as_its_type(schema, reply, answer):
    verdict = parse_reply(reply, schema)
    assert (verdict.issues, verdict.data) == ((), answer)


def test_a_typed_dict_is_enforced_all_the_way_down():
    verdict = parse_reply('{"name": "a", "children": [{}]}', Tree)
    assert verdict.issues == ("children.0.name: Field required",)


def plant(tree: Tree, ids: list[int], note: str | list[int] = "", mood: Mood = Mood.SAD):
    return [tree, ids, note, mood is Mood.GLAD]


async def test_a_tool_takes_names_typed_dicts_and_lists_sent_as_json_text(model):
    model.sequence(calls_tool("plant", tree='{"name": "a"}', ids="[1]", note="[2]", mood="GLAD"))
    await asker.fork(model=model)(tools=[plant])
    assert json.loads(tool_replies(model)[0]) == [{"name": "a"}, [1], "[2]", True]
    assert (await call_tool(plant, tree={"name": "a"}, ids=[], mood=Mood.GLAD))[-1]


async def test_text_that_spells_no_list_is_still_refused(model):
    model.sequence(calls_tool("plant", tree={"name": "a"}, ids="[1"))
    await asker.fork(model=model)(tools=[plant])
    assert "ids: Input should be a valid" in tool_error(model)


async def test_a_given_schema_also_says_where_a_list_is_wanted(model):
    schema = {"type": "object", "properties": {"ids": {"type": "array"}, "any": True}}
    echo = tool(lambda **given: given, name="echo", parameters=schema)
    await asker.fork(model=model.sequence(calls_tool("echo", ids="[1]", any="[2]")))(tools=[echo])
    assert tool_replies(model) == ['{"ids":[1],"any":"[2]"}']


def test_a_typed_dict_inside_a_dataclass_is_enforced():
    class Plant(TypedDict):
        height: int

    @dataclass
    class Garden:
        plants: list[Plant]

    assert parse_reply('{"plants": [{"height": "2"}]}', Garden).data == Garden([{"height": 2}])
    assert parse_reply('{"plants": [{}]}', Garden).issues == ("plants.0.height: Field required",)

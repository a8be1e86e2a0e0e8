import dataclasses
import datetime
import enum
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from pydantic import BaseModel

from rejelly_nb import (
    create_agent,
    equip_instruction,
    errors,
    prompt_agent,
    prompt_chat,
    tool,
    tool_content,
)
from rejelly_nb.testing import calls_tool
from tests.core.support import asker, events, tool_replies


async def sent(model, *instructions):
    @create_agent(model=model)
    async def show():
        for instruction in instructions:
            equip_instruction(instruction)
        await prompt_agent()

    await show()
    return model.calls[-1].messages[0]["content"]


def text(words):
    return {"type": "text", "text": words}


async def test_text_and_images_interleave_in_order(model):
    image = {"type": "image", "image": {"url": "https://example.com/a.png"}}
    content = await sent(model, "Task.", [text("Look:"), image, "Rising?"], "Be brief.")
    assert content == [text("Task.\n\nLook:"), image, text("Rising?\n\nBe brief.")]


async def test_notebook_objects_are_parts(model, tmp_path):
    picture = Image.new("CMYK", (2, 2))
    picture.save(path := tmp_path / "a.JPG")
    *images, table = await sent(model, [picture, Figure((1, 1)), path, pd.DataFrame({"a": [1]})])
    kinds = [part["image"]["url"].partition(";")[0] for part in images]
    assert kinds == ["data:image/png", "data:image/png", "data:image/jpeg"]
    assert table == text(",a\n0,1\n")


async def test_a_string_never_reads_a_file(model, tmp_path):
    Image.new("RGB", (2, 2)).save(path := str(tmp_path / "a.png"))
    assert await sent(model, [path]) == [text(path)]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "video", "video": {"url": "a.mp4"}}, "Video"),
        (Path("a.txt"), "a.txt does not exist"),
        (Path(), "is not a file"),
        ({"a": 1}, "json.dumps"),
        (float("nan"), "float"),
        (pd.DataFrame({"a": range(30_000)}), "30,000 cells"),
    ],
)
async def test_what_cannot_be_sent_is_refused_clearly(model, part, message):
    with pytest.raises(errors.InvalidContentError, match=message):
        await sent(model, [part])


class Colour(str, enum.Enum):  # noqa: UP042
    RED = "red"


class Row(BaseModel):
    day: datetime.date
    score: float


@dataclasses.dataclass
class Box:
    items: object


async def told(model, value):
    model.sequence(calls_tool("give"))
    await asker.fork(model=model)(tools=[tool(lambda: value, name="give")])
    return tool_replies(model)[0]


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ('plain "text"', 'plain "text"'),
        (Colour.RED, "red"),
        (None, "null"),
        ({"a": [1, "é"], 2: (3,)}, '{"a":[1,"é"],"2":[3]}'),
        (Row(day="2020-01-02", score=float("nan")), '{"day":"2020-01-02","score":null}'),
        (Box(np.array([1.5, np.nan])), '{"items":[1.5,null]}'),
        ([np.int64(1), np.bool_(True), pd.NA, pd.NaT], "[1,true,null,null]"),
        (np.datetime64("2020-01-02", "ns"), '"2020-01-02T00:00:00"'),
        (pd.Timestamp("2020-01-02"), '"2020-01-02T00:00:00"'),
        (pd.Series({"a": 1.0, "b": None}), '{"a":1.0,"b":null}'),
        (pd.DataFrame({"n": [1]}, pd.Index(["x"], name="id")), '[{"id":"x","n":1}]'),
        (np.dtype("int64"), '"int64"'),
        ("half \ud83d", "half \ufffd"),
        ({"half": "\ud83d"}, '{"half":"\ufffd"}'),
    ],
    ids=ascii,
)
async def test_a_result_is_text_as_it_is_or_compact_json(model, value, content):
    assert await told(model, value) == content


async def test_images_reach_the_model_as_images(model):
    picture = Image.new("RGB", (2, 2))
    assert [part["type"] for part in await told(model, picture)] == ["image"]
    both = await told(model, tool_content(["Chart:", picture]))
    assert [part["type"] for part in both] == ["text", "image"]


async def test_a_long_result_goes_whole_or_is_an_error(model):
    assert await told(model, "x" * 200_000) == "x" * 200_000
    assert "its result has 200,123 characters" in await told(model, "x" * 200_123)
    assert events("tool:call:end")[-1].data["status"] == "error"


async def test_a_result_that_cannot_be_converted_is_an_error_for_the_model(model):
    cyclic = []
    cyclic.append(cyclic)
    assert "contains itself" in await told(model, cyclic)
    assert "2,000,000 cells" in await told(model, np.zeros(2_000_000))


async def test_a_history_in_openais_form_is_taken(model, agent):
    image = {"url": "https://example.com/a.png", "detail": "low"}
    history = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "image_url", "image_url": image}]},
    ]

    @agent
    async def chat():
        await prompt_chat(history)

    await chat()
    assert list(model.calls[0].messages) == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "image", "image": image}]},
    ]

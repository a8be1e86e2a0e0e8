import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from rejelly_nb import errors
from rejelly_nb.core.llm.answer import answer_type
from rejelly_nb.core.llm.find_json import partial_json
from rejelly_nb.testing import MockModel
from tests.core.support import (
    asker,
)


class Point(BaseModel):
    x: int
    note: str = ""


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)
OBJECTS = st.dictionaries(st.text(), JSON, max_size=4)
PIECES = [
    *'{}[]":,\\ \n1-',
    "```",
    "json",
    '"x"',
    "true",
    "\\u",
    "\ud83d",
    "\\ud83d",
    "NaN",
    "1e999",
]
NOISE = st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join)


@pytest.mark.parametrize(
    "reply",
    [
        'Sure:\n```json\n{"x": 1}\n```\nAnything else?',
        'It is {"x": 1}, I think.',
        'Given {"y": 5}, I get {"x": 1} and not {"x": "two"}.',
        '{"x": 1}\nFormat used: {"x": 0}',
        '```json\n{"x": 1}\n```\nor else {"x": 0}, or {"x":',
        'So {"x": 1}. Again: { "x":1 }',
        '[1] says {"x": 1}',
        'On [0, 1) with {braces}: {"x": 1, "note": "} ``` ["}',
    ],
)
async def test_the_candidate_that_validates_wins(reply):
    assert (await asker.fork(model=MockModel(reply), max_retries=0)(schema=Point)).x == 1


@pytest.mark.parametrize(
    ("reply", "schema", "fault"),
    [
        ('For example {"x": 0}. My answer: {"x": 1}', Point, "several different"),
        ('Like {"x": 0}:\n```json\n{"x": 1}\n```', Point, "several different"),
        ("[1] gives [4, 5]", list[int], "several different"),
        ("[1], [2] give [4, 5]", list[int], "several different"),
        ('{"x": "one"} in the format {"x": 0}', Point, "valid integer"),
        ('{"x": 1,} in the format {"x": 0}', Point, "no complete"),
    ],
)
async def test_an_example_is_never_taken_for_the_answer(reply, schema, fault):
    with pytest.raises(errors.AttemptsExhaustedError, match=fault):
        await asker.fork(model=MockModel(reply), max_retries=0)(schema=schema)


@pytest.mark.parametrize(
    "reply",
    [
        "1. First, count the rows.\n2. There are 7.",
        "3\nis my count of the first page, and 4 of the second.",
        "2024\nwas the year in which it had 7.",
        "```\n1\n2\n```",
        '42\nFormat: {"value": 0}',
    ],
)
async def test_a_bare_number_above_prose_is_asked_for_again(reply):
    assert await asker.fork(model=MockModel(7).sequence(reply))(schema=int) == 7


@pytest.mark.parametrize(
    "reply", ["7\n", '7\nSo: {"value": 7}', "```json\n7\n```\nNot 8.", '1. Count.\n{"value": 7}']
)
async def test_a_number_that_is_plainly_the_answer_is_taken(reply):
    assert await asker.fork(model=MockModel(reply), max_retries=0)(schema=int) == 7


@pytest.mark.parametrize("reply", ['{"value": [4, 5]}, see [1]', "[4, 5], see [1]"])
async def test_a_citation_is_not_taken_for_the_list(reply):
    assert await asker.fork(model=MockModel(reply))(schema=list[int]) == [4, 5]


@pytest.mark.parametrize(
    "reply",
    [
        '{"x": 1, "note": "cut',
        '{"wrapper": {"x": 1}, "more": ',
        'Like {"x": 0}. So: {"x": 1',
        'Like {"x": 0}. ' + "[0, 1) " * 20 + '{"x": 1',
    ],
)
async def test_json_that_is_cut_short_is_never_an_answer(reply):
    with pytest.raises(errors.AttemptsExhaustedError):
        await asker.fork(model=MockModel(reply))(schema=Point)


@given(NOISE, st.sampled_from([Point, list[int], float, dict]))
def test_extraction_raises_nothing_but_its_own_error(reply, schema):
    with contextlib.suppress(errors.AttemptsExhaustedError):
        answer = asker.fork(model=MockModel(reply), max_retries=0).run_sync(schema=schema)
        assert isinstance(answer, list if schema == list[int] else schema)


@given(OBJECTS, st.sampled_from(["{}", "Here: {} Done.", "```json\n{}\n```"]))
def test_any_object_is_found_again(value, frame):
    assert answer_type(dict).read(frame.format(json.dumps(value))).data == value


@given(OBJECTS, st.booleans(), st.sampled_from(["", "See {this}:\n```json\n"]))
def test_each_start_of_an_object_gives_its_first_keys_and_the_end_gives_it_all(value, ascii, lead):
    text = json.dumps(value, ensure_ascii=ascii)
    for end in range(1, len(text)):
        keys = list(partial_json(lead + text[:end]))
        assert keys == list(value)[: len(keys)]
    assert partial_json(f"{lead}{text}\n``` Done.") == value


@pytest.mark.parametrize(
    ("text", "so_far"),
    [
        ('{"a": 12', {}),
        ('{"a": 12,', {"a": 12}),
        ('[1, "Hel', [1, "Hel"]),
        ("No JSON", None),
        ('{"t": "\\"at 10:30', {"t": '"at 10:30'}),
        ('{"a": [1], "b": oops, "c": 1,', None),
        ("On [0, 1) it is [2,", [2]),
    ],
)
def test_a_partial_object_has_growing_text_but_no_unfinished_number(text, so_far):
    assert partial_json(text) == so_far


@given(NOISE)
def test_noise_gives_a_container_or_nothing(noise):
    assert isinstance(partial_json(noise), dict | list | None)


@pytest.mark.parametrize(
    "unit", ["[", '{"', '{"a":', "[1,", '"', "\\", "{ ", "```\n", "[] ", "[0) "]
)
def test_a_long_repetitive_reply_is_refused(unit):
    """Quadratic work would take minutes here."""
    assert isinstance(partial_json(unit * 50_000), dict | list | None)
    assert not answer_type(Point).read(unit * 50_000).success

"""Values of other libraries go to the model whole, or are refused by name."""

import collections
import dataclasses
import enum
import io
import itertools
import json
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy as sa
from matplotlib.figure import Figure
from PIL import Image
from pydantic import BaseModel, Field
from sqlalchemy import orm

from rejelly_nb import (
    call_tool,
    create_agent,
    equip_instruction,
    errors,
    prompt_agent,
    run_with,
    tool,
    tool_content,
)
from rejelly_nb.templates import render_prompt
from rejelly_nb.testing import MockModel, calls_tool
from tests.core.support import asker, tool_replies

ROWS = [{"n": n, "note": f"{'long ' * 20}{n}"} for n in range(30)]
CSV = "n,note\n" + "".join(f"{row['n']},{row['note']}\n" for row in ROWS)
QUERY = "select * from t"
PICTURE = Image.new("RGB", (2, 2))


async def told(value):
    model = MockModel("ok").sequence(calls_tool("give"))
    await asker.fork(model=model)(tools=[tool(lambda: value, name="give")])
    return tool_replies(model)[0]


async def filled(template, **values):
    @create_agent(model=(model := MockModel("ok")))
    async def show():
        equip_instruction(render_prompt(template, values))
        await prompt_agent()

    await show()
    return model.calls[0].messages[0]["content"]


def kinds(parts):
    return [part.get("text", "image") for part in parts]


@pytest.fixture
def db():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        pd.DataFrame(ROWS).to_sql("t", connection, index=False)
        yield connection


def alchemy(db):
    return sa.create_engine(
        "sqlite://", creator=lambda: db, poolclass=sa.StaticPool, pool_reset_on_return=None
    ).connect()


def with_row_factory(db):
    db.row_factory = sqlite3.Row
    return db


class Base(orm.DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "t"
    n: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    note: orm.Mapped[str]


TABLES = {
    "polars": lambda db: pl.DataFrame(ROWS),
    "lazy polars": lambda db: pl.LazyFrame(ROWS),
    "arrow": lambda db: pa.Table.from_pylist(ROWS),
    "arrow batch": lambda db: pa.RecordBatch.from_pylist(ROWS),
    "duckdb relation": lambda db: duckdb.from_arrow(pa.Table.from_pylist(ROWS)),
    "cursor": lambda db: db.execute(QUERY),
    "alchemy result": lambda db: alchemy(db).execute(sa.text(QUERY)),
    "alchemy mappings": lambda db: alchemy(db).execute(sa.text(QUERY)).mappings(),
}
RECORDS = {
    "sqlite rows": lambda db: with_row_factory(db).execute(QUERY).fetchall(),
    "alchemy rows": lambda db: alchemy(db).execute(sa.text(QUERY)).all(),
    "alchemy objects": lambda db: orm.Session(alchemy(db)).scalars(sa.select(Note)),
    "named tuples": lambda db: pd.DataFrame(ROWS).itertuples(index=False),
    "record array": lambda db: pd.DataFrame(ROWS).to_records(index=False),
    "generator": lambda db: (SimpleNamespace(**row) for row in ROWS),
    "styler": lambda db: pd.DataFrame(ROWS).assign(key=1).style.hide(["key"], axis="columns"),
    "subclass": lambda db: type("Mine", (pd.DataFrame,), {})(ROWS),
}


@pytest.mark.parametrize("name", TABLES | RECORDS)
async def test_every_row_reaches_the_model_with_its_names_however_it_is_nested(db, name):
    value = (TABLES | RECORDS)[name](db)
    assert json.loads(await told({"found": [value]})) == {"found": [ROWS]}


@pytest.mark.parametrize("name", TABLES)
async def test_a_table_in_a_prompt_is_csv(db, name):
    assert await filled("{{ table }}", table=TABLES[name](db)) == CSV


@pytest.mark.parametrize(
    ("sql", "content"),
    [("select 1 as n", '[{"n":1}]'), ("create table t (n)", '[{"rowcount":-1}]')],
)
async def test_a_cursor_is_read_in_the_thread_that_made_it(model, sql, content):
    def query():
        return sqlite3.connect(":memory:").execute(sql)

    await asker.fork(model=model.sequence(calls_tool("query")))(tools=[query])
    assert tool_replies(model) == [content]
    assert isinstance(await call_tool(query), sqlite3.Cursor)


async def test_a_table_is_a_part_of_an_instruction():
    await asker.fork(model=(model := MockModel("ok")))(pl.DataFrame(ROWS))
    assert kinds(model.calls[0].messages[0]["content"]) == [CSV]


class Mood(enum.Enum):
    GLAD = enum.auto()
    SAD = enum.auto()


class Holder(BaseModel):
    mood: Mood = Mood.SAD
    held: Any = None


class Money:
    def __str__(self):
        return "$5"


class Opaque:
    pass


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (pl.Series([1, None]), "[1,null]"),
        (pa.chunked_array([[1], [2]]), "[1,2]"),
        (pa.scalar(1), "1"),
        (pl.DataFrame({"a": [1]}).schema, '{"a":"Int64"}'),
        (pa.table({"a": [1]}).schema, '{"a":"int64"}'),
        (pd.DataFrame({"a": ["x"]}, dtype="category").dtypes, '{"a":"category"}'),
        (pd.Index(["a"]), '["a"]'),
        (pd.DataFrame([[1, 2]], columns=["id", "id"]), '[[["id",1],["id",2]]]'),
        (pd.DataFrame({"a": [1, 2]}).tail(1), '[{"index":1,"a":2}]'),
        (pd.Period("2020-01"), '"2020-01"'),
        ({1: "a", "1": "b"}, '[[1,"a"],["1","b"]]'),
        ({"a": 1}.values(), "[1]"),
        (collections.deque([1]), "[1]"),
        (set("dcba"), '["a","b","c","d"]'),
        ([float("inf"), np.float32("-inf")], '["Infinity","-Infinity"]'),
        ([b"output", b"\xff\x00"], '["output","_wA="]'),
        ([Money(), KeyError("a")], '["$5","KeyError: \'a\'"]'),
        ({Mood.GLAD: Holder()}, '{"GLAD":{"mood":"SAD","held":null}}'),
        (Holder(held=pl.DataFrame({"a": [1]})), '{"mood":"SAD","held":[{"a":1}]}'),
        ([Path("a.txt")], '["a.txt"]'),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_nothing_of_a_value_is_lost(value, content):
    assert await told(value) == content


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Opaque(), "type Opaque"),
        ({"a": [Opaque()]}, "type Opaque"),
        (Holder(held=Opaque()), "type Opaque"),
        (pd.DataFrame({"a": [Opaque()]}), "type Opaque"),
        (pd.DataFrame(ROWS).groupby("n"), "DataFrameGroupBy whole. Aggregate"),
        ([len], "function or class `len`"),
        (itertools.count(), "count has too many cells"),
        (duckdb.sql("from range(1000000000000)"), "DuckDBPyRelation has too many cells"),
        ([PICTURE] * 101 + [1], "100 images"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_what_cannot_go_whole_is_refused_by_name(value, message):
    assert message in json.loads(await told(value))["message"]
    with pytest.raises(errors.InvalidContentError, match=message):
        await filled("{{ value }}", value=value)


async def test_images_in_a_result_are_images_wherever_they_are():
    assert kinds(await told([PICTURE, Figure((1, 1)).subplots()])) == ["image", "image"]
    assert kinds(await told({"chart": PICTURE, "n": 1})) == ['{"chart":"[image 1]","n":1}', "image"]


async def test_images_in_a_template_are_images_wherever_they_are():
    parts = await filled("{{ both }} or {{ ('x' ~ one) | upper }}", both=[PICTURE] * 2, one=PICTURE)
    assert kinds(parts) == ["image", "image", " or X", "image"]
    assert kinds(await filled("{{ d }}", d={"a": PICTURE})) == ['{"a":"[image 1]"}', "image"]


async def test_a_path_is_its_file(tmp_path):
    PICTURE.save(photo := tmp_path / "photo", "PNG")
    (notes := tmp_path / "notes.md").write_text("東京", "utf-16")
    assert (await told(notes), kinds(await told(photo))) == ("東京", ["image"])
    assert kinds(await filled("{{ paths }}", paths=[notes, photo])) == ["東京\n\n", "image"]
    assert await filled("{{ path | string }} {{ path.name }}", path=notes) == f"{notes} notes.md"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.pdf", b"%PDF-1.4", "a.pdf can't be read as a PDF"),
        ("a.xlsx", b"PK\3\4\0", "a.xlsx is neither"),
        ("a.png", b"<html>Not found</html>", "a.png is neither"),
        ("a.mp4", b"\0\0\0 ftyp", "a.mp4: Video"),
    ],
)
async def test_any_other_file_is_refused_by_name(tmp_path, name, data, message):
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(errors.InvalidContentError, match=message):
        await filled("{{ path }}", path=path)


@pytest.mark.parametrize(
    "expression",
    [
        "'a' ~ v",
        "v | string",
        "v | trim",
        "v | indent(2)",
        "v | replace('x', 'y')",
        "v | tojson",
        "v | pprint",
        "[v] | join(', ')",
        "[v] | map('lower') | first",
        "'%s' | format(v)",
        "'%s' % v",
        "'%(a)s' % {'a': v}",
        "'{}'.format(v)",
    ],
)
async def test_filters_and_operators_get_the_whole_value(expression):
    text = await filled(f"{{{{ {expression} }}}}", v=pl.DataFrame(ROWS))
    assert all(row["note"] in text for row in ROWS)


@dataclasses.dataclass
class Box:
    items: object


@pytest.mark.parametrize(
    ("template", "value", "text"),
    [
        ("{{ v | tojson }}", {"b": "東京", "a": "<it's>"}, '{"a": "<it\'s>", "b": "東京"}'),
        ("{{ v | tojson }}", {10: 1, 2: 1}, '{"2": 1, "10": 1}'),
        ("{{ v | map('upper') }}", ["a"], '["A"]'),
        ("{{ v | join('-', attribute='a') }}", [{"a": 1}, {"a": None}], "1-None"),
        ("{{ v % 2 }} {{ '%.1f' % v }} {{ '{:03}'.format(v) }}{{ 1 if not v }}", 5, "1 5.0 005"),
        ("{{ v }}", Box(np.arange(2)), '{"items":[0,1]}'),
        ("{{ v }}", Money(), "$5"),
        ("{{ v }}", pd.Timestamp("2020-01-02"), "2020-01-02 00:00:00"),
        ("{{ v }}", np.float32(0.1), "0.1"),
        ("{{ v }}", pd.DataFrame({"a": [["x"], None]}), ",a\n0,['x']\n1,\n"),
    ],
)
async def test_a_template_prints_values_as_written(template, value, text):
    assert await filled(template, v=value) == text


async def test_an_array_in_a_cell_of_a_frame_is_not_abridged():
    assert ",1000," in await filled("{{ v }}", v=pd.DataFrame({"a": [np.arange(2000)]}))


async def test_a_long_list_in_an_arrow_column_is_printed_whole():
    numbers = list(range(2000))
    column = pd.Series([numbers, None], dtype=pd.ArrowDtype(pa.list_(pa.int64())))
    cell = json.dumps(numbers, separators=(",", ":"))
    assert await filled("{{ df }}", df=column.to_frame("v")) == f',v\n0,"{cell}"\n1,\n'


async def test_a_template_leaves_out_the_fields_that_a_class_hides():
    @dataclasses.dataclass
    class Login:
        user: str = "ann"
        password: str = dataclasses.field(default="hunter2", repr=False)

    class Settings(BaseModel):
        logins: list[Login]
        pin: int = Field(1234, repr=False)

    text = await filled("{{ a }} {{ b }}", a=Login(), b=Settings(logins=[Login()]))
    assert text == '{"user":"ann"} {"logins":[{"user":"ann"}]}'


class Report(BaseModel, extra="allow"):
    found: Any = None


@dataclasses.dataclass(frozen=True)
class Stamp:
    at: Any


@pytest.mark.parametrize("field", ["found", "extra"])
@pytest.mark.parametrize(
    "value",
    [
        [np.inf, np.float64("-inf"), np.nan, None],
        {"at": pd.NaT, "most": np.inf},
        [Stamp(pd.NaT), Report(found=pd.NaT)],
        [b"\xff\x00\x01", b"text"],
        enum.Enum("Size", "SMALL").SMALL,
    ],
)
async def test_a_models_untyped_field_is_sent_as_a_dicts_is(field, value):
    assert await told(Report(**{field: value})) == await told({"found": None, field: value})


async def test_a_model_that_has_no_json_is_refused_by_name():
    assert "This Report can't be written" in await told(Report(found=[iter([1]), pd.NaT]))


async def test_the_axes_of_one_figure_send_it_once():
    axes, other = Figure(figsize=(1, 1)).subplots(2, 2), Figure(figsize=(1, 1))
    row = [*axes[0], other]
    for content in (
        await told([axes, other]),
        await told(tool_content(row)),
        await filled("{{ row }}", row=row),
        await filled("{{ axes }} {{ other }}", axes=axes, other=other),
    ):
        assert sum(isinstance(part, dict) and part["type"] == "image" for part in content) == 2


@pytest.mark.parametrize("format", ["TIFF", "BMP"])
async def test_the_bytes_of_an_image_that_servers_refuse_are_sent_as_an_image(format):
    PICTURE.save(buffer := io.BytesIO(), format)
    assert await told(buffer.getvalue()) == await told(PICTURE)


async def test_a_set_is_sent_in_the_same_order_in_every_process():
    class Tagged(BaseModel):
        tags: set[str]

    words = list("abcdefghijkl")
    async with run_with():
        sent = render_prompt("{{ x }}", {"x": [Tagged(tags=words), {*words, None}]})
    assert json.loads(sent) == [{"tags": words}, [*words, None]]

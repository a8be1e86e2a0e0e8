"""A cell reaches the agent as the type that its parameter declares."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, Protocol, TypedDict
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NewPath

from rejelly_nb import create_agent, equip_instruction, map_agent, prompt_agent
from tests.jobs.agents import cent_model


class Priority(Enum):
    LOW = auto()
    VERY_HIGH = auto()


class Order(BaseModel):
    id: int


@dataclass
class Point:
    x: int


class Sized(TypedDict):
    size: int


class Greeter(Protocol):
    def greet(self) -> str: ...


async def received(annotation, cell):
    """What the agent got, or else its row's error."""
    got = []

    @create_agent
    async def take(cell: annotation):
        got.append(cell)

    out = await map_agent(take, pd.DataFrame({"cell": pd.Series([cell], dtype=object)}))
    return got[0] if got else out.run_error[0]


@pytest.mark.parametrize(
    "cell",
    [
        "2026-03-25",
        " 2026/3/25 ",
        "25/03/2026",
        "3/25/2026",
        "25.03.2026",
        "25-Mar-2026",
        "Wednesday, March 25th, 2026",
        "2026年3月25日",
        "2026-03-25 00:00:00",
        20260325,
        pd.Timestamp("2026-03-25"),
    ],
)
async def test_a_date_with_one_meaning_is_read(cell):
    value = await received(date, cell)
    assert (type(value), value) == (date, date(2026, 3, 25))


@pytest.mark.parametrize(
    ("annotation", "cell", "expected"),
    [
        (date | None, "2026/03/04", date(2026, 3, 4)),
        (date, "4 March 2026", date(2026, 3, 4)),
        (date, "04/04/2026", date(2026, 4, 4)),
        (datetime, "3/25/2026 2:30 PM", datetime(2026, 3, 25, 14, 30)),
        (datetime, "25 Mar 2026 14:30 GMT+3", datetime(2026, 3, 25, 11, 30, tzinfo=UTC)),
        (time, "2:30 pm", time(14, 30)),
        (time, "9:05", time(9, 5)),
        (timedelta, "0 days 01:30:00", timedelta(minutes=90)),
        (Decimal, "1,250.50", Decimal("1250.50")),
        (Decimal, "1.250,50", Decimal("1250.50")),
        (Decimal, 0.1, Decimal("0.1")),
        (Decimal, "(1,250.50)", Decimal("-1250.50")),
        (float, "3.25-", -3.25),
        (float, "12,5", 12.5),
        (int | float, "1 250", 1250),
        (UUID, f" {UUID(int=7)} ", UUID(int=7)),
        (Priority, "very high", Priority.VERY_HIGH),
        (Priority, "Priority.LOW", Priority.LOW),
        (Priority, 2.0, Priority.VERY_HIGH),
        (Literal["en", "de"], " DE", "de"),
        (Literal[1, 2], "2", 2),
        (list[str], '["a", "b"]', ["a", "b"]),
        (list[str], "['a', 'b']", ["a", "b"]),
        (list[str], np.array(["a", "b"]), ["a", "b"]),
        (list[str | None], ["a", np.nan], ["a", None]),
        (list[str], [np.int64(17), 18.0], ["17", "18"]),
        (list[date], ["25/03/2026"], [date(2026, 3, 25)]),
        (dict[str, list[Priority]], '{"a": ["low"]}', {"a": [Priority.LOW]}),
        (tuple[int, date], ["1 250", "2026-03-25"], (1250, date(2026, 3, 25))),
        (pd.Timestamp, "25/03/2026 14:30", pd.Timestamp("2026-03-25 14:30")),
        (
            pd.Timestamp,
            "2026-03-25 00:00:00.000000001",
            pd.Timestamp("2026-03-25") + pd.Timedelta(1, "ns"),
        ),
        (pd.Timestamp | None, date(2026, 3, 25), pd.Timestamp("2026-03-25")),
        (pd.Timedelta, "90 min", pd.Timedelta(minutes=90)),
        (Annotated[float, Field(gt=0)], 2.0**60, 2.0**60),
        (Order, '{"id": "7"}', Order(id=7)),
        (Order, {"id": 7}, Order(id=7)),
        (Point, '{"x": 1}', Point(1)),
        (Sized, '{"size": 1}', {"size": 1}),
        (Annotated[int, Field(gt=0)], "3", 3),
        (NewType("Sku", str), 17.0, "17"),
        (Path, f'"{__file__}"', Path(__file__)),
        (NewPath, "report.pdf", Path("report.pdf")),
        (Path | str, "missing.jpg", "missing.jpg"),
        (Any, "2026-03-25", "2026-03-25"),
        (Iterable[str], ["a"], ["a"]),
        (Greeter, "a", "a"),
        ("Undefined", "a", "a"),
    ],
)
async def test_a_cell_gets_its_declared_type(annotation, cell, expected):
    value = await received(annotation, cell)
    assert (type(value), value) == (type(expected), expected)


@pytest.mark.parametrize(
    ("annotation", "cell", "cause"),
    [
        (date, "03/04/2026", "could be 4 March or 3 April"),
        (date, "3/25/60", "no year of four digits"),
        (date, "March 2026", "lacks its day"),
        (date, "2026-25-03", "is no date"),
        (date, "2026-02-30", "is no date"),
        (date, "2026-03-25 14:30", "has a time of day"),
        (datetime, 46106, "is no date"),
        (datetime, "25 March 2026 14:30 CST", "the zone CST"),
        (time, 0.5, "is a number"),
        (Decimal, "(-3)", "is no Decimal"),
        (timedelta, 90, "has no unit"),
        (Decimal, "1,250", "is no Decimal"),
        (Path, "missing.jpg", "does not exist"),
        (list[Path], '["missing.jpg"]', "does not exist"),
        (Literal["en", "de"], "fr", "'en' or 'de'"),
        (list[str], "a, b", "write it as JSON"),
        (list[str], "['a' 'b']", "not valid JSON"),
        (list[str], """["it's" 'b']""", "not valid JSON"),
        (Order, '{"name": 1}', "id: Field required"),
        (Annotated[int, Field(gt=0)], 0, "greater than 0"),
        (Annotated[int, Field(gt=0)], 2.0**60, "may have lost digits"),
        (NewType("Sku", str), 2.0**60, "may have lost digits"),
        (list[int], [2.0**60], "may have lost digits"),
        (list[date], ["2026-03-25", "soon"], "has 'soon', which is no date"),
        (list[date], [86_400], "is no date"),
        (Sequence[date], np.array(["03/04/2026"]), "could be 4 March or 3 April"),
        (list[str], ["a", None], "has a missing item"),
        (dict[str, Order], {"a": {"name": 1}}, "id: Field required"),
        (pd.Timestamp, "03/04/2026", "could be"),
        (pd.Timestamp, 46106, "is no date"),
        (np.ndarray, [[1], [2, 3]], "different lengths"),
        (np.ndarray, [1, "a"], "mixes text with numbers"),
        (NDArray[np.int64], [1.5], "no int64"),
    ],
)
async def test_a_cell_without_one_meaning_fails_its_row_with_the_cause(annotation, cell, cause):
    error = await received(annotation, cell)
    assert error.startswith(f"JobInputError: 'cell' is {cell!r} in this row") and cause in error


async def test_declaring_a_type_costs_nothing_where_the_request_stays_the_same():
    def reminder(annotation):
        @create_agent
        async def remind(due: annotation, tone: str = "kind"):
            equip_instruction(f"Due {due}")
            return await prompt_agent()

        return remind

    model = cent_model()
    for annotation in (str, datetime):
        out = await map_agent(reminder(annotation), ["2026-03-25 14:30:00"], model=model)
        assert list(out.value) == ["DUE 2026-03-25 14:30:00"]
    assert len(model.calls) == 1


@pytest.mark.parametrize("annotation", [int, int | date])
async def test_a_point_that_may_group_thousands_fails_an_integer(annotation):
    assert "thousands=" in await received(annotation, "2.000")
    assert await received(annotation, "2.0") == 2


@pytest.mark.parametrize("annotation", [Sequence[Path], tuple[Path, ...], set[Path]])
async def test_a_missing_file_in_any_collection_fails_its_row(annotation):
    assert "does not exist" in await received(annotation, ["missing.jpg"])


async def test_the_fields_of_a_typed_dict_get_their_types():
    assert await received(Sized, '{"size": "3"}') == {"size": 3}


@pytest.mark.parametrize("cell", [[[1, 2]], ((1, 2),), "[[1, 2]]", np.array([[1, 2]])])
async def test_a_list_becomes_an_array(cell):
    array = await received(np.ndarray, cell)
    assert isinstance(array, np.ndarray) and array.tolist() == [[1, 2]]


async def test_an_array_gets_its_declared_type_of_item():
    assert (await received(NDArray[np.float32], [0.1, 2])).dtype == np.float32

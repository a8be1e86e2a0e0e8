from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum, IntEnum

import pandas as pd
import pytest
from pydantic import BaseModel

from rejelly_nb import create_agent, map_agent
from tests.jobs.agents import cent_model, sort_ticket, triage

RUN_COLUMNS = [
    *("run_status", "run_error", "run_tool_errors", "run_cost_usd", "run_saved_usd"),
    *("run_tokens", "run_seconds", "run_id"),
]


class Size(Enum):
    SMALL = 1


@dataclass
class Address:
    city: str


class Everything(BaseModel):
    status: str = "open"
    error: int | None = None
    run_id: str = "mine"
    size: Size = Size.SMALL
    price: Decimal = Decimal("1.10")
    ratio: float = 0.5
    huge: int = 2**70
    day: date = date(2024, 2, 1)
    moment: datetime = datetime(2024, 2, 1, tzinfo=UTC)
    tags: list[str] = ["a", "b"]
    mixed: list[int | str] = [1, "a"]
    open_ended: dict[str, int] = {}
    address: Address = Address("Lisbon")
    broken: str = "\ud800"


def returning(*values):
    @create_agent
    async def give(position: int):
        if isinstance(values[position], Exception):
            raise values[position]
        return values[position]

    return map_agent(give, range(len(values)))


async def test_fields_become_typed_columns_before_those_of_the_run():
    out = await map_agent(triage, ["pay!", "box", None], model=cent_model(sort_ticket))
    assert list(out.columns) == ["team", "urgent", *RUN_COLUMNS]
    assert out.team.tolist() == ["billing", "shipping", pd.NA]
    assert out.urgent.tolist() == [True, False, pd.NA]
    assert out.run_cost_usd.tolist() == [0.01, 0.01, 0]
    assert out.run_tokens.tolist() == [1010, 1010, 0]
    assert out.attrs["models"] == ["mock"]


@pytest.mark.parametrize("empty", [[], pd.DataFrame(), pd.DataFrame({"ticket": []})])
async def test_an_empty_frame_gives_the_same_columns_and_dtypes(empty):
    model = cent_model(sort_ticket)
    out, full = [await map_agent(triage, data, model=model) for data in (empty, ["pay"])]
    assert out.empty
    pd.testing.assert_series_equal(out.dtypes, full.dtypes)


async def test_fields_named_like_the_run_columns_lose_nothing():
    row = (await returning(Everything())).iloc[0]
    assert (row["status"], row["answer.run_id"], row["run_status"]) == ("open", "mine", "ok")
    assert (row["size"], row["address.city"], row["tags"]) == ("SMALL", "Lisbon", ["a", "b"])
    assert (row["huge"], row["mixed"], row["price"]) == (str(2**70), '[1,"a"]', Decimal("1.10"))
    assert row["day"] == pd.Timestamp("2024-02-01")


@pytest.mark.parametrize(
    "values",
    [
        (Everything(), ValueError("no"), Everything(error=3, open_ended={"a": 1}, tags=[])),
        (1, "a", None, {"b": 2}, [3]),
        ({"a": 1}, {"b": {"c": []}}),
        ([], []),
        (datetime(1, 1, 1), None),
        (datetime(2024, 2, 1), datetime(2024, 2, 1, tzinfo=UTC)),
        ([2**70], [0.5]),
    ],
)
async def test_any_result_goes_to_parquet_and_csv_as_it_is(values, tmp_path):
    out = await returning(*values)
    out.to_parquet(tmp_path / "out.parquet")
    out.to_csv(tmp_path / "out.csv", index=False)
    for back in pd.read_parquet(tmp_path / "out.parquet"), pd.read_csv(tmp_path / "out.csv"):
        assert list(back.columns) == list(out.columns)
        assert list(back.run_status) == list(out.run_status)


async def test_a_scalar_answer_is_the_value_column_and_whole_numbers_stay_whole():
    out = await returning(2**60 + 1, ValueError("no"))
    assert out.value.tolist() == [2**60 + 1, pd.NA]


async def test_an_answer_that_is_not_data_is_kept_as_the_object_it_is():
    table = pd.DataFrame({"a": [1]})
    assert (await returning(table, table)).value[0] is table


async def test_an_enum_of_numbers_shows_by_its_names_unless_it_is_a_number():
    Stars = IntEnum("Stars", "ONE TWO")

    class Box(BaseModel):
        size: Size

    @create_agent
    async def pack(item: str):
        boxes = [Box(size=Size.SMALL)]
        return {"size": Size.SMALL, "sizes": [Size.SMALL], "boxes": boxes, "stars": Stars.TWO}

    row = (await map_agent(pack, ["tea"])).iloc[0]
    assert row.iloc[:4].tolist() == ["SMALL", '["SMALL"]', '[{"size":"SMALL"}]', 2]

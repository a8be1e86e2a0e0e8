"""Frames as users have them."""

from io import StringIO

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from rejelly_nb import compare, create_agent, estimate, map_agent
from rejelly_nb.errors import JobInputError
from tests.jobs.agents import cent_model, echo


@create_agent
async def describe(order_id: str, count: int, note: str = "none") -> str:
    return f"{order_id!r} {count!r} {note!r}"


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 7, 3]),
        pd.Index(["c", "a", "b"], name="key"),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 1), ("b", 0)], names=["x", "y"]),
        pd.date_range("2024-01-01", periods=3),
    ],
)
async def test_the_result_has_the_same_index_in_the_same_order(index):
    out = await map_agent(echo, pd.DataFrame({"text": [*"xyz"]}, index), model=cent_model())
    pd.testing.assert_index_equal(out.index, index, exact=True)
    assert list(out.value) == [*"XYZ"]


@pytest.mark.parametrize("backend", [None, "numpy_nullable", "pyarrow", "category"])
async def test_every_dtype_gives_the_same_python_arguments(backend):
    csv = StringIO("order_id,count,note\n17,2,fragile\n18,3,\n,4,x\n19,,x\n")
    options = {"dtype_backend": backend} if backend in ("numpy_nullable", "pyarrow") else {}
    frame = pd.read_csv(csv, **options)
    out = await map_agent(describe, frame.astype("category") if backend == "category" else frame)
    assert list(out.value[:2]) == ["'17' 2 'fragile'", "'18' 3 'none'"]
    assert list(out.run_status) == ["ok", "ok", "error", "error"]
    assert "'order_id' is missing" in out.run_error[2]
    assert "'count' is missing" in out.run_error[3]


async def test_a_missing_value_fails_its_row_without_a_call():
    model = cent_model()
    out = await map_agent(echo, ["a", None, np.nan, pd.NA, pd.NaT], model=model)
    assert list(out.run_status) == ["ok", *["error"] * 4]
    assert len(model.calls) == 1


async def test_a_parameter_that_takes_none_gets_it_for_a_missing_value():
    @create_agent
    async def blank(text: str | None):
        return text is None

    assert list((await map_agent(blank, pd.Series(["a", None]))).value) == [False, True]


async def test_a_value_that_is_no_number_or_may_have_lost_digits_is_named():
    frame = pd.DataFrame({"order_id": [1.0, 1e18, 2.0], "count": [" 12 ", "1", "1,234"]})
    out = await map_agent(describe, frame)
    assert out.value[0] == "'1' 12 'none'"
    assert "may have lost digits" in out.run_error[1]
    assert "'1,234'" in out.run_error[2]


@pytest.mark.parametrize("typed", ["1250000", "1,250,000", "1,250,000.00", "１２５００００"])
async def test_a_number_typed_in_a_way_that_has_one_meaning_is_read(typed):
    assert (await map_agent(describe, [("a", typed)])).value[0] == "'a' 1250000 'none'"


async def test_a_cell_that_is_an_iterator_reaches_the_agent_unread():
    @create_agent
    async def add(numbers):
        return sum(numbers)

    assert (await map_agent(add, [(n for n in (1, 2))])).value[0] == 3


@pytest.mark.parametrize("label", ["Order ID", "ORDER_ID", " order-id ", "\ufefforder_id"])
async def test_a_column_matches_whatever_its_case_and_spacing(label):
    out = await map_agent(describe, pd.DataFrame({label: ["a"], "Count": [1]}))
    assert out.value[0] == "'a' 1 'none'"


async def test_columns_and_index_levels_can_be_chosen_by_name():
    frame = pd.DataFrame({"order_id": ["no"], "sku": ["a"], "count": [1]}).set_index("count")
    out = await map_agent(describe, frame, columns={"order_id": "sku"})
    assert list(out.value) == ["'a' 1 'none'"]


async def test_a_column_under_two_header_rows_is_chosen_by_its_tuple():
    frame = pd.DataFrame({("in", "text"): ["a"], ("out", "text"): ["b"]})
    out = await map_agent(echo, frame, columns={"text": ("out", "text")}, model=cent_model())
    assert list(out.value) == ["B"]


@pytest.mark.parametrize(
    "data", [[{"order_id": "a", "count": 1}], [("a", 1)], iter([["a", 1, "none"]])]
)
async def test_dicts_and_tuples_spread_over_the_parameters(data):
    assert list((await map_agent(describe, data)).value) == ["'a' 1 'none'"]


async def test_a_dict_goes_whole_to_a_lone_parameter_that_it_does_not_name():
    @create_agent
    async def size(record: dict):
        return len(record)

    assert list((await map_agent(size, [{"a": 1}, {"a": 1, "b": 2}])).value) == [1, 2]


@pytest.mark.parametrize(
    ("data", "columns", "cause"),
    [
        (pd.DataFrame({"id;text": ["1;a"]}), None, "It has: 'id;text'"),
        (pd.DataFrame({"Text": ["a"], "TEXT": ["b"]}), None, "Several columns"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), None, "Several columns"),
        (pd.DataFrame({"body": ["a"]}), {"body": "text"}, "echo takes: text"),
        (pd.DataFrame({"text": ["a"]}), {"text": "body"}, "no column 'body'"),
        ("tickets.csv", None, "not 'tickets.csv'"),
        ({"text": ["a"]}, None, "must be a DataFrame"),
    ],
)
async def test_data_that_does_not_fit_is_refused_before_anything_is_spent(data, columns, cause):
    model = cent_model()
    with pytest.raises(JobInputError, match=cause):
        await map_agent(echo, data, columns=columns, model=model)
    assert model.calls == []


@pytest.mark.parametrize("option", [{"concurrency": 0}, {"concurrency": 2.5}, {"budget": -1}])
async def test_an_option_out_of_range_is_refused(option):
    with pytest.raises(ValueError, match="must be a"):
        await map_agent(echo, ["a"], **option)


@create_agent
async def translate(text: str, language: str = "en") -> str:
    return f"{text} in {language}"


@create_agent
async def untyped(text, language="en"):
    return f"{text} in {language}"


@pytest.mark.parametrize("agent", [translate, untyped])
@pytest.mark.parametrize(
    "data",
    [
        [("a", "de"), ("b",), None],
        [("a", "de"), "b", np.nan],
        [{"text": "a", "language": "de"}, {"text": "b"}, None],
        list(pd.DataFrame({"language": ["de", None, None], "text": ["a", "b", None]}).itertuples()),
    ],
)
async def test_items_fill_optional_parameters_and_a_missing_one_fails_alone(agent, data):
    out = await map_agent(agent, data)
    assert list(out.value[:2]) == ["a in de", "b in en"]
    assert "'text' is missing" in out.run_error[2]


async def test_a_tuple_goes_whole_to_a_parameter_that_takes_one():
    @create_agent
    async def locate(point: tuple[int, int], unit: str = "km"):
        return sum(point)

    assert (await map_agent(locate, [(1, 2)])).value[0] == 3


@pytest.mark.parametrize(
    ("data", "cause"), [([("a", "de", 1)], "doesn't fit"), ([{"body": "a"}], "no column 'text'")]
)
async def test_an_item_that_does_not_fit_never_becomes_the_text(data, cause):
    with pytest.raises(JobInputError, match=cause):
        await map_agent(translate, data)


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame,
        pl.LazyFrame,
        pa.table,
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(),
    ],
)
async def test_another_librarys_frame_is_taken_with_its_integers_whole(frame):
    out = await map_agent(describe, frame({"order_id": [2**60 + 1, None], "count": [1, 2]}))
    assert out.value[0] == f"'{2**60 + 1}' 1 'none'"
    assert "'order_id' is missing" in out.run_error[1]


@pytest.mark.parametrize("column", [pl.Series, pa.array, lambda cells: pa.chunked_array([cells])])
async def test_another_librarys_column_is_taken(column):
    assert list((await map_agent(translate, column(["a"]))).value) == ["a in en"]


async def test_a_polars_frame_is_estimated_and_scored_and_shares_replies_with_pandas():
    columns, model = {"text": ["a", "b"], "label": ["A", "x"]}, cent_model()
    guess = await estimate(echo, pl.DataFrame(columns), model=model)
    assert guess.cost_usd == pytest.approx(0.02)
    result = await compare(
        echo, pl.DataFrame(columns), model=model, score=lambda row, answer: answer == row.label
    )
    assert list(result.table.score) == [0.5]
    await map_agent(echo, pd.DataFrame(columns), model=model)
    assert len(model.calls) == 2


async def test_a_missing_label_is_passed_over():
    frame = pd.DataFrame([["x", "a"]], columns=pd.Index([pd.NA, "text"], dtype="string"))
    for data in (frame, pd.Series(["a"], name=pd.NA)):
        assert list((await map_agent(translate, data)).value) == ["a in en"]


async def test_answers_line_up_with_their_rows_on_a_repeated_index():
    tickets = pd.concat([pd.DataFrame({"text": [*"ab"]}), pd.DataFrame({"text": [*"cd"]})])
    out = await map_agent(echo, tickets, model=cent_model())
    joined = pd.concat([tickets, out], axis=1)
    assert list(joined.text + joined.value) == ["aA", "bB", "cC", "dD"]

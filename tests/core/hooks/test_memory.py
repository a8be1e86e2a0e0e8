import datetime
import functools

import numpy as np
import pytest

from rejelly_nb import (
    UNSET,
    create_agent,
    equip_memo,
    equip_memory,
    equip_scope,
    equip_trace_attr,
    reborn,
)
from rejelly_nb.testing import calls_tool
from tests.core.support import ask, events, steps


def cyclic():
    value = {"a": []}
    value["a"].append(value)
    return value


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


async def test_memory_lasts_across_reborn_and_not_across_calls():
    @create_agent
    async def counter():
        n, set_n = equip_memory("n", 0)
        set_n(n + 1)
        seen.append(n)
        return reborn() if n < 2 else None

    seen = []
    await counter()
    await counter()
    assert seen == [0, 1, 2, 0, 1, 2]


async def test_a_child_has_its_own_memory():
    @create_agent
    async def nest(initial, deeper):
        value, _ = equip_memory("key", initial)
        return [value, await nest("inner", False)] if deeper else value

    assert await nest("outer", True) == ["outer", "inner"]


async def test_a_write_is_immediate_and_a_read_is_a_copy():
    @create_agent
    async def edit():
        initial, written = [[0]], [[1]]
        value, set_value = equip_memory("key", initial)
        initial[0].append("x")
        value[0].append("y")
        assert equip_memory("key")[0] == [[0]]
        set_value(written)
        written[0].append("z")
        return value, equip_memory("key")[0]

    assert await edit() == ([[0, "y"]], [[1]])


async def test_functional_updates_from_concurrent_tools_are_all_kept(agent, model):
    async def add(n: int):
        _, set_board = equip_memory("group", [])
        await steps(5 - n)
        set_board(lambda group: [*group, n])

    @agent
    async def parent():
        await ask(tools=[add])
        return equip_memory("group")[0]

    model.sequence([calls_tool("add", n=n) for n in range(3)])
    assert await parent() == [2, 1, 0]


async def test_tuples_and_numpy_scalars_become_plain_values():
    @create_agent
    async def keep():
        return equip_memory("key", (np.int64(1), np.float32(0.5), np.bool_(True), np.str_("a")))[0]

    assert [(type(v), v) for v in await keep()] == [
        (int, 1),
        (float, 0.5),
        (bool, True),
        (str, "a"),
    ]


@pytest.mark.parametrize(
    "store",
    [
        lambda value: equip_memory("key", value),
        lambda value: equip_memory("key")[1](value),
        lambda value: equip_memo("key", lambda: value),
        lambda value: equip_memo("key", int, value),
        lambda value: equip_scope(key=value),
        lambda value: equip_trace_attr({"key": value}),
    ],
)
@pytest.mark.parametrize(
    ("value", "fault"),
    [
        ([0, {"f": print}], "[1]['f'] is of type builtin_function"),
        ([datetime.date.min], "[0] is of type date"),
        ([{1}], "[0] is of type set"),
        ([UNSET], "[0] is of type"),
        ([np.random.default_rng()], "[0] is of type Generator"),
        ([float("nan")], "[0] is nan"),
        ({1: 2}, "has the key 1"),
        (cyclic(), "['a'][0] contains itself"),
        (nested(5000), "nested more than 100"),
    ],
)
async def test_what_is_not_json_is_refused_with_its_path(store, value, fault):
    @create_agent
    async def keep():
        return store(value)

    with pytest.raises(TypeError) as caught:
        await keep()
    assert fault in str(caught.value)


async def test_the_trace_shows_how_each_generation_changed_memory():
    @create_agent
    async def count():
        n, set_n = equip_memory("n", 0)
        equip_memory("still", "same")[1]("same")
        set_n(n + 1)
        return None if n else reborn()

    await count()
    assert [event.data["memory"] for event in events("generation:end")] == [
        {"n": {"after": 1}, "still": {"after": "same"}},
        {"n": {"before": 1, "after": 2}},
    ]

import asyncio

import pytest

from rejelly_nb import (
    create_agent,
    equip_memo,
    equip_memory,
    reborn,
)


@pytest.mark.parametrize(
    ("first", "second", "runs"),
    [
        ([{"a": [1], "b": 2}], [{"b": 2, "a": (1,)}], 1),
        ([], [], 1),
        ([{"a": [1]}], [{"a": [2]}], 2),
        ([1], [True], 2),
        ([1], [1, 1], 2),
    ],
)
async def test_a_memo_is_made_again_only_when_deps_differ_by_deep_value(first, second, runs):
    made = []

    async def factory():
        made.append(1)  # and returns None, which is a value too

    @create_agent
    async def twice(deps, again):
        await equip_memo("key", factory, deps)
        return reborn(deps=second, again=False) if again else None

    await twice(first, True)
    assert len(made) == runs


async def test_a_memo_gives_copies_and_is_apart_from_memory_and_other_calls():
    @create_agent
    async def edit(value):
        (await equip_memo("key", lambda: [value])).append("x")
        return await equip_memo("key", list), equip_memory("key", "memory")[0]

    assert [await edit(1), await edit(2)] == [([1], "memory"), ([2], "memory")]


async def test_concurrent_calls_compute_once_and_a_failure_is_not_kept():
    results = iter([1, 2])

    @create_agent
    async def race():
        with pytest.raises(ZeroDivisionError):
            await equip_memo("key", lambda: 1 / 0)
        return await asyncio.gather(
            *(equip_memo("key", lambda: asyncio.sleep(0, next(results))) for _ in range(2))
        )

    assert await race() == [1, 1]

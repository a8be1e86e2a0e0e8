import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rejelly_nb import (
    create_agent,
    equip_budget,
    equip_memory,
    errors,
    get_usage_stats,
    last_run,
    reborn,
    record_tool_usage,
    run_with,
)
from rejelly_nb.testing import MockModel, calls_tool
from tests.core.support import (
    ask,
    asker,
    priced,
)


async def test_own_and_aggregate_are_copies_that_last_across_reborn():
    @create_agent(model=priced())
    async def parent(again):
        await ask()
        if again:
            await asker()
            get_usage_stats().aggregate.items[0].tokens.prompt_tokens = 999
            return reborn(again=False)
        return get_usage_stats()

    stats = await parent(True)
    own, total = stats.own, stats.aggregate
    assert (own.call_count, own.costs) == (2, {"nano_usd": 40_000})
    assert (total.prompt_tokens, total.completion_tokens, total.total_tokens) == (30, 15, 45)
    (item,) = total.items
    assert (item.type, item.provider, item.name, item.tokens.total_tokens) == (
        "model",
        "mock",
        "mock",
        45,
    )


async def test_tool_items_merge_by_name_unit_and_details_and_micro_usd_is_dollars():
    async with run_with() as run:
        for details in ({"q": {"a": 1, "b": 2}}, {"q": {"b": 2, "a": 1}}, None):
            record_tool_usage("search", costs={"micro_usd": 5}, quantity=2, details=details)
        record_tool_usage("search", costs={"credits": 3}, unit="page")
    merged = [(item.type, item.unit, item.quantity) for item in run.usage.items]
    assert merged == [("tool", "call", 4), ("tool", "call", 2), ("tool", "page", 1)]
    assert (run.usage.costs, run.usage.cost_usd) == ({"micro_usd": 15, "credits": 3}, 0.000015)


async def test_a_total_with_an_unknown_part_is_none():
    async with run_with(priced()) as run:
        await asker()
        await asker.fork(model=MockModel("ok", id="other", price=None))()
    assert (run.usage.cost_usd, run.usage.costs) == (None, {"nano_usd": 20_000})


async def test_callbacks_run_from_the_spender_up_each_in_its_own_agent():
    seen = []

    def on_update(update):
        counts = [stats.call_count for stats in (update.delta, update.own, update.aggregate)]
        seen.append((equip_memory("name")[0], *counts))

    @create_agent(model=priced())
    async def node(name):
        equip_memory("name", name)
        equip_budget(on_update)
        await ask()
        if name == "parent":
            await node("child")

    await node("parent")
    assert seen == [("parent", 1, 1, 1), ("child", 1, 1, 1), ("parent", 1, 1, 2)]


async def test_spend_is_booked_everywhere_before_a_callback_ends_the_run_from_a_tool():
    model, seen = priced().sequence(calls_tool("child")), []

    @create_agent
    async def child():
        equip_budget(lambda update: 1 / 0)
        await ask()

    @create_agent(model=model)
    async def parent():
        equip_budget(lambda update: seen.append(update.aggregate.call_count))
        await ask(tools=[child])

    with pytest.raises(ZeroDivisionError):
        await parent()
    assert (seen, last_run().usage.call_count) == ([1, 2], 2)


@pytest.mark.parametrize("cap", [{"max_calls": 2}, {"max_tokens": 45}, {"max_usd": 0.00007}])
async def test_a_cap_covers_children_and_stops_a_request_before_it_leaves(cap):
    model = priced()

    @create_agent(model=model)
    async def spender():
        equip_budget(**cap)
        for _ in range(10):
            await asker()

    with pytest.raises(errors.BudgetExceededError, match="spender"):
        await spender()
    assert len(model.calls) == 2


TREES = st.recursive(
    st.tuples(st.integers(0, 2), st.integers(0, 50), st.just([])),
    lambda trees: st.tuples(st.integers(0, 2), st.integers(0, 50), st.lists(trees, max_size=3)),
    max_leaves=8,
)


def totals(stats):
    return np.array([stats.call_count, stats.total_tokens, stats.costs.get("credits", 0)])


@given(TREES)
def test_an_aggregate_is_own_usage_plus_the_childrens(tree):
    @create_agent(model=priced())
    async def node(prompts, credits, children, done=0):
        if done < prompts:
            await ask()
            return reborn(done=done + 1)
        record_tool_usage("work", costs={"credits": credits})
        below = await asyncio.gather(*(node(*child) for child in children))
        stats = get_usage_stats()
        assert list(totals(stats.own)) == [prompts, prompts * 15, credits]
        assert list(totals(stats.aggregate)) == list(sum(map(totals, below), totals(stats.own)))
        return stats.aggregate

    assert node.run_sync(*tree) == last_run().usage == last_run().trace.usage

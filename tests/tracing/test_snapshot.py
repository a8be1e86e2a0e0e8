import asyncio
import contextlib
import functools
import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rejelly_nb import (
    augment_tool,
    call_tool,
    create_agent,
    equip_budget,
    equip_memory,
    equip_system,
    errors,
    last_run,
    on_stream,
    reborn,
    run_with,
    tool,
)
from rejelly_nb.models import Finish
from rejelly_nb.testing import MockModel, calls_tool, streams
from rejelly_nb.tracing import dump_snapshot, restore_snapshot
from tests.core.support import (
    ask,
    asker,
    events,
    forever,
    priced,
    steps,
)


def dice(**options):
    """A model that never says the same twice."""
    rolls = itertools.count(1)
    return priced(lambda call: str(next(rolls)), **options)


async def record(model, program):
    async with run_with(model) as run:
        value = await program()
    return value, json.loads(json.dumps(restore_snapshot(run)))


async def replay(model, snapshot, program):
    async with run_with(model, snapshot=snapshot):
        return await program()


@create_agent
async def three_rolls():
    return [await asker("Roll.") for _ in range(3)]


async def test_identical_requests_replay_as_their_different_replies_at_no_cost():
    model = dice()
    value, snapshot = await record(model, three_rolls)
    assert await replay(model, snapshot, three_rolls) == value == ["1", "2", "3"]
    usage = last_run().usage
    assert (len(model.calls), usage.call_count, usage.cost_usd, usage.saved_usd) == (
        3,
        0,
        0,
        0.00006,
    )
    assert restore_snapshot(last_run()) == snapshot


async def test_a_run_that_opened_by_itself_replays_from_its_events_too():
    model = dice()
    await three_rolls.fork(model=model)()
    assert await replay(model, restore_snapshot(last_run().events), three_rolls) == ["1", "2", "3"]


async def test_handlers_run_again_with_empty_memory_across_reborn():
    @create_agent
    async def collect():
        rolls, set_rolls = equip_memory("rolls", [])
        set_rolls(rolls := [*rolls, await ask()])
        return rolls if len(rolls) == 3 else reborn()

    model = dice()
    _, snapshot = await record(model, collect)
    assert await replay(model, snapshot, collect) == ["1", "2", "3"]


@pytest.mark.parametrize("change", ["system", "schema", "tools", "model", "settings", None])
async def test_a_changed_request_runs_live(change):
    changed = set()

    @create_agent
    async def roll():
        equip_system("b" if "system" in changed else "a")
        equip_budget(max_tokens=500 + len(changed))  # a new cap is no change
        return str(
            await ask(
                "Roll.", int if "schema" in changed else str, [forever] * ("tools" in changed)
            )
        )

    model = dice()
    _, snapshot = await record(model, roll)
    changed.add(change)
    if change == "model":
        model.id = "other"
    if change == "settings":
        model.settings = {"temperature": 1}
    assert await replay(model, snapshot, roll) == ("2" if change else "1")


async def test_a_cut_reply_is_never_served():
    model = MockModel("whole").sequence(streams("cu", Finish("length")))
    with pytest.raises(errors.OutputTruncatedError):
        await record(model, asker)
    assert await replay(model, restore_snapshot(last_run()), asker) == "whole"


async def test_a_served_reply_is_streamed_too():
    deltas = []

    async def consumer(stream):
        deltas.extend([event.delta async for event in stream if event.type == "text"])

    @create_agent
    async def talk():
        on_stream(consumer)
        await ask()

    _, snapshot = await record(model := dice(), talk)
    await replay(model, snapshot, talk)
    assert deltas == ["1", "1"]


async def twice_with(first, second=None):
    """What the tool `work` told the model: live, and then under a snapshot."""

    def echo(call):
        last = call.messages[-1]
        return last["content"] if last["role"] == "tool" else calls_tool("work")

    fn = first

    @create_agent
    async def worker():
        return await ask(tools=[tool(fn, name="work")])

    value, snapshot = await record(model := MockModel(echo), worker)
    fn = second or first
    return value, await replay(model, snapshot, worker)


async def test_a_tool_result_is_served_as_it_was_and_its_middleware_applies_once():
    runs = []

    async def suffix(ctx, next):
        runs.append(1)
        return await next() + "3"

    assert await twice_with(augment_tool(tool(lambda: "12", name="w"), [suffix])) == ("123", "123")
    assert (runs, events("tool:call:end")[0].data["content"]) == ([1], "123")


def scaled(factor):
    return factor


@pytest.mark.parametrize(
    ("first", "edited"),
    [
        (lambda: 1, lambda: 2),
        (lambda n=1: n, lambda n=2: n),
        (functools.partial(scaled, 1), functools.partial(scaled, 2)),
    ],
)
async def test_an_edited_tool_runs(first, edited):
    assert await twice_with(first, edited) == ("1", "2")


@pytest.mark.parametrize(
    ("effect", "reuse", "second"),
    [
        (int, None, "1"),
        (int, False, "2"),
        (lambda: equip_memory("key"), None, "2"),
        (lambda: equip_memory("key"), True, "1"),
        (lambda: create_agent(steps).run_sync(0), None, "2"),
    ],
)
async def test_a_tool_that_used_hooks_or_agents_runs_again(effect, reuse, second):
    counter = itertools.count(1)

    def work():
        effect()
        return next(counter)

    assert await twice_with(tool(work, reuse=reuse)) == ("1", second)


@pytest.mark.parametrize("kind", ["agent", "turn", "model:call"])
@pytest.mark.parametrize(("anchor", "rolls"), [("after", "124"), ("before", "145")])
async def test_a_snapshot_can_stop_before_or_after_a_span(kind, anchor, rolls):
    await record(model := dice(), three_rolls)
    second = last_run().trace.find(kind)[-2]
    snapshot = restore_snapshot(last_run(), second.id, anchor)
    assert await replay(model, snapshot, three_rolls) == list(rolls)


async def test_a_snapshot_dumped_inside_a_run_has_what_came_before():
    dumps = []

    @create_agent
    async def halfway():
        first = await asker()
        dumps.append(dump_snapshot())
        return first + await asker()

    async with run_with(model := dice()), run_with():
        await halfway()
    assert await replay(model, dumps[0], halfway) == "13"


async def test_an_inner_run_replays_alone_and_as_part_of_the_outer():
    inner_runs = []

    async def program():
        for _ in range(2):
            async with run_with() as inner:
                await asker()
            inner_runs.append(inner)
        return [run.value for run in inner_runs[-2:]]

    _, whole = await record(model := dice(), program)
    second = restore_snapshot(inner_runs[1])
    assert await replay(model, whole, program) == ["1", "2"]
    assert await replay(model, second, asker) == "2"
    async with run_with():
        assert await replay(model, second, asker) == "2"


@pytest.mark.parametrize(
    "snapshot", [{}, "a.json", {"version": 9, "entries": {}}, {"version": 1, "entries": {"k": {}}}]
)
def test_what_is_not_a_snapshot_is_refused(snapshot):
    with pytest.raises(errors.SnapshotError, match="restore_snapshot"):
        run_with(snapshot=snapshot)


async def test_an_unknown_span_is_refused():
    await record(dice(), asker)
    with pytest.raises(errors.SnapshotError, match="no span 'typo'"):
        restore_snapshot(last_run(), "typo")


WAYS = st.sampled_from(["await", "inner run", "tool"])
TREES = st.recursive(
    st.tuples(WAYS, st.integers(0, 2), st.just([])),
    lambda trees: st.tuples(WAYS, st.integers(0, 2), st.lists(trees, max_size=3)),
    max_leaves=8,
)


@given(TREES, st.integers())
def test_a_replay_gives_the_same_value_with_no_model_call_in_any_order(tree, seed):
    timing = random.Random(seed)

    async def start(index, way, reborns, children):
        await steps(timing.randrange(8))
        if way == "tool":
            return await call_tool(node, index=index, reborns=reborns, children=children)
        async with run_with() if way == "inner run" else contextlib.nullcontext():
            return await node(index, reborns, children)

    @create_agent
    async def node(index: int, reborns: int, children: list):
        results, set_results = equip_memory("results", [])
        below = await asyncio.gather(*(start(n, *child) for n, child in enumerate(children)))
        set_results(results := [*results, below, await ask("Roll.")])
        return reborn(reborns=reborns - 1) if reborns else results

    async def both():
        value, snapshot = await record(model := dice(), lambda: start(0, *tree))
        model.calls.clear()
        assert await replay(model, snapshot, lambda: start(0, *tree)) == value
        assert not model.calls

    asyncio.run(both())

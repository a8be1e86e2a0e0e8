import asyncio
import contextlib
import inspect
import sys

import pytest
from pydantic import BaseModel

from rejelly_nb import (
    augment_agent,
    call_tool,
    create_agent,
    equip_budget,
    equip_instruction,
    equip_memory,
    equip_resource,
    equip_scope,
    equip_system,
    equip_tool,
    equip_tool_call_loop_middleware,
    equip_trace_attr,
    errors,
    expect_scope,
    expect_validator,
    get_usage_stats,
    on_stream,
    reborn,
    run_with,
    tool,
)
from rejelly_nb.testing import MockModel, calls_tool
from tests.core.support import (
    ask,
    asker,
    events,
    other_tasks,
    priced,
)


async def test_an_agent_takes_ordinary_parameters_and_keeps_its_signature():
    @create_agent
    async def greet(name: str, /, *more, mark="!", **rest) -> str:
        """Say hello."""
        return f"{name}{more}{mark}{rest}"

    assert await greet("a", 1, x=2) == "a(1,)!{'x': 2}"
    assert (greet.id, greet.__doc__) == ("greet", "Say hello.")
    assert list(inspect.signature(greet).parameters) == ["name", "more", "mark", "rest"]


async def test_reborn_keeps_the_arguments_that_it_does_not_replace():
    seen = []

    @create_agent
    async def count(n, label, **rest):
        seen.append((n, label, rest))
        return [reborn(), reborn(n=1, extra=2), "done"][len(seen) - 1]

    assert await count(0, "x") == "done"
    assert seen == [(0, "x", {}), (0, "x", {}), (1, "x", {"extra": 2})]
    assert [e.data["generation"] for e in events("agent:reborn")] == [2, 3]


async def test_reborn_clears_the_whole_draft(agent, model):
    touched = []

    async def loop(ctx, calls, next):
        touched.append("loop")
        return await next(calls)

    async def consumer(stream):
        touched.extend([event async for event in stream])

    def look():
        return 1

    @agent
    async def twice(first=True):
        if first:
            equip_system("old")
            equip_instruction("old")
            equip_tool(look)
            equip_tool_call_loop_middleware(loop)
            expect_validator(touched.append)
            on_stream(consumer)
            equip_scope(old=1)
            equip_budget(touched.append, max_calls=0)
            equip_trace_attr({"old": 1})
            return reborn(first=False)
        await ask("new")
        return dict(expect_scope())

    model.sequence(calls_tool("look"))
    assert await twice() == {}
    assert touched == []
    assert model.calls[0].messages == ({"role": "user", "content": "new"},)
    assert not model.calls[0].options.tools
    assert events("agent:end")[0].trace.attributes == {}


@pytest.mark.parametrize(("options", "generations"), [({}, 101), ({"max_reborns": 2}, 3)])
async def test_n_reborns_make_one_more_generation(options, generations):
    @create_agent(**options)
    async def restless():
        return reborn()

    with pytest.raises(errors.MaxRebornsExceededError, match="max_reborns"):
        await restless()
    assert len(events("generation:start")) == generations


async def test_limits_are_not_inherited(agent, model):
    @agent(max_retries=0)
    async def parent():
        return await asker(schema=int)

    with pytest.raises(errors.AttemptsExhaustedError):
        await parent()
    assert len(model.calls) == 4


async def test_the_model_is_the_agents_own_or_the_nearest_ancestors_or_the_runs():
    @create_agent
    async def relay(child):
        return await child()

    async with run_with(model=MockModel("run")):
        assert await relay(asker) == "run"
        outer = relay.fork(model=MockModel("outer"))
        assert await outer(lambda: relay(asker)) == "outer"
        assert await outer(lambda: relay.fork(model=MockModel("inner"))(asker)) == "inner"
        assert await outer(asker.fork(model=MockModel("own"))) == "own"


async def test_with_no_model_the_error_shows_how_to_choose_one():
    with pytest.raises(errors.NoModelError, match="REJELLY_MODEL"):
        await asker()


async def test_the_environment_names_the_model_of_last_resort(monkeypatch, model):
    monkeypatch.setenv("REJELLY_MODEL", "house")
    async with run_with(model_registry={"house": model}):
        assert await asker() == "ok"


def test_a_fork_leaves_the_original_alone():
    copy = asker.fork(id="copy", max_retries=0)
    assert (copy.id, copy.config.max_retries, copy.is_copy) == ("copy", 0, True)
    assert (asker.id, asker.config.max_retries, asker.is_copy) == ("asker", 3, False)


async def test_fifty_agents_may_nest_and_no_more():
    async def passing(ctx, next):
        return await next()

    @create_agent
    async def bare(n):
        return 1 if n == 1 else await dive(n - 1) + 1

    dive = augment_agent(bare, [passing])
    assert await dive(50) == 50
    with pytest.raises(errors.MaxDepthExceededError):
        await dive(51)


@pytest.mark.parametrize("way", ["agent", "thread", "inner run"])
async def test_depth_is_counted_through_tools(way):
    model = MockModel(calls_tool("deeper"))

    async def in_a_run():
        async with run_with():
            return await deeper()

    @create_agent(model=model)
    async def deeper():
        fn = {"agent": deeper, "thread": lambda: deeper.run_sync(), "inner run": in_a_run}[way]
        return await ask(tools=[tool(fn, name="deeper")])

    with pytest.raises(errors.MaxDepthExceededError):
        await deeper()
    assert len(model.calls) == 50
    assert not other_tasks()


async def test_middleware_runs_first_outermost_once_per_generation():
    log = []

    def layer(name):
        async def middleware(ctx, next):
            log.append(f"{name}{ctx.generation}")
            ctx.arguments["trail"] += name
            result = await next()
            log.append(f"/{name}")
            return result

        return middleware

    @create_agent
    async def twice(trail, again=True):
        return reborn(again=False) if again else trail

    wrapped = augment_agent(augment_agent(twice, [layer("c")]), [layer("a"), layer("b")])
    assert await wrapped("") == "abc"
    assert " ".join(log) == "a1 b1 c1 /c /b /a a2 b2 c2 /c /b /a"
    assert await twice("") == ""


async def test_middleware_may_equip_and_may_ask_for_reborn(model):
    async def second_opinion(ctx, next):
        equip_system(f"Round {ctx.generation}.")
        answer = await next()
        return reborn(text=f"Check: {answer}") if ctx.generation == 1 else answer

    await augment_agent(asker.fork(model=model), [second_opinion])()
    assert [m["content"] for m in model.calls[1].messages] == ["Round 2.", "Check: ok"]


async def test_a_thousand_concurrent_runs_share_nothing():
    model = priced(lambda call: call.input, delay=0.001)

    @create_agent
    async def child():
        return await ask(str(expect_scope()["n"]))

    @create_agent(model=model)
    async def worker(n):
        seen, set_seen = equip_memory("seen", [])
        equip_scope(n=n)
        own = await equip_resource("own", lambda: [n])
        answer = await child()
        set_seen(lambda latest: [*latest, answer])
        if not seen:
            return reborn()
        return equip_memory("seen")[0], own, get_usage_stats().aggregate.total_tokens

    results = await asyncio.gather(*map(worker, range(1000)))
    assert results == [([str(n)] * 2, [n], 30) for n in range(1000)]
    assert not other_tasks()


@pytest.mark.parametrize("around", [contextlib.nullcontext, run_with])
async def test_a_child_that_exits_in_its_own_task_does_not_stop_the_loop(around):
    @create_agent
    async def quitter():
        sys.exit(3)

    async def helper():
        async with around():
            await quitter()

    @create_agent
    async def parent():
        await asyncio.gather(helper())

    with pytest.raises(errors.AgentExitError, match="3"):
        await parent()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14")
async def test_annotations_may_name_a_class_that_is_defined_later(model):
    async def handler(order: Later) -> Later:  # noqa: F821
        return order.id

    def look(order: Later) -> Undefined:  # noqa: F821
        return order.id

    early = create_agent(handler)

    class Later(BaseModel):
        id: int

    assert await early(Later(id=1)) == 1
    assert await call_tool(look, order={"id": 2}) == 2

import pytest

from rejelly_nb import create_agent, custom_span, equip_trace_attr, reborn, run_with
from tests.core.support import ask, events


def attributes(type):
    return [event.trace.attributes for event in events(type)]


async def test_calls_merge_and_reach_the_ends_of_the_generation_and_the_agent():
    @create_agent
    async def tagged(again):
        if again:
            equip_trace_attr({"first": True})
            return reborn(again=False)
        for attrs in ({"a": 1}, {"b": 2}, {"a": 3}):
            equip_trace_attr(attrs)
        raise ValueError

    with pytest.raises(ValueError):
        await tagged(True)
    assert attributes("generation:end") == [{"first": True}, {"a": 3, "b": 2}]
    assert attributes("agent:end") == [{"a": 3, "b": 2}]
    assert attributes("agent:start") == [{}]


async def test_local_tags_the_current_span_and_root_the_run_whatever_is_reborn():
    @create_agent
    async def child(again):
        if again:
            equip_trace_attr({"label": "nightly"}, target="root")
            with custom_span("step"):
                equip_trace_attr({"rows": 3}, target="local")
            return reborn(again=False)
        return None

    @create_agent
    async def parent():
        await child(True)

    await parent()
    assert attributes("custom:span:end") == [{"rows": 3}]
    assert attributes("runWith:start") + attributes("runWith:end") == [{}, {"label": "nightly"}]
    assert attributes("agent:end") == [{}, {}]


async def test_the_default_target_outside_an_agent_is_a_warning(caplog):
    async with run_with():
        equip_trace_attr({"a": 1})
        equip_trace_attr({"b": 2}, target="local")
    assert 'target="root"' in caplog.text
    assert attributes("runWith:end") == [{"b": 2}]


async def test_the_reserved_prefix_is_skipped_with_a_warning():
    async with run_with():
        equip_trace_attr({"rejelly.x": 1, "mine": 2}, target="root")
    assert attributes("runWith:end") == [{"mine": 2}]
    assert "reserved" in events("sys:log")[0].data["message"]


async def test_usage_carries_the_attributes_in_force_and_the_inner_win(model):
    @create_agent
    async def child():
        equip_trace_attr({"b": "child"})
        await ask()

    @create_agent
    async def parent():
        equip_trace_attr({"a": "parent", "b": "parent"})
        await child()

    async with run_with(model, trace={"attributes": {"a": "run", "c": "run"}}):
        await parent()
    assert events("budget:update")[0].data["attributes"] == {
        "a": "parent",
        "b": "child",
        "c": "run",
    }

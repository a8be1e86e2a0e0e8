import asyncio
import functools

import pytest
from pydantic import BaseModel

from rejelly_nb import (
    UNSET,
    create_agent,
    equip_scope,
    errors,
    expect_scope,
)
from rejelly_nb.testing import calls_tool
from tests.core.support import (
    ask,
    steps,
    tool_replies,
)


class Settings(BaseModel, extra="forbid"):
    user: str
    theme: str | None = "default"


@create_agent
async def reader(schema=None):
    return expect_scope(schema) if schema else dict(expect_scope())


@create_agent
async def layered(layer, child=reader):
    equip_scope(layer)
    return await child()


async def test_later_keys_replace_whole_values():
    inner = functools.partial(layered, {"config": {"b": 2}})
    assert await layered({"config": {"a": 1}, "user": "u"}, inner) == {
        "config": {"b": 2},
        "user": "u",
    }


async def test_an_agent_sees_its_own_layers_and_not_its_childs():
    @create_agent
    async def parent():
        equip_scope({"a": 1, "b": 1}, b=2)
        equip_scope(mapping=3)
        await layered({"a": "child"})
        return dict(expect_scope())

    assert await parent() == {"a": 1, "b": 2, "mapping": 3}


@pytest.mark.parametrize(("value", "theme"), [(UNSET, "default"), (None, None)])
async def test_unset_hides_a_key_and_none_is_a_value(value, theme):
    child = functools.partial(layered, {"theme": value}, lambda: reader(Settings))
    settings = await layered({"user": "u", "theme": "dark", "other": 1}, child)
    assert settings == Settings(user="u", theme=theme)


async def test_a_child_gets_the_scope_of_the_moment_that_it_was_called():
    @create_agent
    async def parent():
        calls = []
        for n in range(2):
            equip_scope(n=n)
            calls.append(reader())
        return await asyncio.gather(*calls)

    assert await parent() == [{"n": 0}, {"n": 1}]


async def test_a_layer_added_in_a_tool_is_that_calls_alone(agent, model):
    async def visit(name: str):
        equip_scope({name: True})
        await steps(2)
        return await reader()

    @agent
    async def parent():
        await ask(tools=[visit])
        return dict(expect_scope())

    model.sequence([calls_tool("visit", name="a"), calls_tool("visit", name="b")])
    assert await parent() == {}
    assert tool_replies(model) == ['{"a":true}', '{"b":true}']


async def test_a_scope_that_does_not_fit_fails_before_any_request(agent, model):
    @agent
    async def needy():
        equip_scope(other=1)
        expect_scope(Settings)
        await ask()

    with pytest.raises(errors.ExpectScopeError, match=r"user: Field required\. It has: other"):
        await needy()
    assert not model.calls


async def test_nothing_that_went_in_or_came_out_can_change_the_scope():
    @create_agent
    async def meddle():
        equip_scope(tags=(tags := ["a"]))
        tags.append("in")
        expect_scope()["tags"].append("mapping")
        expect_scope(dict[str, list])["tags"].append("typed")
        with pytest.raises(TypeError):
            expect_scope()["tags"] = []
        with pytest.raises(KeyError, match="It has: tags"):
            expect_scope()["typo"]
        return expect_scope()["tags"]

    assert await meddle() == ["a"]

import asyncio

import pytest

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    errors,
    expect_validator,
    prompt_agent,
    prompt_chat,
)
from rejelly_nb.policy import (
    create_agent_policy,
    execute_tools,
    execute_turn,
    execute_validated_turn,
    execute_validation,
    parse_reply,
)
from rejelly_nb.testing import MockModel, calls_tool
from tests.core.support import (
    events,
    tool_replies,
)


def look():
    return "seen"


async def carry_out(model, handler, validator=None, **options):
    @create_agent(model=model, **options)
    async def parent():
        equip_system("System.")
        equip_instruction("Task.")
        equip_tool(look)
        if validator:
            expect_validator(validator)
        return await create_agent_policy(handler, id="custom")()

    return await parent()


async def test_a_policy_chooses_tools_and_options_turn_by_turn(model):
    async def look_first(runtime):
        turn = await execute_turn(runtime, tool_choice="look", additional_options={"top_p": 0.5})
        runtime = runtime.extend([turn.message, *await execute_tools(runtime, turn.tool_calls)])
        turn = await execute_turn(runtime, tool_choice="none", schema=int)
        verdict = await execute_validation(runtime, turn.text, schema=int)
        return verdict.data, runtime.used_turn_steps, runtime.max_turn_steps

    assert await carry_out(model.sequence(calls_tool("look"), "7"), look_first) == (7, 2, 10)
    sent = [(call.options.tool_choice, call.options.additional_options) for call in model.calls]
    assert sent == [("look", {"top_p": 0.5}), ("none", {})]
    assert tool_replies(model) == ["seen"]
    assert events("promptAgent:start")[0].data["policy"] == "custom"


def test_the_presets_have_no_tool_choice():
    for preset in (prompt_agent, prompt_chat):
        with pytest.raises(TypeError):
            preset(tool_choice="required")


async def test_an_unknown_tool_choice_is_refused_before_a_request(model):
    with pytest.raises(ValueError, match="'look'"):
        await carry_out(model, lambda runtime: execute_turn(runtime, tool_choice="typo"))
    assert not model.calls


async def test_the_draft_is_frozen_and_a_fork_replaces_parts_of_it(model):
    other = MockModel("other")

    async def forking(runtime):
        runtime.messages[0]["content"] = "Lost."
        await execute_turn(runtime.fork(messages=["Alone."], tools=[], model=other))
        await execute_turn(runtime)

    await carry_out(model, forking)
    assert (other.calls[0].input, other.calls[0].options.tools) == ("Alone.", [])
    assert [message["content"] for message in model.calls[0].messages] == ["System.", "Task."]


async def test_concurrent_forks_share_one_turn_budget():
    async def fan_out(runtime):
        turns = (execute_turn(runtime.fork()) for _ in range(5))
        return await asyncio.gather(*turns, return_exceptions=True)

    model = MockModel("ok", delay=0.001)
    outcomes = await carry_out(model, fan_out, max_turn_steps=3)
    assert [type(outcome) for outcome in outcomes[3:]] == [errors.TurnBudgetExceededError] * 2
    assert len(model.calls) == 3


async def test_a_runtime_is_no_use_after_its_policy_or_in_another_agent(agent, model):
    @create_agent
    async def borrower(runtime):
        await execute_turn(runtime)

    @create_agent_policy
    async def leak(runtime):
        return runtime

    @agent
    async def keeper():
        await execute_turn(await leak())

    with pytest.raises(errors.InvalidPromptRuntimeError, match="another agent"):
        await carry_out(model, borrower)
    with pytest.raises(errors.InvalidPromptRuntimeError, match="had ended"):
        await keeper()


async def test_a_policy_that_skips_the_validators_gets_a_warning(model, caplog):
    await carry_out(model, execute_validated_turn, validator=bool)
    assert not caplog.text
    await carry_out(model, execute_turn, validator=bool)
    assert "skipped the validators" in caplog.text


async def test_a_side_turn_is_parsed_without_the_agents_validators(model, agent):
    @create_agent_policy
    async def plan_first(runtime):
        plan = parse_reply((await execute_turn(runtime, schema=list[str])).text, list[str])
        return plan.data, (await execute_validated_turn(runtime, schema=int)).data

    @agent
    async def solve():
        equip_instruction("Go.")
        expect_validator(lambda number: number > 0)
        return await plan_first()

    model.sequence('First: ["add"]', 3)
    assert await solve() == (["add"], 3)

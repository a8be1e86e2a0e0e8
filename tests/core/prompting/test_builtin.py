import dataclasses
import datetime
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

from rejelly_nb import (
    call_tool,
    equip_budget,
    equip_instruction,
    equip_memo,
    equip_memory,
    equip_resource,
    equip_scope,
    equip_system,
    equip_tool,
    equip_tool_call_loop_middleware,
    equip_trace_attr,
    errors,
    expect_validator,
    on_stream,
    prompt_chat,
    record_tool_usage,
    tool,
)
from rejelly_nb.testing import MockModel, calls_tool
from tests.core.support import ask, asker, events, tool_replies


class Triage(BaseModel):
    team: Literal["billing", "shipping"]
    urgent: bool = False


class Tree(BaseModel):
    children: list["Tree"]


@dataclasses.dataclass
class Day:
    date: datetime.date


def look():
    return "seen"


async def test_systems_then_instructions_then_chat_each_joined_in_order(agent, model):
    @agent
    async def talk():
        equip_instruction("i1")
        equip_system("s1")
        equip_instruction("i2")
        equip_system("s2")
        await prompt_chat("hello")

    await talk()
    sent = [(message["role"], message["content"]) for message in model.calls[0].messages]
    assert sent == [("system", "s1\n\ns2"), ("user", "i1\n\ni2"), ("user", "hello")]


@pytest.mark.parametrize(
    ("schema", "reply", "value"),
    [
        (None, '{"a": 1}', '{"a": 1}'),
        (str, "text", "text"),
        (Triage, '{"team": "billing"}', Triage(team="billing")),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
        (Day, '{"date": "2020-01-02"}', Day(datetime.date(2020, 1, 2))),
        (list[int], "[1, 2]", [1, 2]),
        (list[Triage], '{"value": [{"team": "billing"}]}', [Triage(team="billing")]),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (Triage | None, '{"value": null}', None),
        (Literal["yes", "no"], "yes", "yes"),
        (int, "42", 42),
        (bool, '{"value": false}', False),
    ],
)
async def test_the_answer_may_be_of_any_type_that_pydantic_knows(schema, reply, value):
    model = MockModel(reply)
    assert await asker.fork(model=model)(schema=schema) == value
    sent = model.calls[0].options.schema
    assert sent is None if schema in (None, str) else sent["type"] == "object"


async def test_a_generation_prompts_once(agent):
    @agent
    async def greedy():
        await ask()
        await prompt_chat("again")

    with pytest.raises(errors.PromptAgentAlreadyCalledError, match="reborn"):
        await greedy()


async def loop(ctx, calls, next):
    return await next(calls)


@pytest.mark.parametrize("in_tool", [False, True])
@pytest.mark.parametrize(
    ("hook", "argument"),
    [
        (equip_system, "x"),
        (equip_instruction, "x"),
        (equip_tool, look),
        (equip_tool_call_loop_middleware, loop),
        (equip_budget, print),
        (expect_validator, print),
        (on_stream, print),
    ],
)
async def test_draft_hooks_fail_after_the_prompt_and_in_tools(agent, hook, argument, in_tool):
    @agent
    async def late():
        if in_tool:
            await call_tool(tool(lambda: hook(argument), name="t"))
        else:
            await ask()
            hook(argument)

    with pytest.raises(errors.AfterPromptAgentError, match=hook.__name__):
        await late()


async def test_the_other_hooks_stay_legal_after_the_prompt_and_in_tools(agent, model):
    async def use_all():
        equip_scope(a=1)
        equip_trace_attr({"a": 1})
        record_tool_usage("x")
        kept = equip_memory("m", 1)[0], await equip_memo("m", int), await equip_resource("r", str)
        return [*kept, await asker()]

    @agent
    async def parent():
        await ask(tools=[use_all])
        assert tool_replies(model) == ['[1,0,"","ok"]']
        return await use_all()

    model.sequence(calls_tool("use_all"))
    assert await parent() == [1, 0, "", "ok"]


async def test_chat_returns_the_data_and_only_the_new_messages(agent, model):
    @agent
    async def talk(history):
        equip_tool(look)
        return await prompt_chat(history, schema=int)

    history = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, "c"]
    model.sequence(calls_tool("look"), "hm", "7", "8", "9")
    result = await talk(history)
    assert result.data == 7
    roles = [message["role"] for message in result.delta]
    assert roles == ["assistant", "tool", "assistant", "user", "assistant"]
    result.delta[-1]["content"] = "edited"
    assert events("turn:end")[-1].data["message"]["content"] == "7"
    assert (await talk([*history, *result.delta, "more"])).data == 8
    assert (await talk({"role": "user", "content": "one message"})).data == 9


CALL = {"role": "assistant", "tool_calls": [{"id": "c1", "name": "look", "arguments": "{}"}]}
REPLY = {"role": "tool", "tool_call_id": "c1", "content": "x"}


@pytest.mark.parametrize(
    "history", [[CALL], [CALL, "next"], [REPLY], [CALL, REPLY, REPLY], [{"text": "x"}], [], 5]
)
async def test_a_malformed_history_fails_before_any_request(agent, model, history):
    @agent
    async def talk():
        await prompt_chat(history)

    with pytest.raises(errors.InvalidMessageHistoryError):
        await talk()
    assert not model.calls


async def test_all_validators_run_after_the_schema_and_one_message_lists_the_faults(agent, model):
    seen = []

    async def is_even(n):
        return n % 2 == 0 or "Make it even."

    @agent
    async def pick():
        expect_validator(seen.append)
        expect_validator(is_even)
        expect_validator(lambda n: np.int64(n) > 5)
        return await ask(schema=int)

    model.sequence("no idea", "3", "8")
    assert await pick() == 8
    assert seen == [3, 8]
    reply, faults = model.calls[2].messages[-2:]
    assert (reply["content"], faults["role"]) == ("3", "user")
    assert "- Make it even.\n- The answer was rejected." in faults["content"]


@pytest.mark.parametrize(
    ("validator", "error"), [(lambda _: 1 / 0, ZeroDivisionError), (list, errors.HookError)]
)
async def test_a_broken_validator_ends_the_run(agent, model, validator, error):
    @agent
    async def checked():
        expect_validator(validator)
        await ask()

    with pytest.raises(error):
        await checked()
    assert len(model.calls) == 1


@pytest.mark.parametrize(
    ("reply", "kind", "data", "issue"),
    [
        ("nothing", "parse", None, "JSON"),
        ('{"team": "x"}', "schema", {"team": "x"}, "team: "),
        ('{"team": "billing"}', "validator", Triage(team="billing"), "Never."),
    ],
)
async def test_four_failed_attempts_are_the_end(agent, model, reply, kind, data, issue):
    @agent
    async def hopeless():
        expect_validator(lambda _: "Never.")
        await ask(schema=Triage)

    model.default = reply
    with pytest.raises(errors.AttemptsExhaustedError) as caught:
        await hopeless()
    error = caught.value
    assert (error.attempts, error.last_failure_type, len(model.calls)) == (4, kind, 4)
    assert (error.last_data, error.last_raw_text) == (data, reply)
    assert issue in error.issues[0]


async def test_tools_asked_for_on_the_last_step_do_not_run():
    model = MockModel(calls_tool("look"))
    with pytest.raises(errors.ToolLoopExceededError, match="max_turn_steps"):
        await asker.fork(model=model)(tools=[look])
    assert (len(model.calls), len(events("tool:call:start"))) == (10, 9)

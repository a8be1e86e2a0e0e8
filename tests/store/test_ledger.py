import asyncio

import pytest

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_tool,
    expect_validator,
    last_run,
    map_agent,
    prompt_agent,
    record_tool_usage,
    run_with,
    usage_frame,
)
from rejelly_nb.errors import ModelError
from rejelly_nb.policy import create_agent_policy, execute_turn, execute_validation
from rejelly_nb.store.spool import BATCH
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import load_run
from tests.jobs.agents import cent_model, echo
from tests.support.stores import FORMAT_1


def look(text: str):
    record_tool_usage("look")


@create_agent
async def picky(text: str) -> str:
    equip_tool(look)
    expect_validator(lambda answer: answer == "good")
    equip_instruction(text)
    return await prompt_agent()


async def test_each_call_has_its_outcome_in_the_process_the_store_and_the_trace():
    broken = ModelError("down", retries=1, retry_after=0)
    model = cent_model().sequence(broken, calls_tool("look", text=""), "bad", "good")
    out = await map_agent(picky, ["a"], model=model)
    for usage in usage_frame(out), usage_frame(history=True), usage_frame(load_run(out.run_id[0])):
        assert list(usage.outcome.fillna("")) == ["failed", "tool_turn", "", "rejected", "accepted"]
        assert set(usage.job) == {f"map_agent(picky) {last_run().id[:8]}"}


async def test_an_answer_is_rejected_even_after_its_record_has_left_memory():
    def slow_check(answer):
        for _ in range(BATCH):
            record_tool_usage("check")
        return answer == "good"

    @create_agent(model=MockModel().sequence("bad", "good"))
    async def checked():
        expect_validator(slow_check)
        equip_instruction("Go.")
        return await prompt_agent()

    await checked()
    mine = usage_frame().query(f"run_id == '{last_run().id}'")
    assert list(mine.outcome.dropna()) == ["rejected", "accepted"]


@pytest.mark.parametrize("replies", [["bad", "not bad"], ["not bad", "bad"]])
async def test_of_several_answers_the_one_that_was_judged_is_rejected(replies):
    @create_agent_policy
    async def best_of_two(runtime):
        for turn in await asyncio.gather(execute_turn(runtime), execute_turn(runtime)):
            await execute_validation(runtime, turn.text)

    @create_agent(model=MockModel().sequence(*replies))
    async def sampler():
        expect_validator(lambda answer: answer != "bad")
        equip_instruction("Go.")
        await best_of_two()

    await sampler()
    outcomes = dict(zip(replies, usage_frame(last_run()).outcome, strict=True))
    assert outcomes == {"bad": "rejected", "not bad": "accepted"}


async def test_the_prompt_version_changes_with_the_code_and_not_with_the_arguments():
    async with run_with(model=MockModel("good")) as run:
        await echo("a"), await echo("b"), await picky.fork(id="echo")("a")
    first, second, edited = usage_frame(run).prompt_version
    assert first == second != edited


def test_a_trace_file_from_before_these_columns_still_gives_a_frame():
    usage = usage_frame(load_run(FORMAT_1 / "run.jsonl"))
    assert usage[["notebook", "job", "prompt_version", "outcome"]].isna().all(axis=None)
    assert list(usage.cost_usd) == [0.0002]

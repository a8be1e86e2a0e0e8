"""Each piece of advice is followed, and must save about what the report said."""

import asyncio
from typing import Literal

import pandas as pd
import pytest

from rejelly_nb import (
    cost_report,
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    expect_validator,
    map_agent,
    prompt_agent,
    reprice,
    run_with,
    usage_frame,
)
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel, calls_tool, streams
from tests.jobs.agents import cent_model, echo, texts
from tests.support.caching import APIS, CachingProvider, caching_model, long_text
from tests.support.openai_server import Say, server  # noqa: F401

PRICE = Price(1, 5, cache_read=0.1, cache_write=1.25)
RULES = long_text(3_000)


def found_in(source):
    return dict(cost_report(source).savings[["cause", "usd"]].values)


def check(cause, before, after, within=0.01):
    saved = cost_report(before).cost_usd - cost_report(after).cost_usd
    assert saved > 0
    assert found_in(before)[cause] == pytest.approx(saved, rel=within)
    assert cause not in found_in(after)


async def test_raising_max_tokens_saves_the_failed_attempts(server):  # noqa: F811
    server.default = lambda request: Say(
        "word " * (80 if "3" in str(request.body["messages"]) else 5)
    )
    cut = await map_agent(echo, texts(6), model=server.model(price=PRICE, max_tokens=50))
    assert cut.run_status.eq("error").sum() == 1
    roomy = server.model(price=PRICE, max_tokens=500)
    finished = await map_agent(echo, texts(6), model=roomy)
    from_the_start = await map_agent(echo, texts(6), model=roomy, reuse=False)
    check("failed attempts", usage_frame(pd.concat([cut, finished])), from_the_start)


async def test_putting_a_validators_rule_in_the_type_saves_the_rejected_answers():
    def guess(call):
        knows = call.options.schema or len(call.messages) > 1
        return {"value": "yes"} if call.options.schema else "yes" if knows else "maybe"

    @create_agent(model=cent_model(guess))
    async def validated(text):
        expect_validator(lambda answer: answer in ("yes", "no"))
        equip_instruction(text)
        return await prompt_agent()

    @create_agent(model=cent_model(guess))
    async def typed(text):
        equip_instruction(text)
        return await prompt_agent(Literal["yes", "no"])

    check(
        "rejected answers", await map_agent(validated, texts(5)), await map_agent(typed, texts(5))
    )


async def test_dropping_duplicate_rows_saves_the_identical_requests():
    rows = pd.Series(["a", "b", "a", "c", "a", "b"])
    before = await map_agent(echo, rows, model=cent_model(), reuse=False)
    after = await map_agent(echo, rows.drop_duplicates(), model=cent_model(), reuse=False)
    check("identical requests", before, after)


async def test_the_same_prompt_under_other_settings_is_no_identical_request(server):  # noqa: F811
    server.default = Say("OK")
    async with run_with() as run:
        for temperature in (0, 1):
            await echo.fork(model=server.model(price=PRICE, temperature=temperature))("a")
    assert found_in(run) == {}


def agent_with(template, system=""):
    @create_agent
    async def clerk(text):
        if system:
            equip_system(system)
        equip_instruction(template.format(text=text))
        return await prompt_agent()

    return clerk


@pytest.mark.parametrize("api", APIS)
async def test_putting_what_changes_last_saves_the_uncached_prefix(server, api):  # noqa: F811
    server.default = CachingProvider()
    model, rows = caching_model(server, api), texts(40)
    before = await map_agent(agent_with("{text}\n" + RULES), rows, model=model)
    after = await map_agent(agent_with(RULES + "{text}"), rows, model=model)
    check("uncached prefix", before, after, within=0.05)


@pytest.mark.parametrize("api", ["messages", "responses"])
async def test_letting_us_mark_prompts_saves_the_uncached_prefix(server, api):  # noqa: F811
    server.default, runs = CachingProvider(seconds_to_begin=0), []
    for marks, rules in (False, RULES), (True, long_text(3_000, "refunds")):
        async with run_with(model=caching_model(server, api, prompt_cache=marks)) as run:
            for text in texts(30):
                await agent_with("{text}", rules)(text)
        runs.append(run)
    check("uncached prefix", *runs, within=0.05)


def read_manual():
    return long_text(5_000)


def step():
    return "Done."


def scripted(*tools):
    def reply(call):
        turn = sum(message["role"] == "assistant" for message in call.messages)
        return calls_tool(tools[turn]) if turn < len(tools) else "In short: be kind."

    return reply


def worker_with(first, price):
    @create_agent(model=MockModel(scripted(first.__name__, *["step"] * 4), price=price))
    async def worker(text):
        equip_tool(first)
        equip_tool(step)
        equip_instruction(text)
        return await prompt_agent()

    return worker


async def test_a_sub_agent_that_reads_a_long_result_saves_sending_it_again():
    @create_agent(model=MockModel(scripted("read_manual"), price=PRICE))
    async def reader():
        equip_tool(read_manual)
        equip_instruction("Sum up the manual.")
        return await prompt_agent()

    before = await map_agent(worker_with(read_manual, PRICE), texts(3))
    after = await map_agent(worker_with(reader, PRICE), texts(3))
    check("tool results sent again", before, after, within=0.05)
    assert list(found_in(before)) == ["tool results sent again"]


async def test_turning_reasoning_off_saves_what_it_cost():
    def model(reasoning):
        usage = Usage(200, 20 + reasoning, reasoning_tokens=reasoning)
        return MockModel("OK", usage=usage, price=PRICE)

    before = await map_agent(echo, texts(3), model=model(900))
    check("reasoning", before, await map_agent(echo, texts(3), model=model(0)))
    assert found_in(reprice(before, Price(1, 50))) == {"reasoning": pytest.approx(3 * 900 * 50e-6)}


@pytest.mark.parametrize(
    ("provider", "tier", "usd"),
    [
        ("openai", "default", 0.02),
        ("anthropic", None, 0.02),
        ("openai", "batch", 0),
        ("groq", None, 0),
    ],
)
async def test_only_full_price_jobs_of_providers_with_batches_could_be_batches(provider, tier, usd):
    model = MockModel("OK", usage=Usage(1000, 0, tier=tier), price=Price(10, 0))
    model.provider = provider
    async with run_with(model=model) as run:
        await echo("alone")
        await map_agent(echo, texts(4))
    savings = cost_report(run).savings
    assert savings.usd.sum() == usd
    assert savings.advice.str.contains("batch=True").all()


async def test_no_dollar_counts_twice_and_all_the_advice_together_saves_the_sum():
    def model(wasteful):
        def reply(call):
            text = "no" if wasteful and len(call.messages) == 2 else "yes"
            thought = 400 * wasteful
            read = 0 if wasteful or call.input == "row 0" else 3_000
            tier = None if wasteful else "batch"
            return streams(text, Usage(3_010, 5 + thought, read, 0, thought, tier=tier))

        made = MockModel(reply, price=PRICE if wasteful else Price(0.5, 2.5, 0.05))
        made.provider = "openai"
        return made

    @create_agent
    async def clerk(text):
        equip_system(RULES)
        expect_validator(lambda answer: answer == "yes")
        equip_instruction(text)
        return await prompt_agent()

    before = await map_agent(clerk, texts(30) * 2, model=model(True), concurrency=1)
    after = await map_agent(clerk, texts(30), model=model(False), concurrency=1)
    report, found = cost_report(before), found_in(before)
    assert len(found) == 5
    assert report.savings.usd.is_monotonic_decreasing
    assert report.cost_usd - sum(found.values()) == pytest.approx(
        cost_report(after).cost_usd, rel=0.15
    )


async def test_a_call_that_the_user_stopped_is_no_saving():
    model = MockModel(streams("a", "b"), chunk_delay=60, price=PRICE)
    async with run_with(model=model) as run:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(echo("a"), 0.05)
    assert cost_report(run).cost_usd > 0
    assert found_in(run) == {}

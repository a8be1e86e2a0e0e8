import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rejelly_nb import create_agent, equip_budget, record_tool_usage, run_with
from rejelly_nb.core.budget.account import Account, Cap
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.errors import (
    BudgetExceededError,
    ModelConfigError,
    OutputTruncatedError,
    UnpricedModelError,
)
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel
from tests.models.helpers import answer, ask, chat, deltas, rows, until
from tests.support.openai_server import Fail, Say

PER_TOKEN = Price(input=0, output=1_000_000)  # a dollar a word


def words(count):
    return " ".join(["word"] * count)


async def outcomes(calls):
    results = await asyncio.gather(*calls, return_exceptions=True)
    answers = [result for result in results if not isinstance(result, BaseException)]
    assert all(isinstance(r, BudgetExceededError) for r in results if isinstance(r, BaseException))
    return answers


@create_agent
async def capped(work, **cap):
    equip_budget(**cap)
    return await work()


@pytest.mark.parametrize("max_tokens", [None, 100])
async def test_200_concurrent_calls_use_nearly_all_of_a_cap_and_no_more(server, api, max_tokens):
    server.default = Say(words(40), delay=0.001)
    model = server.model(api=api, price=Price(1, 4), max_tokens=max_tokens)
    async with run_with(model=model, budget=0.02) as run:
        answers = await outcomes(chat() for _ in range(200))
    assert 0.018 <= run.usage.cost_usd <= 0.02
    assert {result.data for result in answers} == {words(40)}
    assert len(rows(run)) == len(server.requests)


async def test_calls_run_together_while_the_cap_has_room_and_wait_when_it_has_none(server):
    server.default = Say("OK", delay=0.2)
    async with run_with(model=server.model(price=PER_TOKEN, max_tokens=100), budget=450):
        assert len(await outcomes(chat() for _ in range(8))) == 8
    assert server.most_active == 4


async def test_1000_calls_at_a_tiny_price_add_up_exactly():
    model = MockModel("OK", usage=Usage(1, 1), price=Price(0.1, 0.2))
    async with run_with(model=model) as run:
        for _ in range(1_000):
            await chat()
    assert run.usage.cost_usd == 0.0003


async def test_an_unpriced_model_is_refused_under_a_dollar_cap_before_it_is_sent(server):
    with pytest.raises(UnpricedModelError, match=r"Check its name.*price=Price\("):
        await ask(server.model(), budget=5)
    assert not server.requests


async def test_a_free_model_is_not_bounded_even_by_a_cap_of_zero(server):
    assert await answer(server.model(provider="ollama"), budget=0) == "OK"
    assert server.requests[0].limit is None


async def test_a_reply_cut_by_our_bound_is_asked_again_with_a_higher_one(server):
    server.script(*["OK"] * 20, words(17_000), words(17_000))
    async with run_with(model=server.model(price=Price(1, 1)), budget=1) as run:
        for _ in range(21):
            result = await chat()
    assert result.data == words(17_000)
    assert [request.limit for request in server.requests[-2:]] == [8_192, 128_000]
    assert [row["completion_tokens"] for row in rows(run)[-2:]] == [8_192, 17_000]


async def test_it_is_not_paid_for_twice_when_the_model_can_write_no_more(server):
    server.script("OK", words(9_000), Fail(400, "max_tokens is too large: 131072. At most 8192."))
    model = server.model(price=Price(1, 1))
    await ask(model, budget=1)
    with pytest.raises(OutputTruncatedError, match="own token limit"):
        await ask(model, budget=1)
    assert len(server.requests) == 3


async def test_without_money_for_that_the_cap_ends_the_run(server, api):
    server.default = words(100)
    with pytest.raises(BudgetExceededError, match=r"cap of \$50.00 .* \$50.00 spent") as caught:
        await ask(server.model(api=api, price=PER_TOKEN), budget=50)
    assert (caught.value.kind, caught.value.limit, len(server.requests)) == ("usd", 50, 1)


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 9, "completion_tokens": 3}])
async def test_a_reply_cut_by_something_else_is_not_asked_again(server, usage):
    server.default = deltas("Half", finish="length", usage=usage)
    with pytest.raises(OutputTruncatedError, match="own token limit"):
        await ask(server.model(price=Price(1, 1)), budget=1)
    assert len(server.requests) == 1


async def test_a_cap_on_tokens_holds_for_an_unpriced_model(server):
    server.default = words(40)
    async with run_with(model=server.model()) as run:
        await capped(lambda: outcomes(chat() for _ in range(100)), max_tokens=2_000)
    assert 1_800 <= run.usage.total_tokens <= 2_000


async def test_a_cap_on_calls_counts_failed_attempts(server):
    server.script(Fail(500))
    async with run_with(model=server.model()):
        answers = await capped(lambda: outcomes(chat() for _ in range(20)), max_calls=5)
    assert (len(answers), len(server.requests)) == (4, 5)


@pytest.mark.parametrize("inside", ["a tool", "an agent offered as a tool"])
async def test_a_cap_reached_further_down_stops_the_parent(server, inside):
    async def research() -> str:
        return (await capped(chat, max_calls=0)).data

    server.script(Say(calls=[("research", {})]))
    with pytest.raises(BudgetExceededError):
        async with run_with(model=server.model()) as run:
            await chat(tools=[research if inside == "a tool" else create_agent(research)])
    assert (run.status, len(server.requests)) == ("over_budget", 1)


async def test_what_tools_spend_counts_against_the_cap(server):
    def search():
        record_tool_usage("search", costs={"micro_usd": 1_000_000})

    server.script(Say(calls=[("search", {})]))
    with pytest.raises(BudgetExceededError):
        await ask(server.model(price=Price(1, 1)), tools=[search], budget=1)
    assert len(server.requests) == 1


async def test_cancelled_calls_give_back_what_they_held(server):
    server.script(Say(delay=30))
    async with run_with(model=server.model(price=PER_TOKEN, max_tokens=60), budget=100) as run:
        sent = asyncio.create_task(chat())
        await until(lambda: server.active)
        waiting, last = [asyncio.create_task(chat()) for _ in range(2)]
        await until(lambda: sum(event.type == "turn:start" for event in run.events) == 3)
        waiting.cancel()
        sent.cancel()
        assert (await last).data == "OK"
    assert len(server.requests) == 2


async def test_rejected_answers_are_booked(server):
    server.script(Say("no", usage=(5, 1)), Say({"value": 1}, usage=(9, 2)))
    run = await ask(server.model(price=PER_TOKEN), schema=int)
    assert [row["costs"]["nano_usd"] for row in rows(run)] == [10**9, 2 * 10**9]


@pytest.mark.parametrize("costs", [{"usd": 1}, {"nano_usd": 0.5}, {"nano_usd": -1}, 0.25])
async def test_costs_that_a_cap_could_not_count_are_refused(costs):
    model = MockModel("OK")
    model.calculate_cost = lambda usage: costs
    with pytest.raises(ModelConfigError, match="whole numbers per unit"):
        await ask(model)


groups = st.lists(
    st.tuples(st.integers(0, 400), st.lists(st.integers(1, 90), max_size=6)), min_size=1, max_size=4
)


@given(st.integers(0, 900), groups, st.sampled_from([None, 100]))
async def test_nested_caps_all_hold_and_never_deadlock(outer, groups, max_tokens):
    async def reply(call):
        for _ in range(int(call.input) % 4):
            await asyncio.sleep(0)
        return "abcd" * int(call.input)

    async def group(cap, sizes):
        async with run_with(budget=cap) as inner:
            answers = await outcomes(chat(str(size)) for size in sizes)
        assert inner.usage.cost_usd <= cap
        assert all(len(result.data) // 4 in sizes for result in answers)
        return inner.usage.cost_usd

    model = MockModel(reply, price=PER_TOKEN)
    model.max_tokens = max_tokens
    async with asyncio.timeout(20), run_with(model=model, budget=outer) as run:
        spent = await asyncio.gather(*(group(*spec) for spec in groups))
    assert sum(spent) == run.usage.cost_usd <= outer


def claim_of_80_tokens():
    return Claim({}, 0, 80, 80, lambda tokens: None)


async def test_room_freed_on_one_thread_wakes_a_call_on_another():
    account = Account("the kernel", cap=Cap.of(tokens=100))
    first = await account.admit(claim_of_80_tokens())
    second = asyncio.create_task(account.admit(claim_of_80_tokens()))
    await asyncio.sleep(0)
    assert account.waiting
    threading.Timer(0.01, first.release).start()
    await asyncio.wait_for(second, 10)
    assert not account.waiting


async def test_a_call_that_is_cancelled_just_as_it_is_admitted_holds_nothing():
    account = Account("the kernel", cap=Cap.of(tokens=100))
    first = await account.admit(claim_of_80_tokens())
    second = asyncio.create_task(account.admit(claim_of_80_tokens()))
    await asyncio.sleep(0)
    first.release()
    second.cancel()
    assert await asyncio.wait_for(account.admit(claim_of_80_tokens()), 10)

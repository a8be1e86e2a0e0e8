"""Capped jobs, judged by the bill that the provider keeps."""

import asyncio
import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rejelly_nb import estimate, map_agent, usage_frame
from rejelly_nb.models import OpenAIModel
from rejelly_nb.store.store import open_store
from tests.jobs.agents import echo, texts, with_tool
from tests.support.billing import PRICE, Provider, order
from tests.support.openai_server import OpenAIServer, Say, server  # noqa: F401

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "rejelly_nb.jobs.map", "rejelly_nb.models.http.client"])
FINISHED, UNFINISHED = 0, 3


@pytest.fixture
def provider(server):  # noqa: F811
    server.default = provider = Provider()
    provider.url, provider.model = server.url, server.model(price=PRICE)
    return provider


def cost_of(orders):
    uncapped = Provider()
    for each in orders:
        uncapped.write(each, None)
    return uncapped.usd


def run_job(home, url, orders, options):
    os.environ["REJELLY_HOME"] = home
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = OpenAIModel("m", base_url=url, price=PRICE)
    with suppress(KeyboardInterrupt):
        out = asyncio.run(map_agent(echo, orders, model=model, **options))
        os._exit(FINISHED if out.run_status.eq("ok").all() else UNFINISHED)
    os._exit(UNFINISHED)


def live_once(provider, orders, stop=None, after=0, **options):
    """Run the job in a new process, and signal that after so many requests. Did it finish?"""
    arguments = os.environ["REJELLY_HOME"], provider.url, orders, options
    last = provider.asked.total() + after
    (process := processes.Process(target=run_job, args=arguments)).start()
    while stop and process.is_alive() and provider.asked.total() < last:
        time.sleep(0.001)
    if stop and process.is_alive():
        os.kill(process.pid, stop)
    process.join(60)
    assert process.exitcode is not None
    return process.exitcode == FINISHED


def confirmed_and_unconfirmed():
    ledger = usage_frame(history=True)
    return ledger.cost_usd[~ledger.estimated].sum(), ledger.unconfirmed_usd.sum()


seldom = st.sampled_from([False, False, False, True])
replies = st.tuples(
    st.one_of(st.integers(1, 60), st.integers(1, 6_000), st.just(20_000)),
    st.booleans(),
    seldom.map(lambda uncounted: not uncounted),
    seldom,
    st.sampled_from(["", "A ticket. " * 40, "我被重复扣款了。" * 40, "Меня обманули 🙁" * 20]),
)
stops = st.tuples(st.sampled_from([signal.SIGINT, signal.SIGKILL]), st.integers(1, 15))


@settings(max_examples=25)
@given(
    st.lists(replies, min_size=10, max_size=40),
    st.sampled_from([1, 4, 32]),
    st.sampled_from([0.3, 1, 3, 30]),
    st.lists(stops, max_size=3),
)
def test_the_bill_is_under_the_cap_and_the_ledger_brackets_it(replies, concurrency, times, stops):
    orders = [order(number, *reply) for number, reply in enumerate(replies)]
    options = {"budget": cost_of(orders) * times, "concurrency": concurrency}
    with (
        OpenAIServer() as own_server,
        tempfile.TemporaryDirectory() as home,
        patch.dict(os.environ, REJELLY_HOME=home),
    ):
        own_server.default = provider = Provider()
        provider.url = own_server.url
        for stop in [*stops, ()]:
            finished = live_once(provider, orders, *stop, **options)
            confirmed, unconfirmed = confirmed_and_unconfirmed()
            assert provider.usd <= options["budget"]
            assert confirmed - 1e-9 <= provider.usd <= confirmed + unconfirmed + 1e-9
            if finished:
                break
        open_store().file.close()
    if times == 30 and unconfirmed == 0:
        assert finished


def log_normal(rows, median=300):
    lengths = np.random.default_rng(1).lognormal(np.log(median), 1, rows)
    return [order(number, int(length) + 1, hidden=True) for number, length in enumerate(lengths)]


def all_long(rows):
    return [order(number, 20_000, hidden=True) for number in range(rows)]


@pytest.mark.parametrize("orders", [log_normal(400), all_long(20)], ids=["log-normal", "long"])
async def test_replies_that_are_paid_for_twice_add_at_most_2_percent(provider, orders):
    cost = cost_of(orders)
    out = await map_agent(echo, orders, model=provider.model, budget=3 * cost)
    assert out.run_status.eq("ok").all()
    assert provider.usd <= 1.02 * cost


@pytest.mark.parametrize(
    "orders", [log_normal(400), all_long(60), [order(number) for number in range(400)]]
)
async def test_a_job_that_is_too_dear_uses_90_percent_of_its_cap_on_answers(provider, orders):
    cap = cost_of(orders) / 3
    out = await map_agent(echo, orders, model=provider.model, budget=cap, concurrency=50)
    assert 0.9 * cap <= out.run_cost_usd[out.run_status == "ok"].sum() <= provider.usd + 1e-9
    assert provider.usd <= cap


async def test_a_dollar_buys_long_answers(provider):
    out = await map_agent(echo, all_long(20), model=provider.model, budget=1)
    assert out.run_status.eq("ok").sum() == 4


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("after", [1, 100])
def test_a_stopped_job_finishes_under_three_times_its_cost(provider, stop, after):
    provider.pace, orders = 0.02, [order(number, text="Hello. " * 50) for number in range(400)]
    options = {"budget": 3 * cost_of(orders), "concurrency": 50}
    assert not live_once(provider, orders, stop, after, **options)
    ledger = usage_frame(history=True)
    assert len(ledger) >= provider.asked.total()
    assert ledger.estimated.any()
    assert live_once(provider, orders, **options)
    assert provider.usd <= options["budget"]


def test_so_does_one_that_runs_a_row_at_a_time(provider):
    provider.pace, orders = 0.002, [order(number, 50) for number in range(40)]
    options = {"budget": 3 * cost_of(orders), "concurrency": 1}
    assert not live_once(provider, orders, signal.SIGKILL, 1, **options)
    assert live_once(provider, orders, **options)


@pytest.mark.parametrize(("fault", "times"), [("breaks", 3), ("has no count", 10)])
async def test_unconfirmed_calls_leave_enough_of_a_cap_to_finish(provider, fault, times):
    if fault == "breaks":
        orders = [order(number, 300, breaks=number % 5 == 0) for number in range(200)]
    else:
        orders = [order(number, 300, counted=False) for number in range(200)]
    out = await map_agent(echo, orders, model=provider.model, budget=times * cost_of(orders))
    assert out.run_status.eq("ok").all()


async def test_short_calls_of_tools_do_not_get_the_long_answer_cut(server):  # noqa: F811
    def reply(request):
        is_done = len(request.tool_results) == 3
        return Say("word " * 3_000) if is_done else Say(calls=[("look", {"text": "a"})])

    def look(text: str) -> str:
        return text

    server.default, model = reply, server.model(price=PRICE)
    out = await map_agent(with_tool(look), texts(30), model=model, budget=3, concurrency=30)
    assert out.run_status.eq("ok").all()
    assert len(server.requests) == 30 * 4


def test_a_new_process_knows_the_lengths_that_the_store_has(provider, server):  # noqa: F811
    assert live_once(provider, [order(number) for number in range(30)])
    assert live_once(provider, [order(number) for number in range(30, 60)], budget=100)
    assert max(request.limit for request in server.requests[30:]) <= 8_192


async def test_a_job_knows_its_pilots_lengths_but_not_another_models(provider, server):  # noqa: F811
    orders = [order(number) for number in range(40)]
    await estimate(echo, orders, model=provider.model)
    await map_agent(echo, orders, model=provider.model, budget=100)
    assert max(request.limit for request in server.requests[30:]) <= 8_192
    thinker = server.model(price=PRICE, reasoning_effort="high")
    await map_agent(echo, orders, model=thinker, budget=100)
    assert server.requests[40].limit == 128_000


async def test_a_finished_job_leaves_one_row_for_each_call(provider):
    await map_agent(echo, log_normal(50), model=provider.model, budget=100)
    assert confirmed_and_unconfirmed() == (pytest.approx(provider.usd), 0)
    assert len(usage_frame(history=True)) == provider.asked.total()

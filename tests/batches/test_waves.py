import asyncio
import json
import sys

import pytest
from aiohttp import web

from rejelly_nb import (
    augment_model,
    create_agent,
    embed,
    equip_instruction,
    equip_system,
    equip_tool,
    last_run,
    map_agent,
    prompt_agent,
    usage_frame,
)
from rejelly_nb.batches import waves
from rejelly_nb.batches.anthropic import AnthropicBatches
from rejelly_nb.batches.openai import OpenAIBatches
from rejelly_nb.errors import MissingExtraError, NoBatchApiError, UnknownModelError
from rejelly_nb.models import Embeddings, ModelAdapter, OpenAIModel, Price, with_limit
from rejelly_nb.testing import MockModel
from tests.batches.jobs import BATCH_RATES, PRICE, ledger_usd
from tests.jobs.agents import echo, texts, triage, with_tool
from tests.support.batch_server import until
from tests.support.openai_server import Fail, OpenAIServer, Say


def reverse(text: str) -> str:
    return text[::-1]


def set_limit(monkeypatch, name, value):
    for api in (OpenAIBatches, AnthropicBatches):
        monkeypatch.setattr(api, name, value)


async def test_all_rows_go_in_one_batch_at_half_price_whatever_the_concurrency(provider):
    rows = [*texts(40), "row 0", "a\u2028b 思"]
    out = await map_agent(echo, rows, model=provider.model(price=PRICE), batch=True, concurrency=2)
    assert list(out["value"]) == [row.upper() for row in rows]
    assert provider.sizes == [42] and not provider.requests
    assert out["run_cost_usd"].sum() == pytest.approx(provider.usd(*BATCH_RATES)) == ledger_usd()
    assert "42 requests went in 1 batch." in out.attrs["summary"]


async def test_the_responses_api_goes_in_batches_too(openai):
    out = await map_agent(
        with_tool(reverse), ["ab"], model=openai.model(api="responses"), batch=True
    )
    assert list(out["value"]) == ["ba"]
    assert {request.path for request in openai.sent} == {"/v1/responses"}


@pytest.mark.parametrize("first", [True, False])
async def test_batches_and_ordinary_jobs_reuse_each_others_replies(provider, first):
    model = provider.model(price=PRICE)
    paid = await map_agent(echo, texts(3), model=model, batch=first)
    again = await map_agent(echo, texts(3), model=model, batch=not first)
    assert len(provider.sent + provider.requests) == 3
    assert again["value"].equals(paid["value"])
    assert last_run().usage.saved_usd == pytest.approx(
        paid["run_cost_usd"].sum() * (2 if first else 1)
    )


@pytest.mark.parametrize("name", ["gpt-6-luna", "gpt-5.3"], ids=["listed", "no batch rates"])
async def test_list_prices_are_halved(openai, name):
    openai.default, model = Say("OK", usage=(1000, 1000)), openai.model(name)
    usual = await map_agent(echo, ["a"], model=model)
    batched = await map_agent(echo, ["b"], model=model, batch=True)
    assert batched["run_cost_usd"][0] == usual["run_cost_usd"][0] / 2 > 0
    assert "partly_priced" not in last_run().usage.costs


async def test_inference_in_the_us_keeps_its_surcharge(anthropic):
    anthropic.default = Say("OK", usage=(1000, 1000))
    models = anthropic.model(), anthropic.model(inference_geo="us")
    anywhere, us = [await map_agent(echo, ["a"], model=model, batch=True) for model in models]
    assert us["run_cost_usd"][0] == pytest.approx(anywhere["run_cost_usd"][0] * 1.1)


async def test_an_unknown_server_is_not_assumed_to_give_a_discount(provider):
    out = await map_agent(echo, ["a"], model=provider.model(price=PRICE, provider=None), batch=True)
    assert out["run_cost_usd"][0] == pytest.approx(provider.usd(PRICE.input, PRICE.output))


async def test_a_rejected_answer_is_asked_for_again_in_the_next_wave(provider):
    provider.script("no JSON")
    provider.default = {"team": "billing", "urgent": False}
    out = await map_agent(triage, texts(3), model=provider.model(), batch=True)
    assert list(out["team"]) == ["billing"] * 3 and provider.sizes == [3, 1]


async def test_tools_are_limited_by_the_concurrency_and_a_wave_waits_for_them(provider):
    running, counts = set(), []

    async def slow(text: str) -> str:
        running.add(text)
        counts.append(len(running))
        await asyncio.sleep(0.06)
        running.remove(text)
        return text[::-1]

    rows = texts(9)
    out = await map_agent(with_tool(slow), rows, model=provider.model(), batch=True, concurrency=3)
    assert list(out["value"]) == [row[::-1] for row in rows]
    assert provider.sizes == [9, 9] and max(counts) == 3


async def test_a_row_that_waits_in_one_tool_keeps_its_place_for_another(openai):
    running, counts = set(), []

    async def ask(text: str) -> str:
        return await echo(text)

    async def slow(text: str) -> str:
        running.add(text)
        counts.append(len(running))
        await asyncio.sleep(0.05)
        running.remove(text)
        return text

    @create_agent
    async def both(text: str) -> str:
        equip_tool(ask)
        equip_tool(slow)
        equip_instruction(text)
        return await prompt_agent()

    openai.script(*[Say(calls=[("ask", {"text": t}), ("slow", {"text": t})]) for t in texts(6)])
    await map_agent(both.fork(model=openai.model()), texts(6), batch=True, concurrency=2)
    assert openai.sizes == [6, 6, 6] and max(counts) == 2


async def test_sub_agents_of_both_providers_and_of_none_work_together(openai, anthropic):
    class Embedder(ModelAdapter):
        id = provider = "mock"

        async def embed(self, texts):
            await asyncio.sleep(0.05)
            return Embeddings([[1.0] for _ in texts], None)

    local = echo.fork(model=MockModel("hm"))

    @create_agent(model=openai.model())
    async def panel(text: str) -> str:
        await embed([text], model=Embedder())
        thought = await local(text)
        claude = echo.fork(model=anthropic.model())
        views = await asyncio.gather(claude(text), claude(text), echo(thought))
        return await echo(" ".join(views))

    out = await map_agent(panel, ["a", "b", "c"], batch=True, concurrency=1)
    assert list(out["value"]) == ["A A HM", "B B HM", "C C HM"]
    assert anthropic.sizes == [6] and openai.sizes[0] == 3 and sum(openai.sizes) == 6
    assert "were made at the usual price" in out.attrs["summary"]


async def test_a_sync_tool_may_call_an_agent(openai):
    def ask(text: str) -> str:
        return echo.run_sync(text)

    out = await map_agent(with_tool(ask), texts(4), model=openai.model(), batch=True, concurrency=2)
    assert list(out["value"]) == [row.upper() for row in texts(4)] and not openai.requests


async def test_a_rate_limit_does_not_split_a_wave(openai):
    model = augment_model(openai.model(), [with_limit(rpm=2, concurrency=1)])
    await map_agent(echo, texts(10), model=model, batch=True)
    assert openai.sizes == [10]


async def test_a_wave_leaves_without_a_row_that_is_stuck(openai, monkeypatch):
    monkeypatch.setattr(waves, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(waves, "DEADLOCK_SECONDS", 0.1)
    one_at_a_time = asyncio.Lock()

    @create_agent
    async def careful(text: str) -> str:
        async with one_at_a_time:
            return await echo(text)

    out = await map_agent(careful, texts(3), model=openai.model(), batch=True, concurrency=1)
    assert set(out["run_status"]) == {"ok"}


async def test_a_wave_is_split_at_the_most_requests(provider, monkeypatch):
    set_limit(monkeypatch, "MOST_REQUESTS", 4)
    provider.holds = True
    job = asyncio.create_task(map_agent(echo, texts(10), model=provider.model(), batch=True))
    await until(lambda: provider.sizes == [4, 4, 2])
    provider.end()
    assert set((await job)["run_status"]) == {"ok"}


async def test_a_wave_is_split_at_the_most_bytes_and_a_request_over_them_fails(
    provider, monkeypatch
):
    set_limit(monkeypatch, "MOST_BYTES", 3_000)
    rows = ["a" * 1000, "b" * 3000, "c" * 1000, "思" * 400]
    out = await map_agent(echo, rows, model=provider.model(), batch=True)
    assert sorted(provider.sizes) == [1, 2] and list(out["run_status"]) == [
        "ok",
        "error",
        "ok",
        "ok",
    ]
    assert "a batch takes 3,000" in out["run_error"][1]


async def test_batches_shrink_until_they_fit_the_accounts_queue(openai):
    openai.most_queued = 3
    out = await map_agent(echo, texts(10), model=openai.model(), batch=True)
    assert set(out["run_status"]) == {"ok"} and len(openai.billed) == 10
    assert openai.sizes[:3] == [10, 5, 2]


async def test_a_queue_that_takes_nothing_fails_the_rows_with_its_reason(openai):
    openai.most_queued = 0
    out = await map_agent(echo, texts(2), model=openai.model(), batch=True)
    assert all("Enqueued limit reached" in error for error in out["run_error"])


@pytest.mark.parametrize(
    ("ending", "statuses", "sizes"),
    [("expired", ["ok"] * 5, [5, 3]), ("cancelled", ["cancelled"] * 3 + ["ok"] * 2, [5])],
)
async def test_expired_rows_are_sent_again_and_cancelled_ones_are_marked(
    provider, ending, statuses, sizes
):
    async def end_early(http):
        provider.end(provider.batches[0], ending, answered=2)

    provider.hooks["retrieve"], model = end_early, provider.model(price=PRICE)
    out = await map_agent(echo, texts(5), model=model, batch=True)
    assert sorted(out["run_status"]) == statuses and provider.sizes == sizes
    await map_agent(echo, texts(5), model=model, batch=True)
    assert len(provider.billed) == 5 and provider.usd(*BATCH_RATES) == ledger_usd()


async def test_a_passing_fault_is_retried_twice_and_a_bad_request_is_not(provider):
    faults = {"down": Fail(500), "bad": Fail(400, "Nonsense.")}
    provider.default = lambda request: faults.get(request.prompt, "OK")
    out = await map_agent(echo, ["down", "bad", "fine"], model=provider.model(), batch=True)
    assert list(out["run_status"]) == ["error", "error", "ok"] and provider.sizes == [3, 1, 1]
    assert "Nonsense" in out["run_error"][1]


async def test_a_feature_that_the_server_refuses_is_dropped_in_the_next_wave(openai):
    def reply(request):
        if request.body["response_format"]["type"] == "json_schema":
            return Fail(400, "response_format json_schema is not supported")
        return {"team": "billing", "urgent": True}

    openai.default = reply
    out = await map_agent(triage, texts(4), model=openai.model(), batch=True)
    assert set(out["run_status"]) == {"ok"} and openai.sizes == [4, 4]


async def test_a_model_that_the_provider_lacks_is_raised(provider):
    provider.default = Fail(404, "No such model.")
    with pytest.raises(UnknownModelError):
        await map_agent(echo, texts(3), model=provider.model(), batch=True)


async def test_a_request_with_no_result_is_counted_as_unconfirmed_and_sent_again(provider):
    async def lose_one(http):
        if len(provider.batches) == 1 and len(results := provider.batches[0].results) == 2:
            results.popitem()

    provider.hooks["download"] = lose_one
    out = await map_agent(echo, texts(2), model=provider.model(price=PRICE), batch=True)
    assert set(out["run_status"]) == {"ok"} and usage_frame(last_run())["estimated"].sum() == 1


async def test_a_reply_may_come_as_a_string_of_json_as_from_ogx(openai):
    async def as_a_string(http):
        [(id, reply)] = openai.batches[0].results.items()
        response = {"status_code": 200, "body": json.dumps(reply)}
        return web.json_response({"custom_id": id, "response": response})

    openai.hooks["download"] = as_a_string
    assert list((await map_agent(echo, ["a"], model=openai.model(), batch=True))["value"]) == ["A"]


async def test_a_reply_that_cannot_be_read_is_not_bought_again(openai):
    async def garble(http):
        results = openai.batches[-1].results
        results.update({id: {"odd": True} for id in results})

    openai.hooks["download"] = garble
    out = await map_agent(echo, ["a"], model=openai.model(), batch=True)
    assert "unreadable" in out["run_error"][0] and openai.sizes == [1]


async def test_what_prompts_share_is_marked_for_the_cache_in_one_wave(provider):
    @create_agent
    async def briefed(text: str) -> str:
        equip_system("Be brief. " * 600)
        equip_instruction(text)
        return await prompt_agent()

    await map_agent(briefed, texts(5), model=provider.model(), batch=True)
    assert provider.sizes == [5]
    for request in provider.sent:
        system = request.body.get("system") or request.messages[0]["content"]
        assert system[-1].keys() & {"cache_control", "prompt_cache_breakpoint"}
        assert isinstance(request.prompt, str)


@pytest.mark.parametrize(
    "model",
    [
        MockModel("OK"),
        "groq:llama",
        OpenAIModel("anthropic:claude-haiku-5-5"),
        OpenAIModel("gpt-6-luna", service_tier="flex"),
    ],
)
async def test_a_model_with_no_batch_api_is_refused_before_a_row_runs(model):
    @create_agent
    async def never(text: str):
        pytest.fail("a row ran")

    with pytest.raises(NoBatchApiError, match="Leave out batch=True"):
        await map_agent(never, ["a"], model=model, batch=True)


async def test_a_server_with_no_batch_api_is_refused_before_spending():
    with OpenAIServer() as server, pytest.raises(NoBatchApiError, match=server.url):
        await map_agent(echo, ["a"], model=server.model(price=Price(1, 1)), batch=True)
    assert not server.requests and not last_run().usage.count


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch": 100}, "not 100"),
        ({"batch": True, "reuse": False}, "Leave out reuse=False"),
        ({"batch": True, "client": type("C", (), {"scheduler_info": 1, "scheduler": 1})}, "client"),
    ],
)
async def test_options_that_do_not_go_with_batches_are_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        await map_agent(echo, ["a"], model="openai:gpt-6-luna", **options)


async def test_a_missing_sdk_names_the_extra(openai, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(MissingExtraError, match=r"\[batch\]"):
        await map_agent(echo, ["a"], model=openai.model(), batch=True)

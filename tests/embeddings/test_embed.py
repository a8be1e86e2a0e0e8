import asyncio
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from openai.types import EmbeddingCreateParams
from pydantic import TypeAdapter

from rejelly_nb import (
    augment_model,
    cost_summary,
    create_agent,
    embed,
    equip_budget,
    equip_instruction,
    equip_tool,
    errors,
    last_run,
    map_agent,
    prompt_agent,
    reprice,
    run_with,
    span_frame,
    usage_frame,
)
from rejelly_nb.embeddings import under_way
from rejelly_nb.models import BatchLimits, Embeddings, ModelAdapter, Price, Usage, with_limit
from rejelly_nb.store.redact import privacy
from rejelly_nb.testing import MockModel, calls_tool, forbid_real_models
from rejelly_nb.tracing import load_run, restore_snapshot
from tests.embeddings.conftest import as_json, embeddings, vector_of, vectors_of
from tests.models.helpers import until
from tests.support.openai_server import Fail, Raw

MICRO = 1e-6
PRICE = Price(input=1, output=0)


@pytest.fixture
def model(server):
    return server.model(price=PRICE)


def texts(count):
    return [f"text {number}" for number in range(count)]


def inputs(server):
    return [request.body["input"] for request in server.requests]


@pytest.mark.parametrize("kind", [list, iter, np.array, pd.Series, pl.Series, pa.array])
async def test_each_text_gets_its_row_and_a_repeat_is_sent_once(server, model, kind):
    given = ["a", "東京 b", "a", "ccc"]
    vectors = await embed(kind(given), model)
    assert vectors.dtype == np.float32
    assert np.array_equal(vectors, vectors_of(given))
    assert inputs(server) == [["a", "東京 b", "ccc"]]


async def test_one_text_gives_one_vector_and_none_sends_nothing(server, model):
    assert (await embed("a", model)).tolist() == vector_of("a")
    assert (await embed([], model)).shape == (0, 0)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["a", None], "Text 1 is None"),
        (pd.Series(["a", "b", np.nan]), "Text 2 is nan"),
        (["a", " "], "Text 1 is ' '"),
        (["x" * 1_000_001], "1,000,001 characters"),
        (pd.DataFrame({"text": ["a"]}), "not a DataFrame"),
        ({"a", "b"}, "not a set"),
    ],
)
async def test_what_is_no_text_is_refused_before_anything_is_sent(server, model, given, message):
    with pytest.raises(errors.InvalidContentError, match=message):
        await embed(given, model)
    assert not server.requests


async def test_a_model_string_has_its_key_its_list_price_and_the_sdks_body(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-test")
    await embed(["one two", "three"], "openai:text-embedding-3-small", budget=0.01)
    [request] = server.requests
    assert (request.path, request.headers["authorization"][-4:]) == ("/v1/embeddings", "test")
    assert TypeAdapter(EmbeddingCreateParams).validate_python(request.body) == request.body
    assert last_run().usage.cost_usd == pytest.approx(3 * 0.02 * MICRO)


async def test_requests_keep_to_the_limits_on_texts_and_tokens(server, model):
    assert np.array_equal(await embed(texts(5_000), model), vectors_of(texts(5_000)))
    assert sorted(map(len, inputs(server))) == [904, 2_048, 2_048]
    server.requests.clear()
    await embed([f"{number}{'語' * 2_000}" for number in range(100)], model)
    assert sorted(map(len, inputs(server))) == [2, 49, 49]


@pytest.mark.parametrize(
    "refusal", [Fail(400, "at most 32"), Fail(413), Fail(429, "Request too large for your plan")]
)
async def test_a_servers_lower_limit_is_found_and_kept_to(server, model, refusal):
    server.default = lambda r: refusal if len(r.body["input"]) > 32 else embeddings(r)
    assert np.array_equal(await embed(texts(200), model), vectors_of(texts(200)))
    assert list(map(len, inputs(server))) == [200, 100, 50, *[25] * 8]
    assert last_run().usage.cost_usd == pytest.approx(400 * MICRO)


async def test_a_text_that_is_too_long_is_named(server, model):
    given, refusal = [*texts(40), "word " * 9_000], Fail(400, "maximum context length is 8192")
    server.default = lambda r: refusal if given[40] in r.body["input"] else embeddings(r)
    with pytest.raises(errors.ContextOverflowError, match=r"passages.*text 40, of 45,000 char"):
        await embed(given, model)


async def test_a_passing_fault_is_retried_and_a_wrong_key_is_tried_once(server, model):
    server.script(Fail(429), Fail(503))
    await embed("a", model)
    assert list(usage_frame(last_run()).status) == ["error", "error", "ok"]
    server.script(Fail(401))
    with pytest.raises(errors.ApiKeyError):
        await embed(texts(5_000), model)
    assert len(server.requests) == 4


async def test_plain_numbers_with_no_index_or_usage_are_read_and_estimated(server, model):
    server.default = as_json({"data": [{"embedding": [1, 2.5]}, {"index": 1, "embedding": [3, 4]}]})
    assert (await embed(["abcd", "efgh"], model)).tolist() == [[1, 2.5], [3, 4]]
    assert (last_run().usage.estimated, last_run().usage.total_tokens) == (1, 2)


@pytest.mark.parametrize(
    "data",
    [
        None,
        [{"embedding": [1]}],
        [{"embedding": [1]}, {"embedding": [1, 2]}],
        [{"embedding": [1]}, {"embedding": [None]}],
        [{"embedding": [1]}, {"embedding": "AADAfw=="}],
        [{"embedding": []}, {"embedding": []}],
    ],
)
async def test_a_wrong_reply_is_an_error_that_is_booked_and_not_stored(server, model, data):
    server.script(as_json({"data": data}))
    with pytest.raises(errors.ModelError, match="embedding"):
        await embed(["a", "b"], model)
    assert last_run().usage.cost_usd > 0
    assert np.array_equal(await embed(["a", "b"], model), vectors_of("ab"))


async def test_only_new_texts_are_paid_for_and_the_saving_is_booked(server, model):
    await embed(["a b", "c d"], model)
    vectors = await embed(["new", "c d", "a b"], server.model(price=PRICE))
    assert np.array_equal(vectors, vectors_of(["new", "c d", "a b"]))
    usage = last_run().usage
    assert (usage.cost_usd, usage.saved_usd) == pytest.approx((MICRO, 4 * MICRO))
    assert usage_frame(history=True).cost_usd.sum() == pytest.approx(5 * MICRO)


async def test_another_model_or_setting_reuses_nothing(server, model):
    for each in model, server.model("other"), server.model(dimensions=3):
        await embed("a", each)
    assert [request.body.get("dimensions") for request in server.requests] == [None, None, 3]


async def test_without_reuse_or_without_keep_text_no_vector_is_stored(server, model, monkeypatch):
    await embed("a", model, reuse=False)
    assert not os.path.exists(os.environ["REJELLY_HOME"])
    monkeypatch.setattr(privacy, "keep_text", False)
    await embed("a", model)
    await embed("a", model)
    assert len(server.requests) == 3


async def test_the_store_keeps_its_format_and_four_bytes_a_number(model):
    await embed("a private text", model)
    database = sqlite3.connect(os.environ["REJELLY_HOME"] + "/store.sqlite")
    assert database.execute("PRAGMA user_version").fetchone() == (2,)
    assert database.execute("SELECT length(entry) FROM replies").fetchall() == [(4 + 3 * 4,)]
    assert "private" not in "".join(database.iterdump())
    database.close()


async def test_vectors_of_another_size_under_the_same_name_are_not_mixed(server, model):
    await embed("a", model)
    server.default = as_json({"data": [{"embedding": [1, 2]}]})
    with pytest.raises(errors.ModelError, match=r"of 3 and of 2 numbers.*reuse=False"):
        await embed(["a", "b"], model)


async def test_a_cap_is_used_up_and_never_passed_and_a_second_call_resumes(server, model):
    with pytest.raises(errors.BudgetExceededError):
        await embed(texts(1_000), model, budget=1_000 * MICRO)
    assert 980 * MICRO < last_run().usage.cost_usd <= 1_000 * MICRO
    assert np.array_equal(await embed(texts(1_000), model), vectors_of(texts(1_000)))
    assert sum(map(len, inputs(server))) == 1_000


async def test_a_cap_holds_for_calls_at_once_and_from_other_threads(server, model):
    def in_a_thread():
        return asyncio.run(embed(["thread " * 200], model))

    async with run_with(budget=500 * MICRO):
        calls = (embed([f"{n} {text}" for text in texts(50)], model) for n in range(8))
        await asyncio.gather(*calls, return_exceptions=True)
        with ThreadPoolExecutor() as pool, pytest.raises(errors.BudgetExceededError):
            await asyncio.wrap_future(pool.submit(in_a_thread))
    assert 100 < sum(map(len, inputs(server))) <= 500 / 3


async def test_an_unpriced_model_is_refused_under_a_cap(server):
    with pytest.raises(errors.UnpricedModelError):
        await embed("a", server.model(), budget=1)
    assert not server.requests


async def test_an_agents_cap_on_tokens_holds(server, model):
    @create_agent
    async def index():
        equip_budget(max_tokens=100)
        await embed(texts(100), model)

    with pytest.raises(errors.BudgetExceededError):
        await index()
    assert 80 < last_run().usage.total_tokens <= 100


async def test_a_cancelled_call_books_what_was_in_flight_and_keeps_the_rest(server, model):
    server.script(embeddings, Raw(then="hang"))
    call = asyncio.create_task(embed(texts(3_000), model))
    await until(lambda: len(server.requests) == 2)
    last_run().cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert list(usage_frame(history=True).estimated) == [False, True]
    await embed(texts(3_000), model)
    assert list(map(len, inputs(server))) == [2_048, 952, 952]


def searcher(model):
    async def search(query: str):
        return float((await embed(query, model))[0])

    def reply(call):
        return calls_tool("search", query=call.input) if len(call.messages) == 1 else "Done."

    @create_agent(model=MockModel(reply, usage=Usage(10, 0), price=Price(100, 0)))
    async def helper(question: str):
        equip_tool(search)
        equip_instruction(question)
        return await prompt_agent()

    return helper


async def test_in_a_tool_it_is_booked_on_the_agent_and_traced_without_vectors(model, tmp_path):
    await searcher(model)("red shoes")
    [row] = usage_frame(last_run()).query("unit == 'embedding'").itertuples()
    assert (row.agent, row.type, row.model, row.prompt_tokens) == ("helper", "model", "scripted", 2)
    assert cost_summary(last_run(), by="model").calls.sum() == 3
    assert span_frame().query("kind == 'embed'").cost_usd.item() == pytest.approx(2 * MICRO)
    last_run().save(tmp_path / "run.jsonl")
    shown = load_run(tmp_path / "run.jsonl")._repr_mimebundle_()
    assert "embed: 1 text → 3 dimensions" in shown["text/plain"]
    assert "×" not in shown["text/html"]  # its requests count as calls, and not as a quantity
    assert "custom:scripted · 1 request" in shown["text/html"]
    assert str(vector_of("red shoes")[1]) + ".0" not in (tmp_path / "run.jsonl").read_text()


async def test_a_job_counts_it_once_in_its_rows_and_its_ledger(server, model):
    agent = searcher(model)
    out = await map_agent(agent, texts(5), budget=1)
    assert out.run_cost_usd.tolist() == pytest.approx([2_002 * MICRO] * 5)
    await map_agent(agent, texts(5), budget=1)
    assert len(server.requests) == 5
    assert usage_frame(history=True).cost_usd.sum() == pytest.approx(5 * 2_002 * MICRO)


async def test_rows_that_embed_one_corpus_at_once_pay_for_it_once(server, model):
    @create_agent
    async def search(query: str):
        return np.array_equal(await embed(both := [*texts(30), query], model), vectors_of(both))

    queries = [f"query {number}" for number in range(8)]
    out = await map_agent(search, queries)
    sent = [text for request in server.requests for text in request.body["input"]]
    assert sorted(sent) == sorted([*texts(30), *queries])
    assert out.value.all() and out.run_saved_usd.gt(0).sum() == 7


async def test_calls_in_several_threads_pay_for_a_text_once(server, model):
    def search(query):
        together.wait()
        return np.array_equal(
            asyncio.run(embed(both := [*texts(30), query], model)), vectors_of(both)
        )

    queries, together = [f"query {number}" for number in range(4)], Barrier(4)
    server.default = lambda request: replace(embeddings(request), pace=0.05)
    assert all(await asyncio.gather(*(asyncio.to_thread(search, query) for query in queries)))
    sent = [text for request in server.requests for text in request.body["input"]]
    assert sorted(sent) == sorted([*texts(30), *queries])


async def test_a_thread_does_not_wait_for_a_loop_that_is_waiting_for_it(server, model, monkeypatch):
    monkeypatch.setattr(under_way, "_STALLED_SECONDS", 0.1)
    server.script(Raw(then="hang"))
    first = asyncio.create_task(embed("a text", model))
    await until(lambda: server.requests)
    with ThreadPoolExecutor() as pool:
        assert list(pool.submit(asyncio.run, embed("a text", model)).result()) == vector_of(
            "a text"
        )
    first.cancel()
    await asyncio.wait([first])


async def test_a_call_that_waits_for_one_that_is_stopped_goes_on_by_itself():
    asked = []

    class HangsOnce:
        id, provider = "hangs", "mine"

        async def embed(self, texts):
            asked.append(len(texts))
            await asyncio.sleep(60 if len(asked) == 1 else 0)
            return Embeddings(vectors_of(texts))

    first = asyncio.create_task(embed(texts(3), HangsOnce()))
    await until(lambda: asked)
    second = asyncio.create_task(embed(texts(4), HangsOnce()))
    await embed("another text", HangsOnce())
    assert asked == [3, 1]
    first.cancel()
    assert np.array_equal(await second, vectors_of(texts(4)))


async def test_an_open_job_goes_on_although_its_tools_model_has_been_used(server, model):
    await map_agent(agent := searcher(model), texts(3), concurrency=1, budget=0.005)
    await embed("in between", model)
    out = await map_agent(agent, texts(3), budget=1)
    assert set(out.run_status) == {"ok"}


async def test_a_replay_needs_no_request(model):
    await (agent := searcher(model))("red shoes")
    with forbid_real_models():
        async with run_with(snapshot=restore_snapshot(last_run())) as again:
            await agent("red shoes")
    assert again.usage.call_count == 0


async def test_repricing_chats_leaves_embeddings_at_their_own_price(model):
    await searcher(model)("red shoes")
    for source in last_run(), last_run().usage:
        assert reprice(source, Price(10, 0)).cost_usd.sum() == pytest.approx(202 * MICRO)
    await embed("a b c", model)
    assert reprice(last_run(), Price(10, 0)).cost_usd.sum() == pytest.approx(30 * MICRO)


async def test_a_trace_does_not_grow_with_the_texts(model, tmp_path):
    await embed(texts(2_000), model)
    last_run().save(tmp_path / "run.jsonl")
    assert (tmp_path / "run.jsonl").stat().st_size < 5_000


async def test_a_rate_limit_paces_it_and_other_middleware_is_refused(server, model):
    limited = augment_model(model, [with_limit(rpm=2, tpm=1_000, wait=False, name=server.url)])
    with pytest.raises(errors.RateLimitError, match="2 requests a minute"):
        await embed(texts(400), limited)
    assert 0 < len(server.requests) <= 2

    async def logged(ctx, next):
        async for event in next():
            yield event

    with pytest.raises(errors.ModelConfigError, match="middleware"):
        await embed("a", augment_model(model, [logged]))


async def test_a_class_of_the_users_needs_only_an_embed_method():
    class Lengths:
        id, provider, batch_limits = "lengths", "mine", BatchLimits(texts=2)

        async def embed(self, texts):
            return Embeddings([[len(text), len(texts)] for text in texts])

    async with run_with(model_registry={"search": Lengths()}):
        assert (await embed(["a", "bb", "ccc"], "search")).tolist() == [[1, 2], [2, 2], [3, 1]]


async def test_a_model_that_only_chats_says_so():
    class Chat(ModelAdapter):
        id, provider = "chat", "mine"

    with pytest.raises(errors.ModelConfigError, match="mine:chat makes no embeddings"):
        await embed("a", Chat())


async def test_a_mock_embeds_by_shared_words_while_real_models_are_forbidden(model):
    with forbid_real_models():
        vectors = await embed(["red shoes", "a refund"], mock := MockModel())
        assert (vectors @ await embed("Refund, please", mock)).argmax() == 1
        assert mock.embedded == [["red shoes", "a refund"], ["Refund, please"]]
        with pytest.raises(errors.RealModelForbiddenError):
            await embed("a", model)

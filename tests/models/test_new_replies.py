"""A stored reply is reused only by the model that made it."""

from functools import partial

import pandas as pd
import pytest

from rejelly_nb import augment_model, create_agent, map_agent, prompt_chat
from rejelly_nb.models import OpenAIModel, Text
from rejelly_nb.testing import MockModel, calls_tool


@create_agent
async def say(text: str) -> str:
    return (await prompt_chat(text)).data


async def said(model):
    return (await map_agent(say, ["Hi"], model=model)).value[0]


async def append(words, ctx, next):
    async for event in next():
        yield Text(event.delta + str(words["end"][0])) if isinstance(event, Text) else event


def closing_over(words):
    def helper(ctx, next):
        return append(words, ctx, next)

    return lambda ctx, next: helper(ctx, next)


class Appender:
    def __init__(self, words):
        self.words, self.count = words, 0

    def __call__(self, ctx, next):
        self.count += 1
        return append(self.words, ctx, next)


@pytest.mark.parametrize(
    "holder", [dict, pd.DataFrame, lambda w: pd.DataFrame(w, index=range(30_000))]
)
@pytest.mark.parametrize(
    "make", [closing_over, Appender, lambda w: Appender(w).__call__, partial(partial, append)]
)
async def test_middleware_that_reads_other_values_gets_new_replies(server, make, holder):
    words = holder({"end": ["!"]})
    model = augment_model(server.model(), [make(words)])
    assert [await said(server.model()), await said(model), await said(model)] == [
        "OK",
        "OK!",
        "OK!",
    ]
    words["end"] = "?"
    assert await said(model) == "OK?"
    assert await said(augment_model(server.model(), [make(holder({"end": ["!"]}))])) == "OK!"
    assert len(server.requests) == 3


async def test_middlewares_own_records_and_its_key_lose_no_replies(server):
    log, counts, calls, api_key = [], {"calls": 0}, 0, "first-key-0123456789"

    async def logged(ctx, next):
        nonlocal calls
        calls += 1
        counts["calls"] += 1
        log.append(len(api_key))
        async for event in next():
            yield event

    await said(augment_model(server.model(), [logged]))
    api_key = "second-key-0123456789"
    await said(augment_model(server.model(), [logged]))
    assert len(server.requests) == 1


async def test_middleware_that_chooses_another_model_gets_that_models_replies():
    def route_to(model):
        def routed(ctx, next):
            ctx.model = model
            return next()

        return routed

    for text in ("one", "two"):
        assert await said(augment_model(MockModel("base"), [route_to(MockModel(text))])) == text


async def test_each_set_of_headers_keeps_its_own_replies(server):
    server.default = lambda request: request.headers.get("x-variant", "plain")
    for _ in range(2):
        assert await said(server.model()) == "plain"
        for variant in "ab":
            assert await said(server.model(headers={"X-Variant": variant})) == variant
    assert len(server.requests) == 3


async def test_another_query_gets_new_replies(server):
    for query in ("deployment=a&key=one", "deployment=a&key=two", "deployment=b&key=two"):
        await said(OpenAIModel("scripted", base_url=f"{server.url}?{query}"))
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "name", ["Authorization", "X-API-Key", "Ocp-Apim-Subscription-Key", "Cookie", "X-Request-Id"]
)
async def test_a_rotated_key_loses_no_replies_and_is_not_stored(server, name, tmp_path):
    for value in ("a81f0c77d2e94b6a90c1", "b92e1d88e3fa5c7ba1d2"):
        await said(server.model(headers={name: value}))
    assert len(server.requests) == 1
    assert not any(b"a81f0c77" in file.read_bytes() for file in tmp_path.glob(".rejelly/store*"))


async def test_an_edited_mock_gives_new_replies_and_an_unchanged_one_is_reused():
    model = MockModel("one")
    assert await said(model) == "one"
    model.default = "two"
    assert await said(model) == "two"
    assert await said(model.when("Hi").then("three")) == "three"
    assert await said(model.sequence("four")) == await said(model) == "four"
    assert await said(MockModel(lambda call: "five")) == "five"
    assert await said(MockModel(lambda call: "six")) == "six"
    assert await said(MockModel("seven").sequence(calls_tool("missing"))) == "seven"
    assert await said(same := MockModel("one")) == "one"
    assert same.calls == []


async def test_middleware_whose_judge_has_another_model_gets_new_replies():
    async def judged(ctx, next):
        async for event in next():
            yield Text(await judge("Well?")) if isinstance(event, Text) else event

    model = augment_model(MockModel("Hello"), [judged])
    for verdict in ("Good", "Bad"):
        judge = say.fork(model=MockModel(verdict))
        assert await said(model) == verdict

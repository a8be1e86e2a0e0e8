"""A call is priced by what its reply says, which may not be what its request asked for."""

import pytest

from rejelly_nb import cost_summary, map_agent, reprice, run_with, usage_frame
from rejelly_nb.errors import BudgetExceededError
from rejelly_nb.models import OpenAIModel, Price, Usage
from tests.models.helpers import ask, chat, deltas
from tests.support.openai_server import Raw

LUNA = (1000 * 0.1 + 100 * 0.5) / 1e6
LONG = {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_12h_tokens": 600}}
LONG_USD = (400 * 0.125 + 600 * 0.2 + 100 * 0.5) / 1e6
IMAGE = {"image_tokens": 80}


def served(api="chat", inputs=None, outputs=None, charge=None, **fields):
    """A reply of 100 tokens to a prompt of 1,000."""
    if api == "chat":
        usage = {"prompt_tokens": 1000, "completion_tokens": 100, **(charge or {})}
        usage |= {"prompt_tokens_details": inputs, "completion_tokens_details": outputs}
        return deltas("Hi", usage=usage, **fields)
    usage = {"input_tokens": 1000, "output_tokens": 100, **(charge or {})}
    usage |= {"input_tokens_details": inputs, "output_tokens_details": outputs}
    output = [{"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}]
    response = {"status": "completed", "output": output, "usage": usage, **fields}
    return Raw([{"type": "response.completed", "response": response}])


@pytest.mark.parametrize(
    ("name", "settings", "reply", "usd"),
    [
        ("openai:gpt-6-luna", {"service_tier": "flex"}, {"service_tier": "default"}, LUNA),
        ("openai:gpt-6-luna", {"service_tier": "flex"}, {}, LUNA / 2),
        ("openai:gpt-6-luna", {}, {"service_tier": "priority"}, LUNA * 2),
        ("openai:gpt-6-luna", {}, {"model": "gpt-6-sol"}, LUNA * 20),
        ("openai:gpt-6-luna", {}, {"model": "an-alias", "service_tier": 7}, LUNA),
        ("azure:my-deployment", {}, {"model": "gpt-6-luna-2026-09-01"}, LUNA),
        ("openai:gpt-6-luna", {}, {"inputs": LONG}, LONG_USD),
        ("gemini:gemini-2.5-flash-image", {}, {"outputs": IMAGE}, (300 + 50 + 80 * 30) / 1e6),
        ("xai:grok-4", {}, {"charge": {"cost_in_usd_ticks": 37_756_000}}, 0.0037756),
    ],
)
async def test_the_reply_decides_the_price(server, api, name, settings, reply, usd):
    provider, _, name = name.partition(":")
    server.script(served(api, **reply))
    run = await ask(server.model(name, provider=provider, api=api, **settings))
    assert run.usage.cost_usd == pytest.approx(usd)


@pytest.mark.parametrize("price", [None, Price(0.1, 0.5)])
async def test_what_has_no_rate_leaves_the_rest_counted_and_marks_it_partial(server, price):
    server.script(served(outputs=IMAGE))
    run = await ask(server.model("gpt-6-luna", provider="openai", price=price))
    assert (run.usage.cost_usd, run.usage.partial, run.usage.other_costs) == (None, True, {})
    assert run.usage.nano_usd == round(LUNA * 1e9)
    [total] = cost_summary(run).itertuples()
    assert total.partial and total.cost_usd == pytest.approx(LUNA)
    assert [name for name in usage_frame(run) if name.startswith("cost_")] == ["cost_usd"]


async def test_the_trace_says_when_another_model_or_tier_served(server):
    server.script(served(model="gpt-6-sol", service_tier="priority"))
    server.script(served(model="gpt-6-luna-2026-09-01", service_tier="default"))
    model = server.model("gpt-6-luna", provider="openai")
    other, usual = [(await ask(model))._repr_mimebundle_()["text/html"] for _ in range(2)]
    assert "served as gpt-6-sol, priority tier" in other and "served as" not in usual


async def test_a_tier_that_the_list_lacks_is_partial(server):
    server.script(served(service_tier="scale"))
    assert (await ask(server.model("gpt-6-luna", provider="openai"))).usage.partial


def test_searches_and_a_fast_tier_are_priced_from_the_list():
    model = OpenAIModel("anthropic:claude-opus-5")
    usual = model.calculate_cost(Usage(1000, 100))["nano_usd"]
    searched = Usage(1000, 100, extras={"web_searches": 2})
    assert model.calculate_cost(searched) == {"nano_usd": usual + 20_000_000}
    assert model.calculate_cost(Usage(1000, 100, tier="fast")) == {"nano_usd": usual * 2}


async def test_a_stored_reply_saves_what_it_was_served_at(server):
    server.default = served(inputs=LONG, service_tier="priority")
    model = server.model("gpt-6-luna", provider="openai")
    paid, reused = [usage_frame(await map_agent(chat, ["Hi"], model=model)) for _ in range(2)]
    assert len(server.requests) == 1
    assert paid.cost_usd[0] == reused.saved_usd[0] == pytest.approx(LONG_USD * 2)


async def test_repricing_keeps_long_cache_writes_at_their_rate(server):
    server.script(served(inputs=LONG))
    model = server.model("gpt-6-luna", provider="openai")
    run = await ask(model, budget=1)
    for source in (run, run.usage):
        assert reprice(source, model).cost_usd.sum() == pytest.approx(LONG_USD)
    assert reprice(run, Price(0, 0, cache_write=1, long_cache_write=2)).cost_usd[0] == 0.0016


async def test_a_cap_holds_room_for_a_dearer_model_once_it_has_served(server):
    server.default = served(model="gpt-6-sol")
    model = server.model("gpt-6-luna", provider="openai", max_tokens=100)
    with pytest.raises(BudgetExceededError):
        async with run_with(model=model, budget=0.01) as run:
            for _ in range(10):
                await chat("word " * 200)
    assert 0 < run.usage.cost_usd <= 0.01


async def test_a_cap_holds_room_for_the_long_writes_that_a_model_asks_for(server):
    options = {"provider": "openai", "max_tokens": 1}
    await ask(server.model("gpt-6-luna", **options), "a" * 10_000, budget=0.0015)
    model = server.model("gpt-6-luna", prompt_cache_options={"ttl": "12h"}, **options)
    with pytest.raises(BudgetExceededError):
        await ask(model, "a" * 10_000, budget=0.0015)

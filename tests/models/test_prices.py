from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot
from hypothesis import given
from hypothesis import strategies as st

from rejelly_nb.errors import ModelConfigError
from rejelly_nb.models import OpenAIModel, Price, Usage, resolve_model
from rejelly_nb.models.presets import PRESETS
from tests.models.helpers import ask, deltas, rows

COUNTS = {"prompt_tokens": 100, "completion_tokens": 30, "total_tokens": 130}
FIELDS = ("prompt", "completion", "cache_read", "cache_write", "reasoning")
THOUGHT = {"completion_tokens_details": {"reasoning_tokens": 20}}


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        (
            {"prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 9}},
            (100, 30, 60, 9, 0),
        ),
        ({"prompt_cache_hit_tokens": 60, "prompt_tokens_details": None}, (100, 30, 60, 0, 0)),
        ({"prompt_tokens_details": {"cached_tokens": 999}}, (100, 30, 100, 0, 0)),
        (THOUGHT, (100, 30, 0, 0, 20)),
        (THOUGHT | {"total_tokens": 150}, (100, 50, 0, 0, 20)),
        ({"total_tokens": 150}, (100, 50, 0, 0, 20)),
    ],
    ids=["openai", "deepseek", "impossible", "reasoning inside", "xai", "gemini"],
)
async def test_cached_and_reasoning_tokens_are_counted_once(server, reported, expected):
    server.script(deltas("Hi", usage=COUNTS | reported))
    [row] = rows(await ask(server.model()))
    assert tuple(row[f"{field}_tokens"] for field in FIELDS) == expected


def test_a_price_charges_each_kind_of_token_at_its_own_rate():
    usage = Usage(100, 10, cache_read_tokens=50, cache_write_tokens=20)
    assert Price(1, 4, 0.1, 2).cost(usage) == {"nano_usd": 30_000 + 5_000 + 40_000 + 40_000}
    assert Price(Decimal(1), 4).cost(usage) == {"nano_usd": 140_000}


@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), "0.25", None, True])
def test_a_rate_that_is_no_amount_is_refused(rate):
    with pytest.raises(ModelConfigError, match="dollars per million tokens"):
        Price(input=rate, output=1)


@pytest.mark.parametrize(
    ("price", "charge", "usd"),
    [
        (Price(1, 0), {"cost": 0.5}, 0.0001),
        (None, {"cost": 0.5}, 0.5),
        (None, {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 2.1),
        (None, {}, (100 * 0.25 + 30 * 2) / 1e6),
    ],
)
async def test_a_stated_price_wins_then_a_reported_charge_then_the_list(server, price, charge, usd):
    server.script(deltas("Hi", usage=COUNTS | charge))
    model = server.model("gpt-5-mini", provider="openai", price=price)
    assert (await ask(model)).usage.cost_usd == usd


async def test_a_bare_url_is_unpriced_even_for_a_listed_name(server):
    usage = (await ask(server.model("gpt-5-mini"))).usage
    assert usage.cost_usd is None and usage.partial


@pytest.mark.parametrize(
    ("name", "url", "free"),
    [
        ("ollama:qwen3", None, True),
        ("vllm:qwen3", "http://10.0.0.7:8000", True),
        ("vllm:qwen3", "http://gpu-box:8000", True),
        ("openrouter:qwen/qwen3-8b:free", None, True),
        ("ollama:gpt-oss:120b-cloud", None, False),
        ("ollama:glm:cloud", None, False),
        ("ollama:qwen3", "https://ollama.com", False),
        ("vllm:qwen3", "https://rented.example", False),
        ("openai:not-a-model", None, False),
        ("openrouter:openrouter/auto", None, False),
    ],
)
def test_only_what_is_known_to_be_free_costs_nothing(name, url, free):
    costs = OpenAIModel(name, base_url=url).calculate_cost(Usage(100, 100))
    assert costs == ({"nano_usd": 0} if free else None)


def test_a_long_prompt_pays_the_long_context_rate():
    model = resolve_model("anthropic:claude-sonnet-4-5")
    assert (model.price_for(200_000).input, model.price_for(200_001).input) == (3, 6)


def test_a_service_tier_changes_the_price():
    usual, fast = (
        OpenAIModel("gpt-5", service_tier=tier).price_for() for tier in (None, "priority")
    )
    assert fast.output > usual.output


CATALOGS = {preset.catalog: name for name, preset in PRESETS.items()}
LISTED = [
    model
    for provider in get_snapshot().providers
    if provider.id in CATALOGS
    for info in provider.models
    if (model := OpenAIModel(info.id, provider=CATALOGS[provider.id])).price_for()
    and ":free" not in info.id
]


@given(st.sampled_from(LISTED), st.tuples(*[st.integers(0, 300_000)] * 4))
def test_list_prices_agree_with_the_librarys_own_sums(model, counts):
    fresh, read, written, output = counts
    prompt = fresh + read + written
    usage = genai_prices.Usage(
        input_tokens=prompt,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=output,
    )
    theirs = genai_prices.calc_price(usage, model.id, provider_id=PRESETS[model.provider].catalog)
    ours = model.calculate_cost(Usage(prompt, output, read, written))["nano_usd"]
    assert ours == pytest.approx(float(theirs.total_price * 10**9), abs=1)

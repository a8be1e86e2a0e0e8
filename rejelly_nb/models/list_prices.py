"""List prices, from the data that ships in `genai-prices`. Nothing is fetched."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from time import time
from typing import Any, NamedTuple

from genai_prices import data_snapshot
from genai_prices.types import ModelPrice, TieredPrices

from rejelly_nb.core.budget.usage import BATCH_TIER, PARTLY_PRICED, Costs, Usage
from rejelly_nb.models.price import STANDARD_TIERS, Price

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
# A model that is billed by these too can't be priced from our token counts.
_OTHER_CHARGES = ("requests_kcount", "output_reasoning_mtok")
_NAMES_FOR_A_TIER = ("service_tier", "speed", "processing")
_HALVE_BATCHES = ("openai", "anthropic")  # even where the list has no batch rates
# For each of a usage's `extras`: its rate in the list, the nano-dollars that one costs at a rate
# of 1, and the rate at which it is already counted among the other tokens.
_EXTRAS = {
    "input_audio_tokens": ("input_audio_mtok", 1_000, "input"),
    "output_audio_tokens": ("output_audio_mtok", 1_000, "output"),
    "output_image_tokens": ("output_image_mtok", 1_000, "output"),
    "web_searches": ("web_searches_kcount", 1_000_000, None),
}


class _Listing(NamedTuple):
    by_size: dict[int, Price]  # the price above each prompt size, the largest size first
    rates: ModelPrice
    has_tier: bool  # if not, these are the standard rates

    def price(self, prompt_tokens: int) -> Price:
        for above, price in self.by_size.items():
            if prompt_tokens > above:
                return price
        raise ValueError(f"A prompt can't have {prompt_tokens} tokens.")


def list_price(
    catalog: str, model: str, prompt_tokens: int = 0, service_tier: str | None = None
) -> Price | None:
    """Today's rates for a prompt of this size, or None if the model is not listed."""
    listing = _listing(catalog, model, service_tier, _minute())
    return listing.price(prompt_tokens) if listing else None


def list_cost(catalog: str, model: str, service_tier: str | None, usage: Usage) -> Costs | None:
    """What a call costs today. The model and tier that served it win over those asked for."""
    tier, minute = usage.tier or service_tier, _minute()
    # A gateway may answer under an alias of its own, which no list has.
    served = usage.model and not _is_free(catalog, model)
    listing = _listing(catalog, usage.model, tier, minute) if served else None
    if not (listing := listing or _listing(catalog, model, tier, minute)):
        return None
    price = listing.price(usage.prompt_tokens)
    costs = _with_extras(price, listing.rates, usage) if usage.extras else price.cost(usage)
    return costs if listing.has_tier else costs | {PARTLY_PRICED: 1}


def _with_extras(price: Price, rates: ModelPrice, usage: Usage) -> Costs:
    unlisted, surcharge = {}, 0.0
    for name, count in (usage.extras or {}).items():
        rate_name, nano_usd, counted_as = _EXTRAS.get(name, ("", 0, None))
        if (rate := vars(rates).get(rate_name)) is None:
            unlisted[name] = count
        else:
            paid = getattr(price, counted_as) if counted_as else 0
            surcharge += count * nano_usd * (float(_rate(rate, usage.prompt_tokens - 1)) - paid)
    costs = price.cost(replace(usage, extras=unlisted))
    return costs | {"nano_usd": costs["nano_usd"] + round(surcharge)}


def _minute() -> int:
    """Some prices change by the hour, so a look-up is kept for a minute only."""
    return int(time()) // 60


def _is_free(catalog: str, model: str) -> bool:
    return catalog == "openrouter" and model.endswith(":free")


@lru_cache(maxsize=256)
def _listing(catalog: str, model: str, tier: str | None, minute: int) -> _Listing | None:
    if _is_free(catalog, model):
        return _Listing({-1: Price(0, 0)}, ModelPrice(), has_tier=True)
    model = model.removeprefix("models/")  # as Gemini lists its own
    try:
        _, info = data_snapshot.get_snapshot().find_provider_model(model, None, catalog, None)
    except LookupError:
        return None
    context = dict.fromkeys(_NAMES_FOR_A_TIER, tier) if tier else None
    prices = info.get_prices(datetime.fromtimestamp(minute * 60, UTC), context)
    rates = [getattr(prices, name) for name in _RATES]
    if rates[1] is None and "embed" in info.id:  # such a model writes no tokens
        rates[1] = 0
    if None in rates[:2] or any(getattr(prices, name) for name in _OTHER_CHARGES):
        return None
    tiered = [rate for rate in rates if isinstance(rate, TieredPrices)]
    starts = sorted({-1, *(tier.start for rate in tiered for tier in rate.tiers)}, reverse=True)
    is_listed = any(tier in variant.when.values() for variant in info.price_variants or ())
    is_listed |= (catalog, tier) == ("groq", "flex")  # which costs the same as on demand
    by_size = {start: _price(rates, start) for start in starts}
    if tier == BATCH_TIER and not is_listed and catalog in _HALVE_BATCHES:
        return _Listing({at: p.in_a_batch() for at, p in by_size.items()}, prices, has_tier=True)
    return _Listing(by_size, prices, is_listed or tier in STANDARD_TIERS)


def _price(rates: list[Any], above: int) -> Price:
    price = Price(*(_rate(rate, above) for rate in rates))
    # The list leaves out OpenAI's twelve-hour writes, which cost twice the input.
    if price.cache_write and price.long_cache_write is None:
        return replace(price, long_cache_write=2 * price.input)
    return price


def _rate(rate: Any, above: int) -> Any:
    if isinstance(rate, TieredPrices):
        rate = [rate.base, *(tier.price for tier in rate.tiers if tier.start <= above)][-1]
    return rate

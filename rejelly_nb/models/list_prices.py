"""List prices, from the data that ships in `genai-prices`. Nothing is fetched."""

from datetime import UTC, datetime
from functools import lru_cache
from time import time
from typing import Any

from genai_prices import data_snapshot
from genai_prices.types import TieredPrices

from rejelly_nb.models.price import Price

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
# A model that is billed by these too can't be priced from our token counts.
_OTHER_CHARGES = ("requests_kcount", "output_reasoning_mtok")


def list_price(
    catalog: str, model: str, prompt_tokens: int = 0, service_tier: str | None = None
) -> Price | None:
    """Today's rates for a prompt of this size, or None if the model is not listed."""
    if catalog == "openrouter" and model.endswith(":free"):
        return Price(0, 0)
    # Some prices change by the hour, so a look-up is kept for a minute only.
    for above, price in _tiers(catalog, model, service_tier, int(time()) // 60).items():
        if prompt_tokens > above:
            return price
    return None


@lru_cache(maxsize=256)
def _tiers(catalog: str, model: str, service_tier: str | None, minute: int) -> dict[int, Price]:
    """The price above each prompt size, the largest size first."""
    model = model.removeprefix("models/")  # as Gemini lists its own
    try:
        _, info = data_snapshot.get_snapshot().find_provider_model(model, None, catalog, None)
    except LookupError:
        return {}
    context = {"service_tier": service_tier} if service_tier else None
    prices = info.get_prices(datetime.fromtimestamp(minute * 60, UTC), context)
    rates = [getattr(prices, name) for name in _RATES]
    if None in rates[:2] or any(getattr(prices, name) for name in _OTHER_CHARGES):
        return {}
    tiered = [rate for rate in rates if isinstance(rate, TieredPrices)]
    starts = sorted({-1, *(tier.start for rate in tiered for tier in rate.tiers)}, reverse=True)
    return {start: Price(*(_rate(rate, start) for rate in rates)) for start in starts}


def _rate(rate: Any, above: int) -> Any:
    if isinstance(rate, TieredPrices):
        rate = [rate.base, *(tier.price for tier in rate.tiers if tier.start <= above)][-1]
    return rate

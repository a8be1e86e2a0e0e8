"""Prices that the user states."""

import math
from dataclasses import astuple, dataclass
from decimal import Decimal
from numbers import Real

from rejelly_nb.core.budget.usage import PARTLY_PRICED, Costs, Usage
from rejelly_nb.errors import ModelConfigError

STANDARD_TIERS = (None, "auto", "default", "standard", "standard_only", "on_demand")


@dataclass(frozen=True, slots=True)
class Price:
    """Dollars per million tokens. Cached tokens cost the same as other input, unless given.

    Price(input=0.25, output=2, cache_read=0.025)

    `long_cache_write` is for what is cached for an hour or more. By default it is `cache_write`.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    long_cache_write: float | None = None

    def __post_init__(self) -> None:
        for name in ("input", "output", "cache_read", "cache_write", "long_cache_write"):
            if (rate := getattr(self, name)) is None and "cache" in name:
                continue
            is_number = isinstance(rate, Real | Decimal) and not isinstance(rate, bool)
            if not is_number or not 0 <= float(rate) < math.inf:
                raise ModelConfigError(
                    f"A price is dollars per million tokens, 0 or more, not {name}={rate!r}."
                )
            object.__setattr__(self, name, float(rate))

    def in_a_batch(self) -> "Price":
        """Half of each rate, as OpenAI and Anthropic charge."""
        input, output, *cached = astuple(self)
        return Price(input / 2, output / 2, *(rate and rate / 2 for rate in cached))

    def cost(self, usage: Usage) -> Costs:
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        write_rate = self.input if self.cache_write is None else self.cache_write
        micro_usd = (
            (usage.prompt_tokens - read - written) * self.input
            + read * (self.input if self.cache_read is None else self.cache_read)
            + written * write_rate
            + usage.completion_tokens * self.output
        )
        if self.long_cache_write is not None:
            micro_usd += usage.long_cache_write_tokens * (self.long_cache_write - write_rate)
        costs = {"nano_usd": round(micro_usd * 1000)}
        return costs | {PARTLY_PRICED: 1} if usage.extras else costs

"""Splitting the cost of each call among its kinds of token."""

from typing import Any

import numpy as np
import pandas as pd

from rejelly_nb.core.runtime.rates import rates_from
from rejelly_nb.models.list_prices import list_price
from rejelly_nb.models.presets import PRESETS

_RATES = ["input", "output", "cache reads", "cache writes"]  # in the order that the ledger has


def tokens_by_kind(usage: pd.DataFrame) -> pd.DataFrame:
    """Unlike a usage frame's counts, these don't overlap."""
    read, written = usage["cache_read_tokens"], usage["cache_write_tokens"]
    reasoning = usage["reasoning_tokens"]
    kinds = {
        "input": usage["prompt_tokens"] - read - written,
        "cache reads": read,
        "cache writes": written,
        "output": usage["completion_tokens"] - reasoning,
        "reasoning": reasoning,
    }
    return pd.DataFrame(kinds, dtype=float).clip(lower=0)


def paid_rates(usage: pd.DataFrame, tokens: pd.DataFrame) -> pd.DataFrame:
    """The dollars that each call paid for one token of each kind, or 0 if that is not known.

    The model's rates give only the proportions. They are scaled to what the call cost, which
    allows for tiers, long prompts and a server's own charge.
    """
    groups = usage.groupby(["rates", "provider", "model"], dropna=False, observed=True).indices
    listed = np.zeros((len(usage), len(_RATES)))
    for key, rows in groups.items():
        listed[rows] = _listed(*key)  # type: ignore[misc]
    rates = pd.DataFrame(listed, usage.index, _RATES).assign(reasoning=listed[:, 1])
    at_list = (rates * tokens).sum(axis=1)
    scale = (usage["cost_usd"] / at_list.where(at_list > 0)).astype(float).fillna(0)
    return rates.mul(scale, axis=0)


def _listed(rates: Any, provider: Any, model: Any) -> list[float]:
    """An older row has no rates, so today's list price stands in."""
    if not isinstance(rates, str):
        preset = PRESETS.get(provider) if isinstance(provider, str) else None
        price = list_price(preset.catalog, model) if preset and preset.catalog else None
        rates = price and rates_from(price.cost)
    return list(map(float, rates.split())) if rates else [0] * len(_RATES)

"""What the same tokens would cost on another model."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from rejelly_nb.analysis.sources import Source
from rejelly_nb.analysis.usage import usage_frame
from rejelly_nb.core.budget.usage import (
    LONG_WRITES,
    NANO_PER_UNIT,
    PARTLY_PRICED,
    TOKEN_FIELDS,
    Costs,
    Usage,
    nano_usd,
)
from rejelly_nb.core.llm.adapter import ModelLike, cost_of
from rejelly_nb.core.llm.embedding import EMBEDDING
from rejelly_nb.core.runtime.models import to_adapter
from rejelly_nb.core.runtime.rates import rates_from
from rejelly_nb.core.values.wording import NANO_PER_USD
from rejelly_nb.errors import UnpricedModelError
from rejelly_nb.models.price import Price

_SHORT_PROMPT = 10_000  # below every model's long-context rate


def reprice(frame: Source, model: ModelLike | Price) -> pd.DataFrame:
    """Return a usage frame as if this model, or price, had served every model call.

    `original_model` and `original_usd` keep what really ran, and what it cost.

        reprice(usage_frame(), "openai:gpt-6-luna").cost_usd.sum()
    """
    usage = usage_frame(frame)
    provider, name, cost = _pricing(model)
    columns = [*TOKEN_FIELDS, LONG_WRITES] if LONG_WRITES in usage else TOKEN_FIELDS

    @cache
    def dollars(tokens: tuple[int, ...]) -> float:
        counts: dict[str, Any] = dict(zip(columns, tokens, strict=False))
        costs = cost(Usage(**counts)) if any(tokens) else {}
        if costs is None or PARTLY_PRICED in costs or (costs and not NANO_PER_UNIT.keys() & costs):
            raise UnpricedModelError(
                f"{name} has no known price in dollars. Give one, per million tokens: "
                "reprice(frame, Price(input=0.25, output=2))."
            )
        return nano_usd(costs) / NANO_PER_USD

    calls = usage["type"].eq("model").to_numpy(bool)
    # No model serves both chats and embeddings, so beside chats the embeddings keep their price.
    if (chats := calls & ~usage["unit"].isin([EMBEDDING]).to_numpy(bool)).any():
        calls = chats
    for summed in usage.loc[calls & usage["quantity"].gt(1).to_numpy(bool), "prompt_tokens"]:
        at_base_rate = dollars((_SHORT_PROMPT, 0)) * summed / _SHORT_PROMPT
        if summed > _SHORT_PROMPT and dollars((summed, 0)) > at_base_rate * 1.001:
            raise ValueError(
                f"The price of {name} depends on the size of each prompt, and a UsageStats has "
                "only their sum. Give the run itself: reprice(run, ...)."
            )
    reused = usage["reused"].to_numpy(bool)
    tokens = zip(*(usage.loc[calls, column].fillna(0).tolist() for column in columns), strict=True)
    worth = np.zeros(len(usage))
    worth[calls] = list(map(dollars, tokens))
    return usage.drop(columns="unconfirmed_usd", errors="ignore").assign(
        provider=usage["provider"].astype("string").mask(calls, provider),
        model=usage["model"].astype("string").mask(calls, name),
        cost_usd=np.where(calls, worth * ~reused, usage["cost_usd"]),
        saved_usd=np.where(calls, worth * reused, usage["saved_usd"]),
        rates=usage["rates"].astype("string").mask(calls, rates_from(cost)),
        tier=usage["tier"].astype("string").mask(calls),
        priced=usage["priced"] | calls,
        original_model=usage.get("original_model", usage["model"]),
        original_usd=usage.get("original_usd", usage["cost_usd"]),
    )


def _pricing(model: ModelLike | Price) -> tuple[str, str, Callable[[Usage], Costs | None]]:
    if isinstance(model, Price):
        return "price", f"${model.input:g} in, ${model.output:g} out", model.cost
    adapter = to_adapter(model)
    return adapter.provider, adapter.id, partial(cost_of, adapter)

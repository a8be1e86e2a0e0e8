"""What a pilot's calls would have cost in batches."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import cast

from rejelly_nb.core.budget.usage import Usage, UsageRecord, nano_usd, tokens_in
from rejelly_nb.core.events.types import USAGE
from rejelly_nb.core.llm.adapter import ModelAdapter, model_name
from rejelly_nb.core.runtime.models import to_adapter
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.wording import qualified_name
from rejelly_nb.errors import ModelConfigError
from rejelly_nb.models.remote.batched import BatchedModel, innermost, why_no_batches
from rejelly_nb.models.remote.model import RemoteModel


class BatchPrice:
    """Adds up a pilot's costs. Tools, and calls that can't be batched, cost as usual."""

    def __init__(self, model: ModelAdapter | None) -> None:
        self._model, self._batched_model = model, cache(self._find_model)
        self._usual = self._batched = self._uncached = 0.0

    def add_row(self, _: int, run: Run) -> None:
        for record in USAGE.data_in(run.events):
            cost = nano_usd(record["costs"] or {}) + (record["saved_nano_usd"] or 0)
            share, uncached_share = self._shares_of(record)
            self._usual += cost
            self._batched += cost * share
            self._uncached += cost * uncached_share

    def of(self, usual_usd: float | None) -> tuple[float, float] | tuple[None, None]:
        """The cost in batches, if that is less, and their cost if they never read the cache."""
        is_refused = self._model and why_no_batches(self._model)
        if usual_usd is None or is_refused or self._batched >= self._usual:
            return None, None
        return usual_usd * self._batched / self._usual, usual_usd * self._uncached / self._usual

    def _shares_of(self, record: UsageRecord) -> tuple[float, float]:
        """The part of its usual cost that a call costs in a batch, with the cache and without."""
        name = qualified_name(record["provider"], record["model"] or "")
        is_chat = record["type"] == "model" and not record["unit"]
        if not (is_chat and (model := self._batched_model(name))):
            return 1, 1
        usage = tokens_in(record)
        rewritten = usage.cache_read_tokens + usage.cache_write_tokens
        missed = replace(usage, cache_read_tokens=0, cache_write_tokens=rewritten)
        if not (usual := _cost(model.model, usage)):
            return 1, 1
        return _cost(model, usage) / usual, _cost(model, missed) / usual

    def _find_model(self, name: str) -> BatchedModel | None:
        """A sub-agent's model is known only by the name in its record, so it is made anew."""
        with suppress(ModelConfigError):
            model = self._model if self._model and model_name(self._model) == name else None
            if model or name.startswith(("openai:", "anthropic:")):
                model = innermost(model or to_adapter(name))
                return None if why_no_batches(model) else BatchedModel(cast(RemoteModel, model))
        return None


def _cost(model: ModelAdapter, usage: Usage) -> int:
    return nano_usd(model.calculate_cost(usage) or {})

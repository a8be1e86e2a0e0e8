"""The terms on which a model has been served, so that a cap can expect the dearest of them."""

from collections.abc import Iterable
from typing import NamedTuple

from rejelly_nb.core.budget.usage import Usage, nano_usd
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.models.price import STANDARD_TIERS

_SAMPLE_TOKENS = 1_000
_MAX_TERMS = 64


class Terms(NamedTuple):
    """What sets the rates of a call. `output` is a kind of token with a rate of its own."""

    model: str | None = None
    tier: str | None = None
    long_writes: bool = False
    output: str | None = None

    @classmethod
    def of(cls, usage: Usage) -> "Terms":
        outputs = [name for name in usage.extras or () if name.startswith("output_")]
        long_writes = usage.long_cache_write_tokens > 0
        return cls(usage.model, usage.tier, long_writes, outputs[0] if outputs else None)

    def usages(self, prompt: int, completion: int) -> tuple[Usage, Usage]:
        """A call on these terms that caches none of its prompt, and one that caches all of it."""
        extras = {self.output: completion} if self.output else None
        plain = Usage(prompt, completion, model=self.model, tier=self.tier, extras=extras)
        cached = Usage(prompt, completion, model=self.model, tier=self.tier, extras=extras)
        cached.cache_write_tokens = prompt
        cached.long_cache_write_tokens = prompt if self.long_writes else 0
        return plain, cached


def served_as(usage: Usage, model: str, tier: str | None) -> str:
    """For the trace, the model and the tier that served a call, if others were asked for."""
    words = []
    if usage.model and usage.model.partition("-20")[0] != model.partition("-20")[0]:  # any date
        words.append(usage.model[:100])
    if (
        usage.tier
        and usage.tier != tier
        and not (usage.tier in STANDARD_TIERS and tier in STANDARD_TIERS)
    ):
        words.append(f"{usage.tier:.40} tier")
    return ", ".join(words)


class Surprises:
    """`dearer` holds the terms of replies that cost more than their requests let us expect.

    A project's default tier, a gateway's fallback model or an answer in images can do that.
    """

    def __init__(self) -> None:
        self.dearer: tuple[Terms, ...] = ()
        self._seen: set[Terms] = set()

    def note(self, usage: Usage, model: ModelAdapter) -> None:
        if (terms := Terms.of(usage)) in self._seen or len(self._seen) >= _MAX_TERMS:
            return
        self._seen.add(terms)
        for sample in (_SAMPLE_TOKENS, 0), (0, _SAMPLE_TOKENS):
            if _most(model, terms.usages(*sample)) > _most(model, model.possible_usages(*sample)):
                self.dearer += (terms,)


def _most(model: ModelAdapter, usages: Iterable[Usage]) -> int:
    return max(nano_usd(model.calculate_cost(usage) or {}) for usage in usages)

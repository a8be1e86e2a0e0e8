"""What a model charges for each kind of token, so that a report can split a call's cost."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import finalize

from rejelly_nb.core.budget.usage import Costs, Usage, nano_usd
from rejelly_nb.core.llm.adapter import ModelAdapter, as_given, cost_of

_SAMPLE = 1_000  # below any long-context tier
_SAMPLES = (
    Usage(_SAMPLE),
    Usage(0, _SAMPLE),
    Usage(_SAMPLE, cache_read_tokens=_SAMPLE),
    Usage(_SAMPLE, cache_write_tokens=_SAMPLE),
)
# These are not kept on the model, since its attributes count in the fingerprint of a tool.
_by_id: dict[int, str | None] = {}


def rates_of(model: ModelAdapter) -> str | None:
    """Dollars per million tokens of input, output, cache reads and cache writes, with spaces."""
    own = as_given(model)
    if (key := id(own)) in _by_id:
        return _by_id[key]
    rates = rates_from(partial(cost_of, model))
    with suppress(TypeError):  # nothing can tell us when this object is gone
        finalize(own, _by_id.pop, key, None)
        _by_id[key] = rates
    return rates


def rates_from(cost: Callable[[Usage], Costs | None]) -> str | None:
    try:
        nanos = [nano_usd(cost(usage) or {}) for usage in _SAMPLES]
    except Exception:  # a user's `calculate_cost` may need what only a real reply has
        return None
    return " ".join(f"{nano / _SAMPLE / 1_000:g}" for nano in nanos) if any(nanos) else None

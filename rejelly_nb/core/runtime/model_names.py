"""Looking a model up in a run's `model_registry`."""

from collections.abc import Mapping
from difflib import get_close_matches

from rejelly_nb.core.llm.adapter import ModelAdapter, ModelLike
from rejelly_nb.core.runtime.models import to_adapter
from rejelly_nb.errors import UnknownModelError


def named_model(name: str, registry: Mapping[str, ModelLike]) -> ModelAdapter:
    """The registry's model of this name, or else the model that the string itself names."""
    try:
        return to_adapter(registry.get(name, name))
    except UnknownModelError as error:
        if not registry or name in registry:
            raise
        close = get_close_matches(name, list(registry), n=1)
        advice = f"Did you mean {close[0]!r}?" if close else str(error)
        known = ", ".join(map(repr, registry))
        raise UnknownModelError(
            f"model_registry has no {name!r:.80}, only {known:.400}. {advice}"
        ) from None

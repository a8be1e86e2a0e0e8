"""From what the user gave as a model to the adapter that embeds, and the limits around it."""

from dataclasses import dataclass
from typing import Any

from rejelly_nb.core.llm.adapter import ModelAdapter, ModelLike, WrappedModel, model_name
from rejelly_nb.core.llm.embedding import BatchLimits, EmbeddingModel
from rejelly_nb.core.runtime.models import AugmentedModel, ModelMiddleware
from rejelly_nb.core.runtime.run_with import OpenRun
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.errors import ModelConfigError
from rejelly_nb.models.local.embedder import LocalEmbedder
from rejelly_nb.models.local.model import LocalModel


@dataclass(frozen=True, slots=True)
class Embedder:
    """`adapter` has an `embed` method, and each request goes through `middleware`."""

    adapter: ModelAdapter
    middleware: tuple[ModelMiddleware, ...]

    @property
    def limits(self) -> BatchLimits:
        limits: BatchLimits = getattr(self.adapter, "batch_limits", BatchLimits())
        # A request with more tokens than a minute's worth could never be sent.
        rates = [tpm for layer in self.middleware if (tpm := getattr(layer, "tpm", None))]
        return limits._replace(tokens=min([limits.tokens, *rates]))

    def digest(self) -> str:
        """A stored vector is reused only while this is unchanged."""
        return digest(dumps([self.adapter.fingerprint(), self.adapter.behaviour_digest()]))


def find_embedder(run: OpenRun, model: ModelLike | EmbeddingModel) -> Embedder:
    adapter = _to_adapter(run, model)
    middleware: tuple[ModelMiddleware, ...] = ()
    if getattr(adapter, "shapes_replies", False):
        raise ModelConfigError(
            f"{model_name(adapter)} has middleware that is made for chat replies, which embed "
            "can't run. Pass the model itself, or with only with_limit around it."
        )
    while isinstance(adapter, AugmentedModel):
        middleware += adapter.middleware
        adapter = adapter.model
    if isinstance(adapter, LocalModel):
        adapter = LocalEmbedder(adapter)
    if not hasattr(adapter, "embed"):
        raise ModelConfigError(
            f"{model_name(adapter)} makes no embeddings. Use a model that does, such as 'local' "
            "or 'openai:text-embedding-3-small'."
        )
    return Embedder(adapter, middleware)


def _to_adapter(run: OpenRun, model: Any) -> ModelAdapter:
    """A user's own class may have `embed` and no `stream`."""
    model = run.registry.get(model, model) if isinstance(model, str) else model
    is_plain = not isinstance(model, ModelAdapter | type)
    if is_plain and all(hasattr(model, name) for name in ("id", "provider", "embed")):
        return WrappedModel(model)
    return run.resolve(model)

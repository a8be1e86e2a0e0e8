"""What a model needs for `embed`, beside what every adapter has."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from rejelly_nb.core.budget.usage import Usage

EMBEDDING = "embedding"  # the `unit` of a usage record that is for embeddings


class Embeddings(NamedTuple):
    """A vector for each text of one request, in order. Without `usage`, tokens are estimated."""

    vectors: Any  # anything that NumPy reads as a table of numbers
    usage: Usage | None = None


class BatchLimits(NamedTuple):
    """The most that one request holds, and how many go at once. The defaults are OpenAI's."""

    texts: int = 2_048
    tokens: int = 300_000
    concurrency: int = 4


class EmbeddingModel(Protocol):
    """It may also have `batch_limits`."""

    @property
    def id(self) -> str: ...

    @property
    def provider(self) -> str: ...

    async def embed(self, texts: Sequence[str]) -> Embeddings:
        """Make one request. Don't retry: raise a `ModelError` that says how often to."""

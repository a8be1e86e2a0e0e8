"""One request for embeddings: the most that it may use, and what it did use."""

from collections.abc import AsyncIterator, Sequence
from time import perf_counter
from typing import cast

import numpy as np
from numpy.typing import NDArray

from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import Usage, nano_usd
from rejelly_nb.core.llm.adapter import as_given, cost_of, model_name
from rejelly_nb.core.llm.embedding import EMBEDDING, EmbeddingModel
from rejelly_nb.core.llm.events import ModelEvent
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.tokens import embedding_tokens
from rejelly_nb.core.middleware import chain
from rejelly_nb.core.runtime.models import ModelContext
from rejelly_nb.core.runtime.request import Attempts, Request, Used
from rejelly_nb.embeddings.model import Embedder
from rejelly_nb.errors import ModelError

Vectors = NDArray[np.float32]


class EmbeddingRequest(Request):
    """After `send`, it has `vectors` and their `usage`."""

    unit = EMBEDDING

    def __init__(self, attempts: Attempts, embedder: Embedder, texts: Sequence[str]) -> None:
        super().__init__(attempts, embedder.adapter)
        self._middleware, self._texts = embedder.middleware, texts
        self.usage = Usage(sum(embedding_tokens(text, worst=False) for text in texts))

    async def send(self) -> "EmbeddingRequest":
        """Middleware such as `with_limit` sees the texts as one message, and then their usage."""
        text = "\n".join(self._texts) if self._middleware else ""
        messages: list[Message] = [{"role": "user", "content": text}]
        ctx = ModelContext(as_given(self.model), messages, StreamOptions())
        async for _ in chain(self._middleware, ctx, self._events)():
            pass
        return self

    async def _events(self) -> AsyncIterator[ModelEvent]:
        await self.reserve(self._worst_case)
        began, counted = perf_counter(), None
        try:
            vectors, counted = await cast(EmbeddingModel, self.model).embed(self._texts)
            self.vectors = self._checked(vectors)
        except BaseException as error:
            self.finish(self._used(counted, began, error), error)
            raise
        self.finish(self._used(counted, began, None), None)
        self.usage = counted or self.usage
        yield self.usage

    def _worst_case(self) -> Claim:
        tokens = sum(embedding_tokens(text, worst=True) for text in self._texts)
        costs = cost_of(self.model, Usage(tokens))
        price = None if costs is None else nano_usd(costs)
        # Nothing is written, but caps take a bound of 0 to mean that there is no room.
        record = self.first_record(self.usage)
        return Claim(record, tokens, 1, 1, lambda _: price, has_own_limit=True)

    def _used(self, counted: Usage | None, began: float, error: BaseException | None) -> Used:
        seconds = perf_counter() - began
        is_free = isinstance(error, Exception) and not getattr(error, "billable", False)
        if counted or is_free:
            return Used(counted, duration_s=seconds)
        return Used(self.usage, estimated=True, duration_s=seconds)

    def _checked(self, vectors: object) -> Vectors:
        try:
            table = np.asarray(vectors, np.float32)
        except (TypeError, ValueError):
            raise self._unusable("vectors that are not numbers, or not of one length") from None
        if table.ndim != 2 or len(table) != len(self._texts) or not table.size:
            raise self._unusable(f"an array of shape {table.shape}")
        if not np.isfinite(table).all():
            raise self._unusable("vectors with missing or infinite numbers")
        return table

    def _unusable(self, what: str) -> ModelError:
        return ModelError(
            f"{model_name(self.model)} gave {what}, and a vector for each of "
            f"{len(self._texts):,} texts was expected. Check that it is an embedding model.",
            billable=True,
        )

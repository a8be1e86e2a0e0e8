"""The embedding model that runs in this process."""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from types import ModuleType
from typing import Any, Final

from rejelly_nb.core.budget.usage import Costs, Usage
from rejelly_nb.core.events.spans import warn
from rejelly_nb.core.forks import Threads
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.core.llm.embedding import BatchLimits, Embeddings
from rejelly_nb.errors import MissingExtraError
from rejelly_nb.models.local.model import DEFAULT_MODEL, LocalModel, locate

DEFAULT_EMBEDDER: Final = "Xenova/all-MiniLM-L6-v2"

_worker = Threads(1, "rejelly-embed")


class LocalEmbedder(ModelAdapter):
    """What a `LocalModel` stands for in `embed`: a repository or a folder with an ONNX model."""

    provider = "local"
    batch_limits = BatchLimits(texts=512, tokens=100_000, concurrency=1)

    def __init__(self, model: LocalModel) -> None:
        if not (find_spec("onnxruntime") and find_spec("tokenizers")):
            raise MissingExtraError("The local embedding model", "local")
        self.id = DEFAULT_EMBEDDER if model.id == DEFAULT_MODEL else model.id
        self.price = model.price
        self._source = locate(self.id)

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        """New weights may be saved in the same folder, and must not get the old ones' vectors."""
        if not isinstance(self._source, Path):
            return {}
        saved = [file.stat().st_mtime_ns for file in sorted(self._source.rglob("model.onnx"))]
        return {"folder": str(self._source), "saved": saved}

    def calculate_cost(self, usage: Usage) -> Costs:
        return self.price.cost(usage)

    async def embed(self, texts: Sequence[str]) -> Embeddings:
        stop = Event()
        # With the caller's context, a kernel shows the download's progress under the caller's cell.
        work: Future[Embeddings] = _worker.submit(copy_context().run, self._encode, texts, stop)
        try:
            return await asyncio.wrap_future(work)
        finally:
            stop.set()

    def _encode(self, texts: Sequence[str], stop: Event) -> Embeddings:
        encoder = _encoder_module().load(self._source, self.settings, stop)
        vectors, lengths = encoder.encode(texts, stop)
        if encoder.most_tokens in lengths:
            _warn_of_long_texts(self.id, encoder.most_tokens)
        return Embeddings(vectors, Usage(sum(lengths)))


@cache
def _warn_of_long_texts(name: str, most_tokens: int) -> None:
    warn(
        f"local:{name} reads only the first {most_tokens:,} tokens of a text, and some are longer. "
        "To have all of them count, split them into passages."
    )


@cache
def _encoder_module() -> ModuleType:
    """ONNX Runtime reports its use to Microsoft, unless this is set before its import."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_module("rejelly_nb.models.local.encoder")

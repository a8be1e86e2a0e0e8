"""`embed`, and the run, span, progress bar and journal around its work."""

import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from typing import Never

from tqdm import tqdm

from rejelly_nb.core.events.spans import OpenSpan
from rejelly_nb.core.events.types import EMBED, EMBED_PROGRESS, EmbedProgress, EmbedStart
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.core.llm.embedding import EmbeddingModel
from rejelly_nb.core.runtime.context import Context, current
from rejelly_nb.core.runtime.run_with import OpenRun, run_with
from rejelly_nb.core.runtime.threads import cap_to_join, joined
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.embeddings.model import Embedder, find_embedder
from rejelly_nb.embeddings.request import Vectors
from rejelly_nb.embeddings.texts import Texts, read_texts
from rejelly_nb.embeddings.work import Work
from rejelly_nb.store.journal import Journal
from rejelly_nb.store.recorder import recorder
from rejelly_nb.store.store import open_store, scratch_store

_TRACED_TEXTS = 3
_TRACED_CHARS = 200
_SECONDS_BEFORE_A_BAR = 2
_SECONDS_BETWEEN_LOG_LINES = 30


async def embed(
    texts: str | Iterable[str],
    model: ModelLike | EmbeddingModel = "local",
    *,
    budget: float | None = None,
    reuse: bool = True,
) -> Vectors:
    """Return an array with a row for each text, or one vector for one text.

    `budget` is a cap in dollars. A text is paid for once, unless `reuse` is off.

        vectors = await embed(df.text, model="openai:text-embedding-3-small")
        best = (vectors @ await embed("a refund", model="openai:text-embedding-3-small")).argmax()
    """
    checked = read_texts([texts] if isinstance(texts, str) else texts)
    async with _in_a_run(budget) as context:
        vectors = await _traced(context, find_embedder(context.run, model), checked, reuse)
    return vectors.reshape(-1) if isinstance(texts, str) else vectors


@asynccontextmanager
async def _in_a_run(budget: float | None) -> AsyncIterator[Context]:
    """The caller's run, or a new one if there is none or the call has a cap of its own."""
    async with AsyncExitStack() as stack:
        if budget is None and current.get() is None and (capped := cap_to_join()):
            stack.enter_context(joined(capped))
        if budget is not None or (context := current.get()) is None:
            opened = run_with(budget=budget, trace={"name": "embed"})
            await stack.enter_async_context(opened)
            context = opened.context
        context.check_alive()
        yield context


async def _traced(context: Context, embedder: Embedder, texts: Texts, reuse: bool) -> Vectors:
    start = EmbedStart(
        provider=embedder.adapter.provider,
        model=embedder.adapter.id,
        texts=len(texts.all),
        # Secrets are masked first, as one that is cut in two would be missed.
        sample=[scrub(text)[:_TRACED_CHARS] for text in texts.all[:_TRACED_TEXTS]],
    )
    with (
        OpenSpan(EMBED, start) as span,
        _journal(context.run) if reuse else nullcontext() as journal,
        _bar(context.run, len(texts.all)) as bar,
    ):

        def report(progress: EmbedProgress) -> None:
            span.emit(EMBED_PROGRESS, progress, is_clean=True)
            bar.update(progress["done"] - bar.n)

        work = Work(context, embedder, texts, journal, report)
        await work.run()
        span.result["dimensions"] = work.vectors.shape[1]
        if work.reused and work.reused == len(texts.firsts):
            span.result["reused"] = True
    return work.vectors


@contextmanager
def _journal(run: OpenRun) -> Iterator[Journal]:
    """Usage is stored with the vectors that it paid for, unless a job around us stores it."""
    journal = Journal(scratch_store() if _on_a_worker(run) else open_store(), "embed", reuse=True)
    try:
        with nullcontext() if _in_a_job(run) else recorder.through(journal):
            yield journal
    finally:
        journal.commit()


def _on_a_worker(run: OpenRun) -> bool:
    """On a Dask worker, which keeps no store, a row is the outermost run."""
    return run.root.run.kind == "row"


def _in_a_job(run: OpenRun) -> bool:
    return run.in_row or _on_a_worker(run)


def _bar(run: OpenRun, total: int) -> "tqdm[Never]":
    """A bar on stderr for a long call. A notebook or a job around us shows progress itself."""
    return tqdm(
        desc="embed",
        total=total,
        unit="text",
        disable=run.interactive or _in_a_job(run),
        delay=_SECONDS_BEFORE_A_BAR,
        mininterval=0 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES,
        miniters=0,
    )

"""One call of `embed`: reusing the vectors that are stored, and asking for the rest."""

import asyncio
from collections.abc import Callable

import numpy as np

from rejelly_nb.core.budget.usage import Usage, nano_usd
from rejelly_nb.core.events.types import EmbedProgress
from rejelly_nb.core.llm.adapter import cost_of, model_name
from rejelly_nb.core.llm.embedding import EMBEDDING
from rejelly_nb.core.runtime.booking import book, new_record, notify
from rejelly_nb.core.runtime.context import Context
from rejelly_nb.core.runtime.request import Attempts
from rejelly_nb.core.tasks import gather_or_cancel, is_time_to_yield
from rejelly_nb.core.values.json import digest
from rejelly_nb.embeddings.batches import Batches, is_refusal_of_input, may_pass_if_smaller
from rejelly_nb.embeddings.model import Embedder
from rejelly_nb.embeddings.request import EmbeddingRequest, Vectors
from rejelly_nb.embeddings.texts import Texts
from rejelly_nb.embeddings.under_way import TextClaim
from rejelly_nb.errors import ModelError
from rejelly_nb.store.journal import Journal
from rejelly_nb.store.redact import privacy
from rejelly_nb.store.vectors import MOST_KEYS, StoredVectors

# A stored entry is numbers of this type: the text's share of the tokens, and then its vector.
_STORED = np.dtype("<f4")


class Work:
    """Fills `vectors`. Without a `journal`, nothing is reused or stored."""

    def __init__(
        self,
        context: Context,
        embedder: Embedder,
        texts: Texts,
        journal: Journal | None,
        report: Callable[[EmbedProgress], None],
    ) -> None:
        self._context, self._embedder, self._texts = context, embedder, texts
        self._journal, self._report = journal, report
        self._stored = journal and StoredVectors(journal.store.file, embedder.digest())
        self.vectors: Vectors = np.empty((len(texts.all), 0), np.float32)
        self._done = self.reused = 0
        self._reused_tokens = 0.0

    async def run(self) -> None:
        if self._stored:
            await self._reuse_or_ask(self._stored)
        else:
            await self._ask(self._texts.firsts)
        for position, first in self._texts.repeats.items():
            self.vectors[position] = self.vectors[first]

    async def _reuse_or_ask(self, stored: StoredVectors) -> None:
        """The rows of a job often embed one corpus, so wait for what another call is storing."""
        missing = self._texts.firsts
        while True:
            missing = await self._reuse(stored, missing)
            # If no text is kept, no vector is stored, and there would be nothing to wait for.
            wanted = {self._texts.all[each] for each in missing if privacy.keep_text}
            claim = TextClaim(stored.place, wanted)
            if (other := claim.take()) is None:
                break
            await other.wait()
        try:  # a call may have stored some of them, and ended, since we looked
            await self._ask(await self._reuse(stored, missing))
        finally:
            claim.release()

    async def _ask(self, positions: list[int]) -> None:
        if self.reused:
            self._book_saving(Usage(round(self._reused_tokens)))
        texts, limits = self._texts, self._embedder.limits
        batches = Batches(texts.all, positions, limits)
        self._advance(self.reused + len(texts.repeats))
        # One batch goes alone, so that a wrong key or a low limit is found by one request.
        while (batch := batches.take()) and not await self._send(batch, batches):
            pass
        if self._done < len(texts.all):
            await gather_or_cancel(self._send_all(batches) for _ in range(limits.concurrency))

    async def _reuse(self, stored: StoredVectors, positions: list[int]) -> list[int]:
        """Returns the positions of the texts that have no stored vector."""
        missing = []
        for start in range(0, len(positions), MOST_KEYS):
            keys = {self._key(each): each for each in positions[start : start + MOST_KEYS]}
            found = stored.find(list(keys))
            for key, position in keys.items():
                if (entry := found.get(key)) and not len(entry) % _STORED.itemsize:
                    numbers = np.frombuffer(entry, _STORED)
                    self._place(position, numbers[1:])
                    self._reused_tokens += float(numbers[0])
                else:
                    missing.append(position)
            if is_time_to_yield():
                await asyncio.sleep(0)
        self.reused += len(positions) - len(missing)
        return missing

    def _book_saving(self, usage: Usage) -> None:
        model = self._embedder.adapter
        record, costs = new_record(self._context, model, usage), cost_of(model, usage)
        record["unit"], record["reused"] = EMBEDDING, True
        record["saved_nano_usd"] = None if costs is None else nano_usd(costs)
        book(self._context, record)
        notify(self._context, record)

    async def _send_all(self, batches: Batches) -> None:
        while batch := batches.take():
            await self._send(batch, batches)

    async def _send(self, batch: list[int], batches: Batches) -> bool:
        """Returns False if the batch was refused, and is to go again in smaller ones."""
        attempts, texts = Attempts(self._context), [self._texts.all[each] for each in batch]
        try:
            request = await attempts.until_success(
                lambda: EmbeddingRequest(attempts, self._embedder, texts).send()
            )
        except Exception as error:
            if len(batch) > 1 and may_pass_if_smaller(error):
                batches.halve(batch)
                return False
            if is_refusal_of_input(error):
                error.args = (f"{error} It was sent only {self._describe(batch[0])}.",)
            raise
        self._keep(batch, request)
        attempts.notify()
        self._place(batch, request.vectors)
        self._advance(len(batch))
        return True

    def _describe(self, position: int) -> str:
        return f"text {position:,}, of {len(self._texts.all[position]):,} characters"

    def _keep(self, batch: list[int], request: EmbeddingRequest) -> None:
        if self._journal and self._stored:
            sizes = np.array([len(self._texts.all[position]) for position in batch])
            shares = sizes * (request.usage.prompt_tokens / sizes.sum())
            entries = np.column_stack([shares, request.vectors]).astype(_STORED)
            pairs = zip(map(self._key, batch), (entry.tobytes() for entry in entries), strict=True)
            self._journal.note_statements(self._stored.statements(pairs))
            self._journal.commit()

    def _key(self, position: int) -> str:
        return digest(self._texts.all[position].encode())

    def _place(self, where: int | list[int], vectors: Vectors) -> None:
        count, dimensions = self.vectors.shape
        if not dimensions:
            self.vectors = np.empty((count, vectors.shape[-1]), np.float32)
        elif vectors.shape[-1] != dimensions:
            raise ModelError(
                f"{model_name(self._embedder.adapter)} has given vectors of {dimensions:,} and of "
                f"{vectors.shape[-1]:,} numbers. If the name now stands for another model, pass "
                "reuse=False, or remove the stored vectors with `%cache clear`."
            )
        self.vectors[where] = vectors

    def _advance(self, count: int) -> None:
        self._done += count
        self._report(EmbedProgress(done=self._done, total=len(self.vectors), reused=self.reused))

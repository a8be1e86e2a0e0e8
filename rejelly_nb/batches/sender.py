"""Cutting the requests for one model into batches that its provider takes."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator

from rejelly_nb.batches.anthropic import AnthropicBatches
from rejelly_nb.batches.api import BatchApi, Result
from rejelly_nb.batches.batch import Batch
from rejelly_nb.batches.openai import OpenAIBatches
from rejelly_nb.batches.request import QUEUE_IS_FULL, BatchRequest
from rejelly_nb.models.anthropic.model import AnthropicModel
from rejelly_nb.models.remote.batched import BatchedModel

_BYTES_AROUND_LINES = 100


class Sender:
    """`gathered` are the requests of the next wave, by the API that they are written for."""

    def __init__(self, model: BatchedModel) -> None:
        kind = AnthropicBatches if isinstance(model.model, AnthropicModel) else OpenAIBatches
        self.api: BatchApi = kind(model)
        self.gathered: defaultdict[str, deque[BatchRequest]] = defaultdict(deque)
        self.one_upload = asyncio.Lock()
        self._out: set[Batch] = set()
        self._most, self._is_crowded = kind.MOST_REQUESTS, False

    def next_api(self) -> str | None:
        """The API to make a batch for, if one may be sent now."""
        if self._is_crowded and self._out:
            return None
        return next((api for api, requests in list(self.gathered.items()) if requests), None)

    def fill(self, batch: Batch) -> Iterator[tuple[BatchRequest, bytes]]:
        """Take as many requests as fit in the batch, each with its line."""
        waiting, api = self.gathered[batch.stored.api], self.api
        room = most_bytes = api.MOST_BYTES - _BYTES_AROUND_LINES
        while waiting and batch.stored.size < self._most:
            if not (request := waiting.popleft()).is_open:
                continue
            line = api.line(batch.custom_id(request.key), batch.stored.api, request.body())
            if len(line) >= most_bytes:
                said = f"the request has {len(line):,} bytes, and a batch takes {api.MOST_BYTES:,}"
                request.refuse(Result("failed", said, 413))
            elif (room := room - len(line) - 1) < 0:
                waiting.appendleft(request)
                return
            else:
                batch.stored.size += 1
                self._out.add(batch)
                yield request, line

    def note_end(self, batch: Batch) -> None:
        """An account may queue only so many tokens, and the provider doesn't say how many fit."""
        self._out.discard(batch)
        rest = batch.status and batch.status.rest
        if rest and isinstance(rest.body, dict) and rest.body.get("code") == QUEUE_IS_FULL:
            batch.may_shrink = batch.stored.size > 1 or not self._is_crowded
            self._most = max(1, min(self._most, batch.stored.size // 2))
            self._is_crowded = True

"""Anthropic's Message Batches API: requests go in one body, and results come back in one."""

from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from rejelly_nb.batches.api import BatchApi, Result, Status
from rejelly_nb.core.values.json import dumps
from rejelly_nb.models.remote.batched import BatchedModel
from rejelly_nb.store.batches import StoredBatch

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from anthropic.types.messages import MessageBatch

_PATH = "/v1/messages/batches"
_STATES = {"in_progress": "in progress", "canceling": "cancelling"}
# A row's error has a type, but not the status that it would have come with.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


class AnthropicBatches(BatchApi):
    SDK, MOST_REQUESTS, MOST_BYTES = "anthropic", 100_000, 256_000_000

    def __init__(self, model: BatchedModel) -> None:
        super().__init__(model)
        url = model.endpoint.url.removesuffix("/v1")
        self._client: AsyncAnthropic = self._sdk.AsyncAnthropic(base_url=url, **self._options)

    def line(self, custom_id: str, api: str, body: dict[str, Any]) -> bytes:
        return dumps({"custom_id": custom_id, "params": body})

    def result_in(self, line: dict[str, Any]) -> Result:
        match line.get("result"):
            case {"type": "succeeded", "message": message}:
                return Result("answered", message)
            case {"type": "errored", "error": {"error": dict(error)} | dict(error)}:
                return Result("failed", error, _STATUS_OF_TYPE.get(error.get("type", ""), 500))
            case {"type": "canceled"}:
                return Result("cancelled")
            case {"type": "expired"}:
                return Result("expired")
        return Result("lost")

    async def create(self, batch: StoredBatch, lines: Sequence[bytes]) -> Status:
        """The lines go as they are, since the batch was split by their size."""
        body = b'{"requests":[%b]}' % b",".join(lines)
        kind = self._sdk.types.messages.MessageBatch
        return _status(await self._client.post(_PATH, content=body, cast_to=kind))

    async def retrieve(self, id: str) -> Status:
        return _status(await self._client.messages.batches.retrieve(id))

    async def newest_first(self) -> AsyncIterator[Status]:
        async for batch in self._client.messages.batches.list():
            yield _status(batch)

    async def cancel(self, id: str) -> None:
        await self._client.messages.batches.cancel(id)

    async def download(self, source: str) -> bytes:
        """The SDK's own method would take the key to whatever URL the server names."""
        return await self._client.get(f"{_PATH}/{quote(source, safe='')}/results", cast_to=bytes)


def _status(batch: "MessageBatch") -> Status:
    counts, has_ended = batch.request_counts, batch.processing_status == "ended"
    return Status(
        batch.id,
        _STATES.get(batch.processing_status, batch.processing_status),
        batch.created_at.timestamp(),
        counts.processing + counts.succeeded + counts.errored + counts.canceled + counts.expired,
        counts.succeeded,
        Result("lost") if has_ended else None,
        [batch.id] if has_ended and not batch.archived_at else [],
    )

"""OpenAI's Batch API: requests go up as a file, and results come back in two."""

from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from rejelly_nb.batches.api import BatchApi, Ending, Result, Status
from rejelly_nb.core.values.json import dumps
from rejelly_nb.models.remote.batched import BatchedModel
from rejelly_nb.store.batches import StoredBatch

if TYPE_CHECKING:
    from openai import AsyncOpenAI
    from openai.types import Batch

_ENDINGS: dict[str, Ending] = {
    "completed": "lost",  # it should have had a line for each request
    "failed": "failed",
    "expired": "expired",
    "cancelled": "cancelled",
}
_UNRUN: dict[object, Ending] = {"batch_expired": "expired", "batch_cancelled": "cancelled"}


class OpenAIBatches(BatchApi):
    SDK, MOST_REQUESTS, MOST_BYTES = "openai", 50_000, 200_000_000

    def __init__(self, model: BatchedModel) -> None:
        super().__init__(model)
        url = model.endpoint.url
        self._client: AsyncOpenAI = self._sdk.AsyncOpenAI(base_url=url, **self._options)

    def _path(self, api: str) -> str:
        return "/v1" + self.model.path_of(api)

    def line(self, custom_id: str, api: str, body: dict[str, Any]) -> bytes:
        path = self._path(api)
        return dumps({"custom_id": custom_id, "method": "POST", "url": path, "body": body})

    def result_in(self, line: dict[str, Any]) -> Result:
        response, error = line.get("response") or {}, line.get("error") or {}
        if ending := _UNRUN.get(error.get("code")):
            return Result(ending)
        status = response.get("status_code")
        if error or status != 200:
            return Result("failed", error or response.get("body"), status)
        return Result("answered", response.get("body"))

    async def upload(self, batch: StoredBatch, lines: Sequence[bytes]) -> str:
        file = f"rejelly_nb-{batch.token}.jsonl", b"\n".join([*lines, b""])
        return (await self._client.files.create(file=file, purpose="batch")).id

    async def create(self, batch: StoredBatch, lines: Sequence[bytes]) -> Status:
        made = await self._client.batches.create(
            input_file_id=str(batch.file),
            endpoint=cast(Any, self._path(batch.api)),
            completion_window="24h",
            metadata={"rejelly_nb": batch.token},
        )
        return _status(made)

    async def retrieve(self, id: str) -> Status:
        return _status(await self._client.batches.retrieve(id))

    async def newest_first(self) -> AsyncIterator[Status]:
        async for batch in self._client.batches.list():
            yield _status(batch)

    async def cancel(self, id: str) -> None:
        await self._client.batches.cancel(id)

    async def download(self, source: str) -> bytes:
        return (await self._client.files.content(source)).content


def _status(batch: "Batch") -> Status:
    counts, rest = batch.request_counts, None
    if (ending := _ENDINGS.get(batch.status)) == "failed":
        errors = (batch.errors and batch.errors.data) or ()
        first = next((each.model_dump() for each in errors), {"message": "the batch failed"})
        rest = Result("failed", first, 400)
    elif ending:
        rest = Result(ending)
    return Status(
        batch.id,
        batch.status.replace("_", " "),
        batch.created_at,
        counts.total if counts else 0,
        counts.completed if counts else 0,
        rest,
        list(filter(None, [batch.output_file_id, batch.error_file_id])),
        batch.input_file_id,
    )

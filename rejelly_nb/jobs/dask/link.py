"""Messages between a job and one Dask worker, in order, through the scheduler.

To the worker: `run`, `cancel`, `admitted`, `ping` and `stop`.
From it: `ready`, `news` and `done`. A row's news is a list of `event`, `admit`, `settle`, `release`
and `replay`.
"""

# mypy: disable-error-code="no-untyped-call, import-untyped"
import asyncio
import math
import pickle
import pkgutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from time import monotonic
from typing import Any, NamedTuple, TypeVar, cast

import cloudpickle
from distributed import Client, Queue

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.lengths import ReplyLengths
from rejelly_nb.core.llm.adapter import ModelLike

T = TypeVar("T")

_SECONDS_BETWEEN_BATCHES = 0.004  # each costs the scheduler and both ends about a millisecond


@dataclass(frozen=True, slots=True)
class Plan:
    """What a worker needs for any row."""

    agent: Agent[..., Any]
    model: ModelLike | None
    registry: dict[str, ModelLike]
    scope: dict[str, Any]
    providers: dict[str, Any]


class Envelope(NamedTuple):
    """A message. Only its row unpickles the payload, so that a bad one fails only that row."""

    kind: str
    row: int
    payload: bytes

    def open(self) -> Any:
        return cloudpickle.loads(self.payload)


def portable_claim(claim: Claim) -> Claim:
    """A copy that can be pickled without its model. Its price is interpolated between the ends."""
    least, most = claim.least_output, claim.output_tokens
    price = partial(_interpolate, least, claim.price(least), most, claim.price(most))
    return replace(claim, price=price, lengths=ReplyLengths())


def _interpolate(
    least: int, low: int | None, most: int, high: int | None, bound: int
) -> int | None:
    if low is None or high is None or bound == most:
        return high
    return low + math.ceil((high - low) * (bound - least) / (most - least))


class _ByNamePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles notebook classes by name. By value, a worker's copy would overwrite the original."""

    def reducer_override(self, obj: Any) -> Any:
        in_main = isinstance(obj, type) and obj.__module__ == "__main__"
        if in_main and obj.__qualname__.replace(".", "").isidentifier():
            return pkgutil.resolve_name, (f"__main__:{obj.__qualname__}",)
        return super().reducer_override(obj)


def pack(value: Any, on_worker: bool = False) -> bytes:
    (_ByNamePickler if on_worker else cloudpickle.Pickler)(buffer := BytesIO()).dump(value)
    return buffer.getvalue()


async def on_client(client: Client, call: Callable[[], Awaitable[T]]) -> T:
    """Make the call on the client's own loop, where even a blocking client's methods are async."""

    async def there() -> T:
        return await call()

    loop = cast(Any, client.loop).asyncio_loop
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(there(), loop))


class Link:
    """One end of the connection. Messages sent while a batch is in transit form the next batch."""

    def __init__(self, client: Client, inbox: Queue, outbox: Queue, on_worker: bool) -> None:
        self._client, self._inbox, self._outbox, self._on_worker = client, inbox, outbox, on_worker
        self._unsent: list[tuple[str, int, bytes]] = []
        self._sending: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, client: Client, name: str, on_worker: bool) -> "Link":
        up = await on_client(client, lambda: Queue(f"{name}-up", client))
        down = await on_client(client, lambda: Queue(f"{name}-down", client))
        return cls(client, *((down, up) if on_worker else (up, down)), on_worker=on_worker)

    def send(self, kind: str, row: int = -1, value: Any = None) -> None:
        self._unsent.append((kind, row, pack(value, self._on_worker)))
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        while self._unsent:
            # As bytes, since Dask would otherwise walk through the whole list at every hop.
            batch, self._unsent = pickle.dumps(self._unsent), []
            next_batch = monotonic() + _SECONDS_BETWEEN_BATCHES
            with suppress(OSError):  # the scheduler is gone, which `messages` reports
                await on_client(self._client, partial(self._outbox.put, batch))
            await asyncio.sleep(next_batch - monotonic())

    async def messages(self) -> AsyncIterator[Envelope]:
        while True:
            for fields in pickle.loads(await on_client(self._client, self._inbox.get)):
                yield Envelope(*fields)

    async def close(self) -> None:
        if self._sending:
            await self._sending
        await on_client(self._client, self._release)

    async def _release(self) -> None:
        # This ends our `get`, which is still waiting on the scheduler.
        await self._inbox.put(pickle.dumps([]))
        for queue in (self._inbox, self._outbox) * 2:  # an awaited queue is registered twice
            queue.close()

"""A job's side of a Dask cluster: which workers there are, and which gets the next row.

The job stays in this process, with the cap, the store and the ledger. Each worker runs one long
task that takes many rows at once, as rows mostly wait for their model.
"""

import asyncio
import os
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Any, Self

from distributed import Client, KilledWorker

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.events.spans import warn
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.tasks import cancel_and_wait
from rejelly_nb.errors import ClusterError, WorkerLostError
from rejelly_nb.jobs.arguments import Arguments
from rejelly_nb.jobs.dask.link import Link, Plan, on_client, pack
from rejelly_nb.jobs.dask.relay import Relay
from rejelly_nb.jobs.dask.worker import serve
from rejelly_nb.store.row_replies import RowReplies

SECONDS_WITHOUT_WORKERS = 60
_POLL_SECONDS = 0.25
_WAIT_SECONDS = 0.02
_CLOSING_SECONDS = 2


class _Worker:
    def __init__(self, link: Link, task: Any) -> None:
        self.link, self.task = link, task
        self.relays: dict[int, Relay] = {}
        self._ready = False
        self.listening = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        async for message in self.link.messages():
            if message.kind == "ready":
                if self._ready:  # it died, and came back at the same address
                    return
                self._ready = True
            elif relay := self.relays.get(message.row):
                relay.inbox.put_nowait(message)

    async def close(self, reason: Exception) -> None:
        await cancel_and_wait([self.listening])
        for relay in self.relays.values():
            relay.inbox.put_nowait(reason)
        self.link.send("stop")
        with suppress(OSError, RuntimeError, AttributeError):  # the client was closed first
            await asyncio.wait_for(self.link.close(), _CLOSING_SECONDS)


class Cluster:
    def __init__(self, client: Client, agent: Agent[..., Any], model: ModelLike | None) -> None:
        self._client, self._plan = client, _packed_plan(agent, model)
        self._workers: dict[str, _Worker] = {}
        self._numbers = count()
        self._failure: ClusterError | None = None
        self._one_at_a_time = asyncio.Lock()
        self._reserved: _Worker | None = None

    async def __aenter__(self) -> Self:
        self._watching = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel_and_wait([self._watching])
        await self._drop_all(ClusterError("The job has ended."))

    async def call(self, arguments: Arguments, replies: RowReplies) -> Any:
        """Run a row. If its worker dies, go on elsewhere from its stored replies."""
        for _ in range(2):
            with suppress(WorkerLostError):
                return await self._try(await self._least_busy(), arguments, replies)
        # The last try gets a worker to itself, so that if it dies, this row is the cause.
        async with self._one_at_a_time:
            try:
                return await self._try(await self._reserve(), arguments, replies)
            finally:
                self._reserved = None

    async def _try(self, worker: _Worker, arguments: Arguments, replies: RowReplies) -> Any:
        number = next(self._numbers)
        relay = worker.relays[number] = Relay(worker.link, number, replies)
        try:
            return await relay.run(arguments)
        finally:
            del worker.relays[number]

    async def _least_busy(self) -> _Worker:
        while not (free := [w for w in self._workers.values() if w is not self._reserved]):
            if self._failure:
                raise self._failure
            await asyncio.sleep(_WAIT_SECONDS)
        return min(free, key=lambda worker: len(worker.relays))

    async def _reserve(self) -> _Worker:
        """Keep new rows from a worker, and wait until it has none."""
        while True:
            worker = self._reserved = await self._least_busy()
            while worker.relays:
                await asyncio.sleep(_WAIT_SECONDS)
            if worker in self._workers.values():
                return worker

    async def _watch(self) -> None:
        last_seen = monotonic()
        try:
            while monotonic() - last_seen < SECONDS_WITHOUT_WORKERS:
                await self._check_workers()
                last_seen = monotonic() if self._workers else last_seen
                await asyncio.sleep(_POLL_SECONDS)
            reason = f"it has had no worker for {SECONDS_WITHOUT_WORKERS} seconds. Scale it up"
        except Exception as error:
            reason = (
                f"{type(error).__name__}: {error}. Check that the client is open, and that the "
                "workers have rejelly_nb and the agent's libraries, in the same versions as here"
            )
        self._failure = ClusterError(f"The job can't run on the Dask cluster: {reason}.")
        await self._drop_all(self._failure)

    async def _check_workers(self) -> None:
        if self._client.status != "running":
            raise ConnectionError(f"the client is {self._client.status}")
        addresses = await on_client(self._client, self._client.nthreads)
        for address, worker in list(self._workers.items()):
            if worker.task.status == "error":
                error = await on_client(self._client, worker.task.exception)
                if not isinstance(error, KilledWorker):
                    raise error
            if address not in addresses or worker.task.done() or worker.listening.done():
                lost = WorkerLostError(f"The worker at {address} died while it ran this row.")
                await self._workers.pop(address).close(lost)
            else:
                worker.link.send("ping")
        await self._start([address for address in addresses if address not in self._workers])

    async def _start(self, addresses: list[str]) -> None:
        """Start these workers together, so that the first doesn't take all the waiting rows."""
        names = [f"rejelly-{os.urandom(8).hex()}" for _ in addresses]
        links = [await Link.open(self._client, name, on_worker=False) for name in names]
        for address, name, link in zip(addresses, names, links, strict=True):
            task = self._client.submit(serve, self._plan, name, key=name, workers=[address])
            self._workers[address] = _Worker(link, task)

    async def _drop_all(self, reason: Exception) -> None:
        workers, self._workers = self._workers, {}
        await asyncio.gather(*(worker.close(reason) for worker in workers.values()))


def _packed_plan(agent: Agent[..., Any], model: ModelLike | None) -> bytes:
    context = in_run("map_agent")
    providers = {
        key: value for key, value in context.run.providers.items() if _can_send(key, value)
    }
    try:
        return pack(Plan(agent, model, dict(context.run.registry), dict(context.scope), providers))
    except Exception as error:
        raise ClusterError(
            f"{agent.id} can't be sent to the workers: {error}. Open connections, files and locks "
            "inside the agent, with equip_resource, rather than in variables that it uses."
        ) from error


def _can_send(key: str, provider: Any) -> bool:
    """Whether a provider can be pickled. If not, only warn, as the agent may not need it."""
    try:
        pack(provider)
    except Exception as error:
        warn(f"The resource {key!r} can't be sent to the workers, and stays behind: {error}")
        return False
    return True

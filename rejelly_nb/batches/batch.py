"""One batch: sending it exactly once, finding it again, and following it to its end."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from time import monotonic, time
from typing import TypeVar, cast

from rejelly_nb.batches.api import BatchApi, Result, Status
from rejelly_nb.core.events.types import BatchProgress
from rejelly_nb.core.values.json import parse_json
from rejelly_nb.errors import BatchError, NoBatchApiError, UnrecordedSpendError
from rejelly_nb.models.http.errors import BrokenConnection, ServerFault
from rejelly_nb.models.presets import Api
from rejelly_nb.store.batches import (
    KEPT_SECONDS,
    StoredBatch,
    StoredRequest,
    batches_out,
    forgetting_all,
    saving,
)
from rejelly_nb.store.journal import Journal

T = TypeVar("T")

SHORTEST_POLL_SECONDS = 0.25
LONGEST_POLL_SECONDS = 60
SECONDS_TO_APPEAR = 30  # how long a batch that was received may take to be listed
_NOT_FOUND = (404, 405, 410, 501)
_RETRIES_IF_NEVER_REACHED = 2

Fault = ServerFault | BrokenConnection


class Batch:
    """`status` is the provider's latest word. Once it `has_ended`, each request has a result."""

    def __init__(self, stored: StoredBatch, journal: Journal, cancels: bool) -> None:
        self.stored, self._journal, self._cancels = stored, journal, cancels
        self.status: Status | None = None
        self.is_recorded = bool(stored.sent_at)  # and so it may have reached the provider
        self._state = "being looked for" if self.is_recorded else "being sent"
        self.may_shrink = False  # whether it failed for its size, and smaller ones are to be tried
        self._lines: dict[str, bytes] = {}
        self._rest: Result | None = None
        self._ended_at: float | None = None
        self._was_reached = False
        self._api: BatchApi

    @property
    def has_ended(self) -> bool:
        return self._rest is not None

    @property
    def api(self) -> Api:
        """The API that its requests are written for."""
        return cast(Api, self.stored.api)

    def custom_id(self, key: str) -> str:
        return f"{self.stored.token}-{key}"

    def result_of(self, key: str) -> Result:
        assert self._rest
        line = self._lines.get(self.custom_id(key))
        return self._api.result_in(parse_json(line)) if line else self._rest

    def drop_result(self, key: str) -> None:
        self._lines.pop(self.custom_id(key), None)

    def progress(self) -> BatchProgress:
        stored, sent_at = self.stored, self.stored.sent_at or time()
        return BatchProgress(
            id=stored.id,
            model=stored.model,
            state=self._state,
            requests=stored.size,
            answered=self.status.answered if self.status else 0,
            seconds=(self._ended_at or time()) - sent_at,
            has_ended=self.has_ended,
        )

    async def send(
        self, api: BatchApi, lines: Sequence[bytes], requests: Sequence[StoredRequest]
    ) -> None:
        """All that is needed to find it is stored first, as the process may be killed meanwhile."""
        self._api, stored = api, self.stored
        try:
            newest = await self._patiently(lambda: anext(api.newest_first(), None))
            stored.newest_before = newest.created_at if newest else 0
            stored.file = await self._patiently(lambda: api.upload(stored, lines))
            for attempt in count():
                if await self._create(lines, requests, attempt < api.model.retries):
                    return
                await asyncio.sleep(_pause(attempt))
        except (ServerFault, BrokenConnection) as fault:
            raise self._error_for(fault) from None

    async def _create(
        self, lines: Sequence[bytes], requests: Sequence[StoredRequest], may_retry: bool
    ) -> bool:
        """Whether the batch now exists. If it doesn't, nothing of it is left in the store."""
        self._record(requests)
        try:
            with self._api.faults():
                self._note(await self._api.create(self.stored, lines))
            return True
        except (ServerFault, BrokenConnection) as fault:
            if _may_have_arrived(fault) and await self._find():
                return True
            self._journal.store.file.erase(forgetting_all(self.stored.token))
            self.is_recorded = False
            if not (may_retry and self._is_passing(fault)):
                raise
            return False

    def _record(self, requests: Sequence[StoredRequest]) -> None:
        self.stored.sent_at = time()
        self._journal.note_statements(saving(self.stored, requests))
        self._journal.commit()
        check_store(self._journal)
        self.is_recorded = True

    def _note(self, status: Status) -> None:
        self.status, self._state = status, status.state
        if self.stored.id is None:
            self.stored.id = status.id
            self._journal.store.file.write(*saving(self.stored))

    async def follow(self, api: BatchApi) -> None:
        """Wait until it has ended and its results are here."""
        self._api = api
        try:
            if self.stored.id or await self._find():
                await self._collect()
            else:
                self._end("never received", Result("cancelled" if self._cancels else "unsent"))
        except (ServerFault, BrokenConnection) as fault:
            if not _is_not_found(fault):
                raise self._error_for(fault) from None
            # A wrong key looks the same, and sending the requests again would then pay twice.
            if not (self._cancels or time() - self.stored.sent_at > KEPT_SECONDS):
                raise BatchError(
                    f"{self.stored.url} does not have the batch {self.stored.id}, or its results. "
                    'Use the key and project that sent it, or pass batch="cancel" to give it up.'
                ) from None
            self._end("given up", Result("lost"))

    async def _collect(self) -> None:
        api, id, must_cancel = self._api, str(self.stored.id), self._cancels
        began = monotonic()
        while True:
            self._note(status := await self._patiently(lambda: api.retrieve(id)))
            if status.rest:
                break
            if must_cancel and status.state != "cancelling":
                await self._cancel(id)
            must_cancel = False
            await asyncio.sleep(_poll_pause(monotonic() - began))
        self._lines = await self._download(status)
        self._end(status.state, status.rest)

    async def _cancel(self, id: str) -> None:
        try:
            await self._patiently(partial(self._api.cancel, id))
        except ServerFault as fault:
            if fault.status not in (400, 409):  # these mean that it has just ended
                raise

    def _end(self, state: str, rest: Result) -> None:
        self._state, self._rest, self._ended_at = state, rest, time()

    async def _download(self, status: Status) -> dict[str, bytes]:
        lines: dict[str, bytes] = {}
        for source in status.sources:
            lines.update(_by_custom_id(await self._patiently(partial(self._api.download, source))))
        return lines

    async def _find(self) -> bool:
        """Look for a batch whose id we never got. False means that the provider never made it."""
        began, others = monotonic(), set[str]()
        while True:
            self._state = "being looked for"
            is_late = monotonic() - began > SECONDS_TO_APPEAR
            is_late |= time() - self.stored.sent_at > self._api.model.timeout + SECONDS_TO_APPEAR
            unsure = []
            for status in await self._patiently(lambda: self._candidates(others)):
                if (is_ours := await self._is_ours(status)) is None:
                    unsure.append(status.id)
                elif is_ours:
                    self._note(status)
                    return True
                else:
                    others.add(status.id)
            if unsure:
                self._await_proof(unsure)
            elif is_late:
                return False
            await asyncio.sleep(_poll_pause(monotonic() - began))

    async def _candidates(self, others: set[str]) -> list[Status]:
        known = others | {batch.id for batch in batches_out(self._journal.store.file)}
        found = []
        async for status in self._api.newest_first():
            if status.created_at < self.stored.newest_before:
                break
            if status.id not in known:
                found.append(status)
        return found

    async def _is_ours(self, status: Status) -> bool | None:
        """With no file to go by, only the ids in its results can tell, so it must have ended."""
        if self.stored.file:
            return status.file == self.stored.file
        if status.size != self.stored.size:
            return False
        if not status.rest:
            return None
        return any(id.startswith(self.stored.token) for id in await self._download(status))

    def _await_proof(self, ids: list[str]) -> None:
        if self._cancels:
            raise BatchError(
                f"This job's batch is probably {' or '.join(ids)}, but that is certain only once "
                "it has ended, so it was not cancelled. Cancel it in the provider's console, and "
                "then run this again."
            )
        self._state = f"probably {ids[0]}, which is in progress"

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Retry a call that is safe to repeat. Once a batch is out, outlast any outage."""
        attempt = 0
        while True:
            try:
                with self._api.faults():
                    value = await call()
                self._was_reached = True
                return value
            except (ServerFault, BrokenConnection) as fault:
                retries = self._api.model.retries
                if not self._was_reached and isinstance(fault, BrokenConnection):
                    retries = min(retries, _RETRIES_IF_NEVER_REACHED)
                may_retry = attempt < retries or (self.is_recorded and self._was_reached)
                if not (may_retry and self._is_passing(fault)):
                    raise
            if self.is_recorded:
                self._state = "out of reach for now"
            await asyncio.sleep(_pause(attempt))
            attempt += 1

    def _is_passing(self, fault: Fault) -> bool:
        if isinstance(fault, BrokenConnection):
            return True
        error = fault.to_error("", self._api.model.endpoint, "", retries=1)
        return error.retries > 0 and fault.status not in (*_NOT_FOUND, 409)

    def _error_for(self, fault: Fault) -> Exception:
        if _is_not_found(fault):
            return NoBatchApiError(
                f"{self.stored.model} has no batch API at {self.stored.url}. "
                "Leave out batch=True, or use a server that has one."
            )
        return self._api.model.explain(fault)


def check_store(journal: Journal) -> None:
    if fault := journal.fault() or (journal.store.file.path is None and "it has no folder"):
        raise UnrecordedSpendError(
            f"No batch is sent, because it could not be found again: the store, "
            f"{journal.store.file.path}, can't be used ({fault}). Run the job again when that "
            "folder can be written, or set REJELLY_HOME to another."
        )


def _by_custom_id(results: bytes) -> Iterator[tuple[str, bytes]]:
    for line in results.split(b"\n"):
        with suppress(ValueError, LookupError, TypeError):  # its request then counts as lost
            yield str(parse_json(line)["custom_id"]), line


def _is_not_found(fault: Fault) -> bool:
    return isinstance(fault, ServerFault) and fault.status in _NOT_FOUND


def _may_have_arrived(fault: Fault) -> bool:
    if isinstance(fault, BrokenConnection):
        return fault.sent
    return not _is_not_found(fault) and ((fault.status or 500) >= 500 or fault.status == 408)


def _pause(attempt: int) -> float:
    return float(min(SHORTEST_POLL_SECONDS * 2 ** min(attempt, 20), LONGEST_POLL_SECONDS))


def _poll_pause(waited: float) -> float:
    """A tenth of the wait so far, so that asking adds little to it."""
    return min(max(waited / 10, SHORTEST_POLL_SECONDS), LONGEST_POLL_SECONDS)

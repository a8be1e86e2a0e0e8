"""A job in batches. Rows run until all are waiting, and then their requests leave as one wave."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from rejelly_nb.batches.desk import Desk
from rejelly_nb.batches.pool import Pool, current_row
from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.admission import Reservation
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.types import BatchProgress
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.core.prompting.chat_request import request_maker
from rejelly_nb.errors import NoBatchApiError
from rejelly_nb.models.remote.batched import innermost, why_no_batches
from rejelly_nb.render import batches as words
from rejelly_nb.store.batches import batches_out
from rejelly_nb.store.journal import Journal

STALL_SECONDS = 60  # after so long with no row moving, a wave leaves without the slow ones
DEADLOCK_SECONDS = 900  # and after so long, one row more than `concurrency` may work
QUIET_SECONDS = 0.05  # enough for the rows that were just woken to show it
_IDLE_SECONDS = 1
_SECONDS_BETWEEN_REPORTS = 30

Work = Callable[[int], Coroutine[Any, Any, None]]


class Waves:
    """A job calls `run_pool` inside `async with`, and passes its events to `note_event`.

    `salts` are those of its rows, by position. With `cancels`, nothing new is sent.
    """

    def __init__(
        self,
        journal: Journal,
        account: Account,
        salts: Mapping[int, str],
        model: ModelAdapter | None,
        cancels: bool,
    ) -> None:
        if model and (why := why_no_batches(model)):
            raise NoBatchApiError(
                f"{why}. Leave out batch=True, or use a model of OpenAI or Anthropic."
            )
        self._journal, self._account = journal, account
        self.salts = set(salts.values())  # a job in rounds narrows them to those of each round
        self._desk, self._model = Desk(journal, account, salts, cancels), model
        self._unclaimed = 0
        self._has_moved, self._reported = True, (0.0, list[str]())
        self.has_said_what_next = False
        if cancels:
            account.gates = (_NothingNew(), *account.gates)

    async def __aenter__(self) -> None:
        try:
            if self._model:
                self._desk.meet(innermost(self._model))
            await self._desk.pick_up()
        except BaseException:
            await self._desk.close()
            raise

    async def __aexit__(self, *_: object) -> None:
        await self._desk.close()

    def note_event(self, event: Event) -> None:
        if row := current_row.get(None):
            row.note_event(event)

    async def run_pool(self, take: Callable[[], int | None], work: Work, size: int) -> None:
        """Work on what `take` gives, until no row is left and their batches are all booked."""
        pool = Pool(partial(self._run_row, work), size)
        self._desk.on_change = pool.changed.send
        try:
            while True:
                # Rows that are begun get the room first, so that a cap leaves whole answers.
                is_held_back = bool(pool.rows) and any(a.waiting for a in self._account.chain)
                self._desk.advance()
                pool.advance((lambda: None) if is_held_back else take)
                if not (pool.rows or is_held_back or self._awaits_a_batch()):
                    return
                await self._wait_for_change(pool)
        finally:
            await pool.close()

    async def _run_row(self, work: Work, position: int) -> None:
        request_maker.set(self._desk.request)
        is_whole = False
        try:
            await work(position)
            is_whole = True
        finally:
            self._desk.note_row_end(position, is_whole)

    async def _wait_for_change(self, pool: Pool) -> None:
        still = monotonic() - pool.changed_at
        with suppress(TimeoutError):
            async with asyncio.timeout(QUIET_SECONDS if still < _IDLE_SECONDS else _IDLE_SECONDS):
                await pool.changed.wait()
        if pool.changed.is_set():
            self._has_moved = True
        elif pool.is_idle:
            self._desk.send_wave()
            self._book_unclaimed()
        elif still > STALL_SECONDS:
            self._desk.send_wave()
            if still > DEADLOCK_SECONDS:
                pool.unblock()

    def _book_unclaimed(self) -> None:
        for tickets in self._desk.followed():
            if tickets.batch.has_ended and not tickets.is_swept:
                self._unclaimed += tickets.book_unclaimed()

    def _awaits_a_batch(self) -> bool:
        """A batch with none of these rows is for another round of the job, which will book it."""
        return any(
            self._desk.cancels or not tickets.is_own or ticket.stored.salt in self.salts
            for tickets in self._desk.followed()
            for ticket in tickets.unbooked()
        )

    def has_news(self) -> bool:
        """Whether to report now. Each report is kept, and a job may wait for days."""
        states = [f"{each['state']} {each['answered']}" for each in self.progress()]
        (at, before), has_moved, self._has_moved = self._reported, self._has_moved, False
        if is_due := has_moved or states != before or monotonic() - at > _SECONDS_BETWEEN_REPORTS:
            self._reported = monotonic(), states
        return is_due

    def progress(self) -> list[BatchProgress]:
        return [tickets.progress() for tickets in self._desk.followed()]

    def remarks(self) -> Iterator[str]:
        desk, out = self._desk, batches_out(self._journal.store.file)
        ours = [each for each in out if each.token in desk.tickets_of]
        if ended := [each for each in self.progress() if each["has_ended"] and each["id"]]:
            yield words.used(ended)
        if self._unclaimed:
            yield words.unclaimed(self._unclaimed)
        if desk.unbatched and not desk.cancels:
            yield words.unbatched(sorted(desk.unbatched))
        if running := [each for each in ours if desk.tickets_of[each.token].model]:
            yield words.left_running(running)
        elif desk.cancels and not ours:
            yield words.cancelled(bool(ended))
        self.has_said_what_next = bool(running) or desk.cancels
        if unreached := [each for each in ours if each not in running]:
            yield words.unreached(unreached)
        if others := [each for each in out if each not in ours]:
            yield words.of_other_jobs(others)


class _NothingNew:
    """A gate that stops the calls which are not for a batch, such as those of `embed`."""

    async def admit(self, claim: Claim) -> Reservation:
        raise asyncio.CancelledError

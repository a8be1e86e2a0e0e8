"""Where a job's requests are handed in: each is found in an earlier batch, or sent in a new one."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, cast

from rejelly_nb.batches.batch import Batch, check_store
from rejelly_nb.batches.request import BatchRequest
from rejelly_nb.batches.sender import Sender
from rejelly_nb.batches.tickets import Ticket, Tickets
from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.usage import lock
from rejelly_nb.core.events.bus import log
from rejelly_nb.core.llm.adapter import ModelAdapter, model_name
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.prompting.chat_request import ChatRequest
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.runtime.models import to_adapter
from rejelly_nb.core.runtime.request import Attempts
from rejelly_nb.core.tasks import cancel_and_wait
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.errors import BatchError, ModelConfigError
from rejelly_nb.models.remote.batched import BatchedModel, why_no_batches
from rejelly_nb.models.remote.model import RemoteModel
from rejelly_nb.store.batches import (
    BatchLock,
    StoredBatch,
    batches_out,
    batches_with,
    requests_of,
    tidying,
)
from rejelly_nb.store.journal import Journal

_LOCK_POLL_SECONDS = 0.1


class Desk:
    """`tickets_of` has the tickets of each batch that this run has sent or picked up, by its token.

    Rows may call it from any thread. It starts tasks only in `advance` and `send_wave`.
    """

    def __init__(
        self, journal: Journal, account: Account, salts: Mapping[int, str], cancels: bool
    ) -> None:
        check_store(journal)
        self._journal, self._account, self._salts = journal, account, salts
        self.cancels = cancels
        self.tickets_of: dict[str, Tickets] = {}
        self.unbatched: set[str] = set()  # the names of models that were called as usual
        self.on_change: Callable[[], None] = lambda: None
        self._models: dict[int, BatchedModel] = {}
        self._senders: dict[bytes, Sender] = {}
        self._sender_of: dict[BatchedModel, Sender] = {}
        self._to_follow: list[Tickets] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._keys: dict[int, dict[str, Ticket | None]] = {}  # those in use, by the row's position

    def request(
        self,
        attempts: Attempts,
        model: ModelAdapter,
        messages: Sequence[Message],
        options: StreamOptions,
        may_call_others: bool = False,
    ) -> ChatRequest:
        if why_no_batches(model):
            self.unbatched.add(model_name(model))
            return ChatRequest(attempts, model, messages, options, may_call_others)
        return BatchRequest(self, attempts, self.meet(model), messages, options, may_call_others)

    def meet(self, model: ModelAdapter) -> BatchedModel:
        """Get ready to send the model's batches, and to follow those that it has out."""
        with lock:
            if (batched := self._models.get(id(model))) is None:
                batched = BatchedModel(cast(RemoteModel, model))
                # A row may make its model anew, and equal ones must share their batches.
                kind = dumps([*_address(batched), type(model).__name__, batched.headers()])
                if kind not in self._senders:
                    self._senders[kind] = Sender(batched)
                self._models[id(model)], self._sender_of[batched] = batched, self._senders[kind]
                self._match(batched)
            return batched

    def _match(self, model: BatchedModel) -> None:
        for tickets in self.tickets_of.values():
            if (tickets.batch.stored.model, tickets.batch.stored.url) == _address(model):
                self._follow_with(model, tickets)

    def _follow_with(self, model: BatchedModel, tickets: Tickets) -> None:
        if tickets.model is None:
            tickets.model = model
            if tickets.is_own:
                tickets.take_room()
            self._to_follow.append(tickets)

    async def pick_up(self) -> None:
        """Take over the batches that earlier runs of this job left out."""
        if not self._take_over_own():
            log.warning("Another job is following this one's batch. Waiting for it.")
            while not self._take_over_own():
                await asyncio.sleep(_LOCK_POLL_SECONDS)
        for model in list(self._models.values()):
            self._match(model)
        for tickets in list(self.tickets_of.values()):
            if tickets.model is None:
                self._meet_by_name(tickets)

    def _take_over_own(self) -> bool:
        """Whether it has them all. They are read afresh, as their follower may have found an id."""
        return all(
            stored.token in self.tickets_of or self._take_over(stored)
            for stored in batches_out(self._journal.store.file)
            if stored.job == self._journal.job
        )

    def _meet_by_name(self, tickets: Tickets) -> None:
        """Find a batch's model by its name, in case an edit has left no row that uses it.

        The stored URL is only compared with that model's, so that no key is ever sent to it.
        """
        with suppress(ModelConfigError):
            if not why_no_batches(model := to_adapter(tickets.batch.stored.model)):
                self.meet(model)

    def _take_over(self, stored: StoredBatch) -> Tickets | None:
        file = self._journal.store.file
        assert file.path
        if not (held := BatchLock(file.path, stored.token)).take():
            return None
        batch = Batch(stored, self._journal, self.cancels)
        tickets = self.tickets_of[stored.token] = Tickets(batch, self._journal, self._account, held)
        for request in requests_of(file, stored.token):
            tickets.add(request)
        return tickets

    def claim_key(self, request: BatchRequest, identity: bytes) -> Ticket | None:
        """Identical requests, as when middleware samples twice, are told apart by their number."""
        request.salt = salt = self._salts[request.position]
        with lock:
            used = self._keys.setdefault(request.position, {})
            keys = (digest(b"%b %b %d" % (salt.encode(), identity, n)) for n in count())
            request.key = key = next(key for key in keys if key not in used)
            if ticket := self._ticket_for(key):
                self._follow_with(request.model, ticket.tickets)
            used[key] = None
            return ticket

    def _ticket_for(self, key: str) -> Ticket | None:
        """It may be in the batch of another job, such as this one with a row more."""
        for stored in batches_with(self._journal.store.file, key):
            tickets = self.tickets_of.get(stored.token) or self._take_over(stored)
            if not tickets:
                raise BatchError(
                    f"This row is in a batch of {stored.name} that another job is following, so it "
                    "is not sent twice. Run this job again once that one has ended or is stopped."
                )
            if key in tickets.by_key:
                return tickets.by_key[key]
        return None

    def gather(self, request: BatchRequest) -> None:
        with lock:
            self._sender_of[request.model].gathered[request.wire.api].append(request)

    def note_end(self, request: BatchRequest, is_answered: bool) -> None:
        with lock:
            used = self._keys.get(request.position, {})
            if is_answered:
                used[request.key] = request.ticket
            else:  # so that its next attempt has its key
                used.pop(request.key, None)

    def note_row_end(self, position: int, is_whole: bool) -> None:
        """A row that ran to an end has stored or rejected its replies, so its tickets can go."""
        for key, ticket in self._keys.pop(position, {}).items():
            if is_whole and ticket and key in ticket.tickets.by_key:
                ticket.forget()

    def advance(self) -> None:
        """Follow the batches that were picked up, and raise if any can't be sent or followed."""
        while self._to_follow:
            self._start(self._follow(self._to_follow.pop(0)))
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.discard(task)
            task.result()

    def send_wave(self) -> None:
        for sender in list(self._senders.values()):
            while api := sender.next_api():
                with lock:
                    self._cut_batch(sender, api)

    def _cut_batch(self, sender: Sender, api: str) -> None:
        journal, model, token = self._journal, sender.api.model, os.urandom(8).hex()
        name = in_run("map_agent").run.run.name
        stored = StoredBatch(token, journal.job, name, *_address(model), api, size=0)
        tickets = self._take_over(stored)
        assert tickets
        tickets.model, lines = model, []
        for request, line in sender.fill(tickets.batch):
            request.put_in(tickets.add(request.as_stored(token)))
            lines.append(line)
        if lines:
            self._start(self._send(tickets, sender, lines))
        else:
            self.tickets_of.pop(token).close()

    async def _send(self, tickets: Tickets, sender: Sender, lines: list[bytes]) -> None:
        async with sender.one_upload:
            requests = [ticket.stored for ticket in tickets.by_key.values()]
            await tickets.batch.send(sender.api, lines, requests)
        lines.clear()
        await self._follow(tickets)

    async def _follow(self, tickets: Tickets) -> None:
        assert tickets.model
        sender = self._sender_of[tickets.model]
        await tickets.batch.follow(sender.api)
        sender.note_end(tickets.batch)
        tickets.wake_rows()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(lambda _: self.on_change())

    def followed(self) -> Iterator[Tickets]:
        return (tickets for tickets in list(self.tickets_of.values()) if tickets.model)

    async def close(self) -> None:
        try:
            await cancel_and_wait(self._tasks)
        finally:
            self._journal.note_statements(tidying())
            self._journal.commit()  # before the locks go, so that no other run books these again
            for tickets in self.tickets_of.values():
                tickets.close()
        for sender in self._senders.values():
            await sender.api.close()


def _address(model: BatchedModel) -> tuple[str, str]:
    return model_name(model), model.endpoint.url

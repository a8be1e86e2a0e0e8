"""A job's requests in batches: which row is waiting for each, and the room that each holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import cast

from rejelly_nb.batches.api import Result
from rejelly_nb.batches.batch import Batch
from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.admission import Reservation
from rejelly_nb.core.budget.usage import Amount, Usage, UsageRecord, lock, nano_usd
from rejelly_nb.core.events.types import BatchProgress
from rejelly_nb.core.llm.adapter import cost_of
from rejelly_nb.core.runtime.booking import book, new_record
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.models.remote.batched import BatchedModel
from rejelly_nb.store.batches import (
    BatchLock,
    StoredRequest,
    charging,
    forgetting,
    marking_booked,
    read_origin,
)
from rejelly_nb.store.journal import Journal
from rejelly_nb.store.ledger import ledger


@dataclass(slots=True, eq=False)
class Ticket:
    """A request in a batch. It has a `wake` while a row is waiting for it.

    Its room under the caps is in `hold`, unless the row that sent it still has that reserved.
    """

    stored: StoredRequest
    tickets: "Tickets"
    is_booked: bool = False
    wake: Callable[[], None] | None = None
    hold: Reservation | None = None

    def take_room(self) -> None:
        if not (self.hold or self.is_booked):
            self.hold = self.tickets.account.hold(self.stored.held)

    def give_room_back(self) -> None:
        hold, self.hold = self.hold, None
        if hold:
            hold.release()

    def note_booking(self, keep: bool) -> None:
        """Call just before booking it, so that one transaction has both.

        A ticket is kept while its reply is stored nowhere but with the provider.
        """
        self.is_booked = True
        if keep:
            self.tickets.journal.note_statements([marking_booked(self.stored)])
        else:
            self.forget()

    def forget(self) -> None:
        self.tickets.journal.note_statements([forgetting(self.stored)])
        self.tickets.by_key.pop(self.stored.key, None)
        self.tickets.batch.drop_result(self.stored.key)


@dataclass(slots=True, eq=False)
class Tickets:
    """The tickets of one batch, which this run has locked.

    `model` is set once it is being followed.
    """

    batch: Batch
    journal: Journal
    account: Account
    lock: BatchLock
    model: BatchedModel | None = None
    by_key: dict[str, Ticket] = field(default_factory=dict)
    is_swept: bool = False  # whether all that no row is waiting for have been booked
    most_nano_usd: int = 0

    @property
    def is_own(self) -> bool:
        return self.batch.stored.job == self.journal.job

    def add(self, stored: StoredRequest) -> Ticket:
        self.most_nano_usd += stored.held_nano_usd if stored.bound else 0
        self.by_key[stored.key] = ticket = Ticket(stored, self, bool(stored.is_booked))
        return ticket

    def progress(self) -> BatchProgress:
        progress = self.batch.progress()
        if self.most_nano_usd:
            progress["most_nano_usd"] = self.most_nano_usd
        return progress

    def unbooked(self) -> Iterator[Ticket]:
        return (ticket for ticket in list(self.by_key.values()) if not ticket.is_booked)

    def take_room(self) -> None:
        """Turn what the batch owes into reservations. Calls can wait for these to be given back."""
        with lock:
            for account in self.account.chain:
                account.owe(self.batch.stored.token, Amount())
            for ticket in self.unbooked():
                ticket.take_room()

    def wake_rows(self) -> None:
        for ticket in list(self.by_key.values()):
            if ticket.wake:
                ticket.wake()

    def book_unclaimed(self) -> int:
        """Book the replies that no row has asked for, as after an edit. Returns how many."""
        self.is_swept, paid = True, 0
        for ticket in self.unbooked():
            if not ticket.wake:
                result = self.batch.result_of(ticket.stored.key)
                ticket.note_booking(keep=result.ending == "answered")
                if result.ending in ("answered", "lost"):
                    self._book(self._record_of(ticket.stored, result))
                    paid += 1
                ticket.give_room_back()
        return paid

    def _record_of(self, request: StoredRequest, result: Result) -> UsageRecord:
        assert self.model
        origin = read_origin(request.origin)
        estimate = Usage(origin.pop("prompt_tokens"))
        counted = self.model.usage_in(self.batch.api, result.body)
        record = new_record(in_run("map_agent"), self.model, counted or estimate)
        record.update(cast(UsageRecord, origin))
        record["costs"], record["outcome"] = cost_of(self.model, counted or estimate), "failed"
        record["status"], record["estimated"] = "cancelled", counted is None
        details = {"tier": counted.tier} if counted else {"at_most": list(request.held[:2])}
        record["details"] = (record["details"] or {}) | details
        return record

    def _book(self, record: UsageRecord) -> None:
        if self.is_own:
            book(in_run("map_agent"), record)
            return
        # It counts against the job that sent it, and not against this one.
        stored, context = self.batch.stored, in_run("map_agent")
        record["run_id"] = record["root_id"] = stored.token
        record["job"], spent = stored.name, nano_usd(record["costs"] or {})
        ledger.add(record)
        self.journal.note_usage(record)
        self.journal.note_statements([charging(stored.job, stored.token, spent)])
        for above in context.account.chain[1:2]:
            above.book(record)

    def close(self) -> None:
        """Leave what is still out as owed, on the kernel's account too."""
        owed = Amount()
        with lock:
            for ticket in self.unbooked() if self.batch.is_recorded else ():
                owed = owed.plus(ticket.stored.held)
            # Another job's batch counts only against the accounts above this job's.
            for account in self.account.chain[0 if self.is_own else 1 :]:
                account.owe(self.batch.stored.token, owed)
            for ticket in list(self.by_key.values()):
                ticket.give_room_back()
        self.lock.release()

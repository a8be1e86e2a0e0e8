"""The one writer of the ledger, which also decides what reaches the store."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from rejelly_nb import store
from rejelly_nb.core.budget.lengths import ReplyLengths
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.types import RejectedData
from rejelly_nb.store.ledger import ledger

if TYPE_CHECKING:
    from rejelly_nb.store.journal import Journal

_journal: ContextVar["Journal | None"] = ContextVar("rejelly_journal", default=None)


class Recorder:
    """A script stores only its jobs. A notebook turns `stores_every_run` on."""

    stores_every_run = False

    def note_usage(self, event: Event[UsageRecord]) -> None:
        ledger.add(event.data)
        if journal := _journal.get():
            journal.note_usage(event.data)
        elif self.stores_every_run:
            store.open_store().add_usage(event.data)

    def note_rejection(self, event: Event[RejectedData]) -> None:
        for time, request in event.data.get("booked", ()):
            ledger.reject(time, request)
            if journal := _journal.get():
                journal.note_rejection(time, request)
            elif self.stores_every_run:
                store.open_store().reject(time, request)

    def reply_lengths(self, record: UsageRecord) -> ReplyLengths:
        journal = _journal.get()
        return (journal.store if journal else store.open_store()).reply_lengths(record)

    def writes_through(self, journal: "Journal") -> bool:
        return _journal.get() is journal

    @contextmanager
    def through(self, journal: "Journal") -> Iterator[None]:
        """In this block, usage is stored in the same transactions as a job's replies."""
        outer = _journal.get()
        _journal.set(journal if journal.reuse else outer)
        try:
            yield
        finally:
            _journal.set(outer)


recorder = Recorder()

"""A job's cap, and storing what the job spends so that a resumed run still counts it."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import dataclass

from rejelly_nb.core.budget.account import Account, Cap
from rejelly_nb.core.budget.admission import Reservation, Reservations
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import UsageRecord, lock, unconfirmed_in
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.runtime.run_with import enclosing_account
from rejelly_nb.core.tasks import first_in_group
from rejelly_nb.core.values.wording import NANO_PER_USD, format_usd
from rejelly_nb.errors import BudgetExceededError, UnrecordedSpendError
from rejelly_nb.jobs.throttle import Throttle
from rejelly_nb.render.jobs import HELD_BACK
from rejelly_nb.store.batches import owed_by
from rejelly_nb.store.journal import Journal, ProvisionalRow
from rejelly_nb.store.recorder import recorder

_ROWS_TO_TRUST_A_MEAN = 100


class JobBudget:
    """The job's run books on `account`, and must pass its usage events to `note_usage`.

    It is also the last gate that a request passes. It stores the request as unconfirmed, which is
    what it stays if the process is killed.
    """

    def __init__(self, journal: Journal, cap: Cap, throttle: Throttle) -> None:
        self._journal = journal
        self._spent_earlier, self._unconfirmed_earlier = journal.earlier_spend()
        self._in_flight = 0  # in nano-dollars
        self._waits: list[bool] = []  # at each report, whether a dollar cap held a call back
        self.refusal: BudgetExceededError | None = None
        self.account = Account("this job", enclosing_account(cap), cap, gates=(throttle, self))
        self.account.carry_over(self._spent_earlier, self._unconfirmed_earlier)
        for batch, amount in owed_by(journal.store.file, journal.job).items():
            self.account.owe(batch, amount)
        journal.follow_spend(self._spend_of_this_run)

    def _spend_of_this_run(self) -> tuple[int, int]:
        """What it has spent, and has unconfirmed. If the store was deleted, that of all runs."""
        with lock:
            spent = self.account.spent.nano_usd
            unconfirmed = self.account.unconfirmed.nano_usd + self._in_flight
            unconfirmed -= self.account.owed.nano_usd  # that is stored with each batch
        if self._journal.was_deleted:
            return spent, unconfirmed
        earlier = self._spent_earlier.nano_usd, self._unconfirmed_earlier.nano_usd
        return spent - earlier[0], unconfirmed - earlier[1]

    def look_ahead(self, rows_left: int, rows_paid: int, concurrency: int) -> None:
        """Tell the caps how much work is left, so that they keep enough room for it."""
        account = self.account
        account.rows_left, account.peers = rows_left, min(concurrency, rows_left)
        if rows_paid >= _ROWS_TO_TRUST_A_MEAN:
            account.nano_usd_to_finish = account.spent.nano_usd / rows_paid * rows_left

    async def admit(self, claim: Claim) -> Reservation:
        if claim.in_batch:  # it is stored with its batch
            return Reservations()
        record = claim.mark_unconfirmed(claim.record)
        call = _Sending(self, unconfirmed_in(record).nano_usd)
        if not call.nano_usd:
            return call
        with lock:
            self._in_flight += call.nano_usd
        if recorder.writes_through(self._journal):
            call.ledger_row = self._journal.note_sending(record)
        try:
            if self._journal.reuse:
                self._journal.commit_soon()
                await asyncio.sleep(0)
                self._check_store()
        except BaseException:
            call.release()
            raise
        return call

    def _check_store(self) -> None:
        if self.cap_nano_usd is not None and (fault := self._journal.fault()):
            raise UnrecordedSpendError(
                f"The job has stopped, because it can't record what it spends in "
                f"{self._journal.store.file.path}: {fault}. A restart would spend the cap again. "
                "Run it again when that folder can be written, or set REJELLY_HOME to another. "
                "With reuse=False, nothing is stored and the cap covers one run."
            )

    def leave(self, call: "_Sending", is_answered: bool) -> None:
        with lock:
            self._in_flight -= call.nano_usd
        if call.ledger_row:
            self._journal.note_answered(call.ledger_row)
        # A good reply is about to be stored, and its usage goes into the same transaction.
        if not is_answered:
            self._journal.commit()

    def note_usage(self, event: Event[UsageRecord]) -> None:
        if event.data["type"] != "model":
            self._journal.commit()

    def check_refusal(self, error: BaseException | None) -> bool:
        """Whether the error came from a cap on or above the job, rather than one inside the row."""
        if not isinstance(error := first_in_group(error), BudgetExceededError):
            return False
        for cap in (account.cap for account in self.account.chain):
            limits = {"usd": cap.nano_usd / NANO_PER_USD, "tokens": cap.tokens, "calls": cap.calls}
            if limits[error.kind] == error.limit:
                self.refusal = error
                return True
        return False

    @property
    def cap_nano_usd(self) -> int | None:
        cap = self.account.cap.nano_usd
        return None if cap == math.inf else int(cap)

    @property
    def spent_nano_usd(self) -> int:
        """What this run has cost. With a cap, it is the confirmed spend of all runs of the job."""
        account = self.account
        return account.usage().nano_usd if self.cap_nano_usd is None else account.spent.nano_usd

    @property
    def unconfirmed_nano_usd(self) -> int:
        """What the cap counts besides."""
        return 0 if self.cap_nano_usd is None else self.account.unconfirmed.nano_usd

    def is_holding_back(self) -> bool:
        """Whether a call is waiting for room under a dollar cap. `remarks` uses the results."""
        capped = (account for account in self.account.chain if account.cap.nano_usd < math.inf)
        self._waits.append(any(account.waiting for account in capped))
        return self._waits[-1]

    def remarks(self, is_complete: bool) -> Iterator[str]:
        if self.cap_nano_usd is not None and (spent := self._spent_earlier.nano_usd):
            yield f"The cap also counts {format_usd(spent)} spent earlier."
        if self.refusal:
            yield str(self.refusal)
            return
        if unconfirmed := self.unconfirmed_nano_usd:
            yield f"Calls with no final count hold {format_usd(unconfirmed)} of the cap."
        # Any job's first calls go few at a time, so one that was stopped may have seen only those.
        if is_complete and sum(self._waits) * 2 > len(self._waits):
            yield f"It ran slowly, as {HELD_BACK}."


@dataclass(slots=True)
class _Sending:
    """A call in flight, and the most that it can cost."""

    budget: JobBudget
    nano_usd: int
    ledger_row: ProvisionalRow | None = None

    def settle(self, record: UsageRecord) -> None:
        self.budget.leave(self, record["status"] == "ok")

    def release(self) -> None:
        self.budget.leave(self, False)

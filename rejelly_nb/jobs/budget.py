"""A job's cap, and storing what the job spends so that a resumed run still counts it."""

import math
import os
from collections.abc import Iterator
from functools import partial

from rejelly_nb.core.budget.account import Account, Cap
from rejelly_nb.core.budget.admission import Claim, Hold, Reservation, lock
from rejelly_nb.core.budget.usage import Amount, UsageRecord
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.runtime.run_with import enclosing_account
from rejelly_nb.core.values.wording import NANO_PER_USD, format_usd
from rejelly_nb.errors import BudgetExceededError
from rejelly_nb.jobs.throttle import Throttle
from rejelly_nb.render.jobs import HELD_BACK
from rejelly_nb.store.journal import Journal


class JobBudget:
    """The job's run books on `account`, and must pass its usage events to `note_usage`.

    It is also the last gate that a request passes. It stores the request's worst-case cost, which
    the cap then counts if the process is killed.
    """

    def __init__(self, journal: Journal, cap: Cap, throttle: Throttle) -> None:
        self._journal, self._attempt = journal, os.urandom(8).hex()
        self._spent_earlier, self._lost_earlier = journal.earlier_spend()
        self._carried = self._spent_earlier.plus(self._lost_earlier)
        self._in_flight = Amount()
        self._waits: list[bool] = []  # at each report, whether a dollar cap held a call back
        self.refusal: BudgetExceededError | None = None
        self.account = Account("this job", enclosing_account(), cap, gates=(throttle, self))
        self.account.carry_over(self._carried)

    async def admit(self, claim: Claim) -> Reservation:
        worst = claim.amount(claim.output_tokens)
        with lock:
            self._in_flight = self._in_flight.plus(worst)
        if worst.nano_usd:
            self._note_spend()
            self._journal.commit()
        return Hold(partial(self._leave, worst))

    def _leave(self, worst: Amount) -> None:
        with lock:
            self._in_flight = self._in_flight.minus(worst)
        self._note_spend()

    def note_usage(self, event: Event[UsageRecord]) -> None:
        self._note_spend()
        # A good reply is about to be stored, and its usage goes into the same transaction.
        if event.data["type"] != "model" or event.data["status"] != "ok":
            self._journal.commit()

    def _note_spend(self) -> None:
        spent_now = self.account.spent.minus(self._carried)
        self._journal.note_spend(self._attempt, spent_now, self._in_flight)

    def flush(self) -> None:
        self._note_spend()
        self._journal.flush()

    def check_refusal(self, error: BaseException | None) -> bool:
        """Whether the error came from a cap on or above the job, rather than one inside the row."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, BudgetExceededError):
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
        """What this run has spent. With a cap, it includes what earlier runs spent."""
        spent = self.account.spent.nano_usd
        return spent - self._carried.nano_usd if self.cap_nano_usd is None else spent

    def is_holding_back(self) -> bool:
        """Whether a call is waiting for room under a dollar cap. `remarks` uses the results."""
        capped = (account for account in self.account.chain if account.cap.nano_usd < math.inf)
        self._waits.append(any(account.waiting for account in capped))
        return self._waits[-1]

    def remarks(self) -> Iterator[str]:
        if self.cap_nano_usd is not None:
            if spent := self._spent_earlier.nano_usd:
                yield f"The cap also counts {format_usd(spent)} spent earlier."
            if lost := self._lost_earlier.nano_usd:
                yield f"Calls in flight at a kill count at their worst case, {format_usd(lost)}."
        if self.refusal:
            yield str(self.refusal)
        elif sum(self._waits) * 2 > len(self._waits):
            yield f"It ran slowly, as {HELD_BACK}."

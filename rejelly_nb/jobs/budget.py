"""A job's money: its cap, what earlier runs of it spent, and getting both into the store."""

import math
import os
from collections.abc import Iterator

from rejelly_nb.core.budget.account import NO_CAP, Account, Cap
from rejelly_nb.core.events.bus import Event, EventBus
from rejelly_nb.core.runtime.run_with import enclosing_account
from rejelly_nb.core.values.wording import NANO_PER_USD, format_usd
from rejelly_nb.errors import BudgetExceededError
from rejelly_nb.jobs.throttle import Gate
from rejelly_nb.render.jobs import HELD_BACK
from rejelly_nb.store.journal import Journal, Spend


class Books:
    """The job's run must book on `account`, and report to `bus`."""

    def __init__(self, journal: Journal, cap: Cap, writes_ledger: bool) -> None:
        self._journal, self._writes_ledger = journal, writes_ledger
        self._earlier = journal.earlier_spend()
        self._attempt = os.urandom(8).hex()
        self.reused_tools = 0
        self._waits: list[bool] = []  # at each report, whether a dollar cap held a call back
        self.refusal: BudgetExceededError | None = None
        self.gate = Gate(enclosing_account(), self._before_sending)
        self.account = Account("this job", self.gate, cap)
        self.account.spent[0] = sum(self._earlier)
        self.bus = EventBus()
        self.bus.subscribe("budget:update", self._booked)
        self.bus.subscribe("model:call:end", self.gate.call_ended)
        self.bus.subscribe("tool:call:end", self._tool_ended)

    def flush(self) -> None:
        self._note_spend()
        self._journal.flush()

    def check_refusal(self, error: BaseException | None) -> bool:
        """Whether a cap on the job, or around it, refused a row, rather than one of the row's."""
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

    def figures(self) -> dict[str, float | None]:
        """For `job:progress`. Beside a cap, the spend is all that the cap counts."""
        cap = self.account.cap.nano_usd
        capped = (account for account in self.account.chain if account.cap.nano_usd < math.inf)
        self._waits.append(any(account.waiting for account in capped))
        return {
            "held_back": self._waits[-1],
            "spent_nano_usd": self._note_spend().spent
            if cap == math.inf
            else self.account.spent[0],
            "saved_nano_usd": sum(item.saved_nano_usd for item in self.account.usage().items),
            "cap_nano_usd": None if cap == math.inf else cap,
        }

    def remarks(self) -> Iterator[str]:
        spent, held = self._earlier if self.account.cap is not NO_CAP else Spend()
        if spent:
            yield f"The cap also counts {format_usd(spent)} spent earlier."
        if held:
            yield f"Calls in flight at a kill count at their worst case, {format_usd(held)}."
        if self.refusal:
            yield str(self.refusal)
        elif sum(self._waits) * 2 > len(self._waits):
            yield f"It ran slowly, as {HELD_BACK}."

    def _before_sending(self) -> None:
        if self._note_spend().held:
            self._journal.commit()

    def _booked(self, event: Event) -> None:
        record = event.data
        if self._writes_ledger:
            self._journal.note_usage(record)
        self._note_spend()
        if record["type"] != "model" or record["status"] != "ok":  # else its reply commits it
            self._journal.commit()

    def _tool_ended(self, event: Event) -> None:
        self.reused_tools += bool(event.data.get("reused"))

    def _note_spend(self) -> Spend:
        spend = Spend(self.account.spent[0] - sum(self._earlier), self.gate.held_nano_usd)
        self._journal.note_spend(self._attempt, spend)
        return spend

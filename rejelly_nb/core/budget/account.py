"""Accounts: where usage is booked and caps hold. They nest: kernel, job, run, agent."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import NamedTuple

from rejelly_nb.core.budget.admission import Admission, Claim, Hold, Reservation, WaitingLine, lock
from rejelly_nb.core.budget.usage import Amount, UsageRecord, UsageStats, usd_to_nano
from rejelly_nb.core.values.wording import NANO_PER_USD, format_usd, qualified_name
from rejelly_nb.errors import BudgetExceededError, UnpricedModelError


class Cap(NamedTuple):
    """Limits on the fields of `Amount`, in the same order. Infinity means no limit."""

    nano_usd: float = math.inf
    tokens: float = math.inf
    calls: float = math.inf

    @classmethod
    def of(
        cls, usd: float | None = None, tokens: int | None = None, calls: int | None = None
    ) -> "Cap":
        for limit in (usd, tokens, calls):
            number = isinstance(limit, Real) and not isinstance(limit, bool)
            if limit is not None and not (number and 0 <= limit < math.inf):
                raise ValueError(f"A cap must be a number, 0 or more, not {limit!r}.")
        limits = (None if usd is None else usd_to_nano(usd), tokens, calls)
        return cls(*(math.inf if limit is None else limit for limit in limits))

    def tightened(self, other: "Cap") -> "Cap":
        return Cap(*map(min, self, other))

    def to_json(self) -> dict[str, float]:
        return {key: limit for key, limit in self._asdict().items() if limit < math.inf}


NO_CAP = Cap()
_MAX_WAITING = 64


class Tally:
    """Thread-safe running totals. Records are summed lazily, since most totals are never read."""

    __slots__ = ("_totals", "_waiting")

    def __init__(self) -> None:
        self._waiting: list[UsageRecord] = []
        self._totals: UsageStats | None = None

    def add(self, record: UsageRecord) -> None:
        self._waiting.append(record)
        if len(self._waiting) > _MAX_WAITING:
            self.read()

    def read(self) -> UsageStats:
        with lock:
            self._totals = self._totals or UsageStats()
            for record in (added := self._waiting[:]):
                self._totals.add(record)
            del self._waiting[: len(added)]
            return self._totals.copy()


class Account:
    """Usage of one kernel, job, run or agent, and the cap on it.

    `gates` are further admissions that a call must pass before it is sent, such as a job's
    throttle.
    """

    def __init__(
        self,
        label: str,
        parent: "Account | None" = None,
        cap: Cap = NO_CAP,
        gates: Sequence[Admission] = (),
    ) -> None:
        self.label, self.cap, self.gates = label, cap, gates
        self.chain: tuple[Account, ...] = (self, *parent.chain) if parent else (self,)
        self.listeners: list[Callable[[UsageRecord], None]] = []
        self._usage = Tally()
        self._spent = self._held = Amount()
        self._line: WaitingLine | None = None
        self._calls_by_depth: dict[int, int] = {}  # of those in flight

    @property
    def spent(self) -> Amount:
        """All that counts against the cap, besides the calls in flight."""
        return self._spent

    @property
    def waiting(self) -> bool:
        """Whether a call is waiting for room under this account's cap."""
        return bool(self._line)

    def usage(self) -> UsageStats:
        return self._usage.read()

    def book(self, record: UsageRecord) -> None:
        """Add a record to this account and all above it."""
        amount = Amount.of(record)
        with lock:
            for account in self.chain:
                account._usage.add(record)
                account._spent = account._spent.plus(amount)

    def carry_over(self, amount: Amount) -> None:
        """Count spending from elsewhere, such as an earlier run of a job, against this cap."""
        with lock:
            self._spent = self._spent.plus(amount)

    def admissions(self) -> list[Admission]:
        """The caps and gates that a call must pass. Their order is fixed, to prevent deadlock."""
        caps: list[Admission] = []
        gates: list[Admission] = []
        for account in self.chain:
            if account.cap is not NO_CAP:
                caps.append(account)
            gates += account.gates
        return caps + gates

    def refuse_if_spent(self, make_claim: Callable[[], Claim]) -> None:
        """Raise now if no wait could make room for the call under every cap."""
        if capped := [account for account in self.chain if account.cap is not NO_CAP]:
            claim = make_claim()
            least = claim.amount(claim.least_output)
            with lock:
                for account in capped:
                    if not account._fits(least.minus(account._held)):
                        raise account._exceeded(least)

    async def admit(self, claim: Claim) -> Reservation:
        """Reserve the claim's worst case. If calls in flight leave no room for it, wait in line."""
        with lock:
            if self._line is None:
                self._line = WaitingLine()
        return await self._line.join(claim, self._try_admit)

    def _try_admit(self, claim: Claim) -> Reservation | None:
        worst = claim.amount(claim.output_tokens)
        in_dollars = self.cap.nano_usd < math.inf
        if in_dollars and not worst.nano_usd and claim.price(claim.output_tokens) is None:
            raise UnpricedModelError(
                f"{qualified_name(claim.provider, claim.model)} has no known price, so the dollar "
                f"cap on {self.label} can't hold. Give it one, in dollars per million tokens: "
                "OpenAIModel(..., price=Price(input=0.25, output=2))."
            )
        if not self._fits(worst):
            if self._may_wait(claim):
                return None
            worst = self._shrink(claim)
        claim.bounded |= self.cap.tokens < math.inf or (in_dollars and worst.nano_usd > 0)
        self._held = self._held.plus(worst)
        self._calls_by_depth[claim.depth] = self._calls_by_depth.get(claim.depth, 0) + 1
        return Hold(partial(self._give_back, worst, claim.depth))

    def _may_wait(self, claim: Claim) -> bool:
        return any(calls for depth, calls in self._calls_by_depth.items() if depth >= claim.depth)

    def _give_back(self, amount: Amount, depth: int) -> None:
        with lock:
            self._calls_by_depth[depth] -= 1
            self._held = self._held.minus(amount)
            if self._line:
                self._line.advance(self._try_admit)

    def _fits(self, amount: Amount) -> bool:
        return self._overrun(amount) is None

    def _overrun(self, amount: Amount) -> int | None:
        """The index of the first limit that the amount would pass."""
        for index, limit in enumerate(self.cap):
            if self._spent[index] + self._held[index] + amount[index] > limit:
                return index
        return None

    def _shrink(self, claim: Claim) -> Amount:
        bounds = range(claim.least_output, claim.output_tokens + 1)
        fitting = bisect_left(bounds, True, key=lambda bound: not self._fits(claim.amount(bound)))
        if not fitting:
            raise self._exceeded(claim.amount(claim.least_output))
        claim.output_tokens = bounds[fitting - 1]
        return claim.amount(claim.output_tokens)

    def _exceeded(self, needed: Amount) -> BudgetExceededError:
        """The error for a call that needs more than is left."""
        index = self._overrun(needed) or 0
        kind = ("usd", "tokens", "calls")[index]
        limit, spent = int(self.cap[index]), self.spent[index]
        show = format_usd if kind == "usd" else f"{{:,}} {kind}".format
        scale = NANO_PER_USD if kind == "usd" else 1
        need = "" if kind == "calls" else f", and the next call may need {show(needed[index])}"
        return BudgetExceededError(
            f"The cap of {show(limit)} on {self.label} is reached: {show(spent)} spent{need}. "
            "Raise the cap to go on.",
            kind,
            limit / scale,
            spent / scale,
        )

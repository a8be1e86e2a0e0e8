"""Accounts: where usage is booked and caps hold. They nest: kernel, job, run, agent."""

import asyncio
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from threading import RLock
from typing import NamedTuple

from rejelly_nb.core.budget.admission import Claim
from rejelly_nb.core.budget.usage import Amount, UsageRecord, UsageStats, nano_usd, usd_to_nano
from rejelly_nb.core.values.wording import NANO_PER_USD, format_usd
from rejelly_nb.errors import BudgetError, BudgetExceededError, UnpricedModelError

# Sync tools book usage from their threads. One lock for all, as a booking spans many accounts.
_lock = RLock()


class Cap(NamedTuple):
    """Limits, in the order of `Amount`. No limit is infinity."""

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


@dataclass(slots=True)
class _Waiter:
    claim: Claim
    wake: Callable[[], object]
    refusal: BudgetError | None = None
    gone: bool = False


class Account:
    """Usage of one kernel, run or agent, and the cap on it."""

    __slots__ = ("_held", "_queue", "aggregate", "cap", "chain", "label", "listeners", "spent")

    def __init__(self, label: str, parent: "Account | None" = None, cap: Cap = NO_CAP) -> None:
        self.label, self.cap = label, cap
        self.chain: tuple[Account, ...] = (self, *parent.chain) if parent else (self,)
        self.aggregate = UsageStats()
        self.spent = [0, 0, 0]  # as `Amount`; what was reused is not spent
        self.listeners: list[Callable[[UsageRecord], None]] = []
        self._held = [0, 0, 0]
        self._queue: deque[_Waiter] | None = None

    @property
    def waiting(self) -> bool:
        """Whether a call is waiting for room under this account's cap."""
        return bool(self._queue)

    def usage(self) -> UsageStats:
        with _lock:
            return self.aggregate.copy()

    def book(self, record: UsageRecord, own: UsageStats | None = None) -> None:
        """Add a record to this account and all above it."""
        live = not record["reused"]
        nano = nano_usd(record["costs"] or {})
        tokens = (record["prompt_tokens"] + record["completion_tokens"]) * live
        calls = live and record["type"] == "model"
        with _lock:
            if own is not None:
                own.add(record)
            for account in self.chain:
                account.aggregate.add(record)
                spent = account.spent
                spent[0] += nano
                spent[1] += tokens
                spent[2] += calls

    def capped(self) -> list["Account"]:
        """The accounts that a call must pass, innermost first: that order can't deadlock."""
        return [account for account in self.chain if account.cap is not NO_CAP]

    async def admit(self, claim: Claim) -> None:
        """Hold the claim's worst case, waiting in line while other calls hold the room."""
        with _lock:
            if not self._queue and self._try_hold(claim):
                return
            admitted = asyncio.Event()
            loop = asyncio.get_running_loop()
            waiter = _Waiter(claim, partial(loop.call_soon_threadsafe, admitted.set))
            self._queue = self._queue or deque()
            self._queue.append(waiter)
        try:
            await admitted.wait()
        finally:
            with _lock:
                waiter.gone = True
        if waiter.refusal:
            raise waiter.refusal

    def release(self, amount: Amount) -> None:
        with _lock:
            self._held = [held - part for held, part in zip(self._held, amount, strict=True)]
            while self._queue and self._serve(self._queue[0]):
                self._queue.popleft()

    def _serve(self, waiter: _Waiter) -> bool:
        if waiter.gone:
            return True
        try:
            if not self._try_hold(waiter.claim):
                return False
        except BudgetError as refusal:
            waiter.refusal = refusal
        waiter.wake()
        return True

    def _try_hold(self, claim: Claim) -> bool:
        worst = claim.amount(claim.output_tokens)
        in_dollars = self.cap.nano_usd < math.inf
        if in_dollars and not worst.nano_usd and claim.price(claim.output_tokens) is None:
            raise UnpricedModelError(
                f"{claim.model} has no known price, so the dollar cap on {self.label} can't hold. "
                "Give it one, in dollars per million tokens: "
                "OpenAIModel(..., price=Price(input=0.25, output=2))."
            )
        if not self._fits(worst):
            if self._held[2]:
                return False
            worst = self._shrink(claim)
        claim.bounded |= self.cap.tokens < math.inf or (in_dollars and worst.nano_usd > 0)
        self._held = [held + part for held, part in zip(self._held, worst, strict=True)]
        claim.holds.append((self, worst))
        return True

    def _fits(self, amount: Amount) -> bool:
        return self._overrun(amount) is None

    def _overrun(self, amount: Amount) -> int | None:
        """The index of the first limit that the amount would pass."""
        for index, limit in enumerate(self.cap):
            if self.spent[index] + self._held[index] + amount[index] > limit:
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

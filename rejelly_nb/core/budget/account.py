"""Accounts: where usage is booked and caps hold. They nest: kernel, job, run, agent."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from time import perf_counter
from types import MappingProxyType
from typing import NamedTuple

from rejelly_nb.core.budget.admission import Admission, Hold, Reservation, Reservations, WaitingLine
from rejelly_nb.core.budget.bounds import Room, choose_bound, least_useful_bound
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.totals import Tally, UsageStats
from rejelly_nb.core.budget.usage import NOTHING, Amount, UsageRecord, lock, usd_to_nano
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
_SHORTEST_WAIT_SECONDS = 0.001


class Account:
    """Usage of one kernel, job, run or agent, and the cap on it.

    `gates` are further admissions that a call must pass before it is sent, such as a job's
    throttle. A job also sets `peers`, `rows_left` and `nano_usd_to_finish`, for its claims.
    """

    peers, rows_left, nano_usd_to_finish = 1, 0, math.inf
    waited_s = 0.0  # for how long calls booked here were waiting for room under a cap
    _waited_until = 0.0
    _carried = _carried_unconfirmed = NOTHING
    owed = NOTHING  # for batches that are out, and that nothing here is waiting for
    _owed_for: Mapping[str, Amount] = MappingProxyType({})
    _line: WaitingLine | None = None

    def __init__(
        self,
        label: str,
        parent: "Account | None" = None,
        cap: Cap = NO_CAP,
        gates: Sequence[Admission] = (),
    ) -> None:
        self.label, self.cap, self.gates = label, cap, gates
        self._above = parent.chain if parent else ()
        self.listeners: list[Callable[[UsageRecord], None]] = []
        self._usage = Tally()
        self._held: dict[int, Amount] = {}  # by the depth of the calls that hold it

    @property
    def chain(self) -> "tuple[Account, ...]":
        """This account and those above it. It isn't stored, as that would make a cycle."""
        return self, *self._above

    @property
    def spent(self) -> Amount:
        """What has surely been used. The cap counts this and `unconfirmed`."""
        with lock:
            return self._usage.current().spent.plus(self._carried)

    @property
    def unconfirmed(self) -> Amount:
        """The most that the calls with no final count can have used."""
        with lock:
            return self._usage.current().unconfirmed.plus(self._carried_unconfirmed).plus(self.owed)

    @property
    def waiting(self) -> bool:
        """Whether a call is waiting for room under this account's cap."""
        return bool(self._line)

    def usage(self) -> UsageStats:
        return self._usage.read()

    def book(self, record: UsageRecord) -> None:
        """Add a record to this account and all above it."""
        for account in self.chain:
            account._usage.add(record)

    def carry_over(self, spent: Amount, unconfirmed: Amount) -> None:
        """Count spending from elsewhere, such as an earlier run of a job, against this cap."""
        self._carried, self._carried_unconfirmed = spent, unconfirmed

    def owe(self, batch: str, amount: Amount) -> None:
        """Count so much as unconfirmed for this batch, in place of what was counted before."""
        with lock:
            self.owed = self.owed.minus(self._owed_for.get(batch, NOTHING)).plus(amount)
            self._owed_for = {**self._owed_for, batch: amount}

    def hold(self, amount: Amount) -> Reservation:
        """Take room under every cap for a call that was sent earlier, whether or not it fits."""
        with lock:
            return Reservations(a._take(amount, 0) for a in self.chain if a.cap is not NO_CAP)

    def needs_claims(self) -> bool:
        """Whether a call that is booked here has any cap or gate to pass."""
        for account in self.chain:  # noqa: SIM110 (every call asks, and `any` is slower)
            if account.cap is not NO_CAP or account.gates:
                return True
        return False

    async def reserve(self, claim: Claim) -> Reservation:
        """Pass every cap and then every gate. Their order is fixed, to prevent deadlock."""
        reservations = Reservations()
        try:
            began = perf_counter()
            for account in self.chain:
                claim.peers = max(claim.peers, account.peers)
                if account.rows_left:  # the outermost job decides
                    claim.rows_left = account.rows_left
                    claim.nano_usd_to_finish = account.nano_usd_to_finish
                if account.cap is not NO_CAP:
                    reservations.append(await account.admit(claim))
            self.note_wait(began, perf_counter())
            for account in self.chain:
                for gate in account.gates:
                    reservations.append(await gate.admit(claim))
        except BaseException:
            reservations.release()
            raise
        # This is settled first, so that the calls that are let in next know of this reply.
        reservations.append(claim.lengths.expect())
        return reservations

    def note_wait(self, began: float, ended: float) -> None:
        if ended - began > _SHORTEST_WAIT_SECONDS:
            for account in self.chain:  # waits that overlap count once
                account.waited_s += ended - max(began, account._waited_until)
                account._waited_until = ended

    def refuse_if_spent(self, make_claim: Callable[[], Claim]) -> None:
        """Raise now if no wait could make room for the call under every cap."""
        if capped := [account for account in self.chain if account.cap is not NO_CAP]:
            claim = make_claim()
            least = claim.amount(claim.least_output)
            for account in capped:
                if account._overrun(least) is not None:
                    raise account._exceeded(least)

    async def admit(self, claim: Claim) -> Reservation:
        """Reserve the claim's worst case. If calls in flight leave no room for it, wait in line."""
        with lock:
            if self._line is None:
                self._line = WaitingLine()
        return await self._line.join(claim, self._try_admit)

    def _try_admit(self, claim: Claim) -> Reservation | None:
        cap = self.cap
        lowest, highest = claim.price(claim.least_output), claim.price(claim.output_tokens)
        if cap.nano_usd < math.inf and highest is None:
            raise self._unpriced(claim)
        # Callers further out keep their room until this call ends. The others may give theirs back.
        kept = others = NOTHING
        for depth, amount in self._held.items():
            if depth < claim.depth:
                kept = kept.plus(amount)
            else:
                others = others.plus(amount)
        gone = self.spent.plus(self.unconfirmed).plus(kept)
        bounds = cap.tokens < math.inf or (cap.nano_usd < math.inf and lowest != highest)
        left = cap.nano_usd - gone.nano_usd, cap.tokens - gone.tokens
        room = Room(*left, others, len(self._line or ()), is_untouched=not gone.calls)
        bound = choose_bound(claim, room) if bounds else claim.output_tokens
        worst = claim.amount(bound or least_useful_bound(claim, room))
        taken = gone.plus(others).plus(worst)
        if bound and all(map(operator.le, taken, cap)):
            claim.output_tokens, claim.bounded = bound, claim.bounded or bounds
            return self._take(worst, claim.depth)
        if others.calls:
            return None
        if bounds and bound > claim.least_output and taken.calls <= cap.calls:
            claim.output_tokens = max(claim.least_output, bound * 9 // 10)  # its price has steps
            return self._try_admit(claim)
        raise self._exceeded(worst.plus(kept))

    def _take(self, amount: Amount, depth: int) -> Reservation:
        self._held[depth] = self._held.get(depth, NOTHING).plus(amount)
        return Hold(partial(self._give_back, amount, depth))

    def _give_back(self, amount: Amount, depth: int) -> None:
        with lock:
            self._held[depth] = self._held[depth].minus(amount)
            if self._line:
                self._line.advance(self._try_admit)

    def _overrun(self, needed: Amount) -> int | None:
        """The index of the first limit that so much more would pass."""
        total = self.spent.plus(self.unconfirmed).plus(needed)
        return next((index for index, limit in enumerate(self.cap) if total[index] > limit), None)

    def _exceeded(self, needed: Amount) -> BudgetExceededError:
        index = self._overrun(needed) or int(self.cap.nano_usd == math.inf)
        kind = ("usd", "tokens", "calls")[index]
        limit, spent, unconfirmed = int(self.cap[index]), self.spent[index], self.unconfirmed[index]
        show = format_usd if kind == "usd" else f"{{:,}} {kind}".format
        facts = f"{show(spent)} spent"
        if unconfirmed:
            facts += f", up to {show(unconfirmed)} more in calls with no final count"
        if kind != "calls":
            facts += f", and the next call may need {show(needed[index])}"
        scale = NANO_PER_USD if kind == "usd" else 1
        return BudgetExceededError(
            f"The cap of {show(limit)} on {self.label} is reached: {facts}. "
            "Raise the cap to go on.",
            kind,
            limit / scale,
            spent / scale,
        )

    def _unpriced(self, claim: Claim) -> UnpricedModelError:
        name = qualified_name(claim.record["provider"], claim.record["model"] or "")
        return UnpricedModelError(
            f"{name} has no known price, so the dollar cap on {self.label} can't hold. "
            "Check its name, or give it a price in dollars per million tokens: "
            f"OpenAIModel(..., price=Price(input=0.25, output=2)). {claim.price_advice}".rstrip()
        )

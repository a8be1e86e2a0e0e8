"""Admitting a model call before it is sent: under each enclosing cap, and a job's throttle."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import UsageRecord, lock
from rejelly_nb.errors import BudgetError

# A job that sends batches sets this, to learn which of its rows are only waiting for room.
wait_in_line: ContextVar[Callable[[asyncio.Event], Awaitable[object]]] = ContextVar(
    "rejelly_wait_in_line", default=asyncio.Event.wait
)


class Reservation(Protocol):
    """Room that is held for one call. Exactly one of its methods is called, once."""

    def settle(self, record: UsageRecord) -> None:
        """Called when the call has ended and its record has been booked."""

    def release(self) -> None:
        """Called if the call was never sent."""


class Admission(Protocol):
    async def admit(self, claim: Claim) -> Reservation:
        """Wait until the call may be sent, or raise a `BudgetError` if it never may."""


@dataclass(slots=True)
class Hold:
    """A reservation that is given back in the same way, whether or not its call was sent."""

    give_back: Callable[[], object]

    def settle(self, record: UsageRecord) -> None:
        self.give_back()

    def release(self) -> None:
        self.give_back()


class Reservations(list[Reservation]):
    """All that one call holds. They are given back in the opposite order."""

    def settle(self, record: UsageRecord) -> None:
        for reservation in reversed(self):
            reservation.settle(record)

    def release(self) -> None:
        for reservation in reversed(self):
            reservation.release()


@dataclass(slots=True)
class _Waiter:
    claim: Claim
    wake: Callable[[], object]
    answer: Reservation | BudgetError | None = None
    cancelled: bool = False


class WaitingLine:
    """Admits calls in the order that they came, from any thread.

    `try_admit` gives a reservation if there is room now, and None if there may be room later.
    """

    def __init__(self) -> None:
        self._by_depth: defaultdict[int, deque[_Waiter]] = defaultdict(deque)

    def __len__(self) -> int:
        return sum(map(len, list(self._by_depth.values())))

    async def join(self, claim: Claim, try_admit: "TryAdmit") -> Reservation:
        with lock:
            waiters = self._by_depth[claim.depth]
            if not waiters and (reservation := try_admit(claim)):
                return reservation
            answered = asyncio.Event()
            wake = partial(asyncio.get_running_loop().call_soon_threadsafe, answered.set)
            waiters.append(waiter := _Waiter(claim, wake))
        try:
            await wait_in_line.get()(answered)
        except BaseException:
            with lock:
                waiter.cancelled = True
                if waiter.answer and not isinstance(waiter.answer, BudgetError):
                    waiter.answer.release()
            raise
        assert waiter.answer
        if isinstance(waiter.answer, BudgetError):
            raise waiter.answer
        return waiter.answer

    def advance(self, try_admit: "TryAdmit") -> None:
        """Admit or refuse the calls at the front of the line. The caller must hold `lock`."""
        for depth in sorted(self._by_depth, reverse=True):
            self._answer(self._by_depth[depth], try_admit)

    def _answer(self, waiters: deque[_Waiter], try_admit: "TryAdmit") -> None:
        while waiters:
            waiter = waiters[0]
            if not waiter.cancelled:
                try:
                    waiter.answer = try_admit(waiter.claim)
                except BudgetError as refusal:
                    waiter.answer = refusal
                if waiter.answer is None:
                    return
            waiters.popleft()
            if not waiter.cancelled:
                waiter.wake()


TryAdmit = Callable[[Claim], Reservation | None]

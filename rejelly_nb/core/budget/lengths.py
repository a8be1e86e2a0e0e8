"""How long the replies of one agent on one model have been, and so how long the next may be."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from rejelly_nb.core.budget.usage import UsageRecord, lock

WINDOW = 256  # replies that are remembered

# Lengths are taken to be log-normal, with a spread of 1 until replies show otherwise. At this many
# deviations, 1 reply in 2,000 is cut, and paying for those twice adds under 1% to the bill.
_DEVIATIONS = 3.3
_LEAST_BOUND = 32
_ENOUGH_TO_RULE_OUT_SHORTER = 10
_REPLIES_TO_TRUST_AGAIN = 50
_BYTES_PER_ESTIMATED_TOKEN = 4


class ReplyLengths:
    """Replies count in the order that they were asked for, because short ones arrive first."""

    def __init__(self, earlier: Iterable[int] = ()) -> None:
        self._lengths: deque[int] = deque()
        self._log_sum = self._log_squares = 0.0
        self._pending: deque[_Pending] = deque()
        self.longest = 0  # and so 0 while nothing is known
        self.are_counted = True  # whether the server counted the latest reply's tokens
        self._confirmed_in_a_row = math.inf
        for length in earlier:
            self._add(length)

    def expect(self) -> "_Pending":
        """Take a place in the order for a call that is being sent."""
        with lock:
            self._pending.append(pending := _Pending(self))
        return pending

    @property
    def are_often_unconfirmed(self) -> bool:
        return self._confirmed_in_a_row < _REPLIES_TO_TRUST_AGAIN

    def enough(self) -> int:
        """A bound that very few replies will pass. Something must be known."""
        if not self.are_counted:  # every bound then costs its whole length, and so is kept tight
            return math.ceil(max(self.longest * 1.25, _LEAST_BOUND))
        count = len(self._lengths)
        mean = self._log_sum / count
        variance = (1 + max(0, self._log_squares - count * mean**2)) / count * (1 + 1 / count)
        likely = math.exp(mean + _DEVIATIONS * math.sqrt(variance))
        # Tool calls and long answers together have a huge spread, but no tail to match it.
        likely = min(likely, self.longest * (2 + 48 / count))
        return math.ceil(max(likely, self.longest * 1.25, _LEAST_BOUND))

    def shortest(self) -> int:
        """A length below which a reply is sure to be cut, or 0 if that is not known."""
        known = self.are_counted and len(self._lengths) >= _ENOUGH_TO_RULE_OUT_SHORTER
        return min(self._lengths) if known else 0

    def catch_up(self) -> None:
        with lock:
            while self._pending and self._pending[0].ended:
                if record := self._pending.popleft().record:
                    self._note(record)

    def _note(self, record: UsageRecord) -> None:
        length = record["completion_tokens"]
        self._confirmed_in_a_row += 1
        if record["estimated"]:
            length *= _BYTES_PER_ESTIMATED_TOKEN
            if record["status"] != "cancelled":
                self._confirmed_in_a_row = 0
        if record["status"] == "ok":
            self.are_counted = not record["estimated"]
            self._add(length)
        elif 0 < self.longest < length:  # it broke off, but was already the longest
            self._add(length)

    def _add(self, length: int) -> None:
        self._lengths.append(length := max(length, 1))
        self._log_sum += math.log(length)
        self._log_squares += math.log(length) ** 2
        self.longest = max(self.longest, length)
        if len(self._lengths) > WINDOW:
            oldest = self._lengths.popleft()
            self._log_sum -= math.log(oldest)
            self._log_squares -= math.log(oldest) ** 2
            if oldest == self.longest != length:
                self.longest = max(self._lengths)


@dataclass(slots=True)
class _Pending:
    """A call's place in the order. It is settled or released with the call's reservations."""

    lengths: ReplyLengths
    ended: bool = False
    record: UsageRecord | None = None

    def settle(self, record: UsageRecord) -> None:
        self.record = record
        self.release()

    def release(self) -> None:
        self.ended = True
        self.lengths.catch_up()

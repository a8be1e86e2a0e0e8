"""How many of a job's requests may be in flight."""

import math

from rejelly_nb.core.budget.admission import Hold, Reservation, Reservations, WaitingLine
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import lock
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.types import ModelCallEnd
from rejelly_nb.errors import ContextOverflowError, QuotaExceededError, RequestAdjustedError

# The limit grows by 10% in each round of replies. Faster growth would cause too many 429s.
_GROWTH_PER_REPLY = 0.1
# These may come with a 429 too, but fewer requests at once would not prevent them.
_NOT_PACE = [
    kind.__name__ for kind in (RequestAdjustedError, ContextOverflowError, QuotaExceededError)
]


class Throttle:
    """Limits a job's concurrent requests, including retries.

    It has no `limit` until a 429, which lowers it to the requests that the server is still serving.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self._in_flight = 0
        self._line = WaitingLine()

    async def admit(self, claim: Claim) -> Reservation:
        if claim.in_batch:
            return Reservations()
        return await self._line.join(claim, self._try_admit)

    def _try_admit(self, claim: Claim) -> Reservation | None:
        if self._in_flight + 1 > self.limit and not claim.depth:
            return None
        self._in_flight += 1
        return Hold(self._leave)

    def _leave(self) -> None:
        with lock:
            self._in_flight -= 1
            self._line.advance(self._try_admit)

    def call_ended(self, event: Event[ModelCallEnd]) -> None:
        error = event.data.get("error")
        if event.data.get("http_status") == 429 and not (error and error["type"] in _NOT_PACE):
            self.limit = max(1, min(self.limit, self._in_flight - 1))
        elif event.data["status"] == "ok":
            self.limit += _GROWTH_PER_REPLY

"""How many of a job's requests may be in flight."""

import math
import sys
from collections.abc import Callable

from rejelly_nb.core.budget.account import Account, Cap
from rejelly_nb.core.budget.admission import Claim
from rejelly_nb.core.events.bus import Event

# A tenth more in each round of replies. Faster, and too many requests would meet a 429.
_GROWTH_PER_REPLY = 0.1


class Gate(Account):
    """An account that every request of a job passes, retries too, whether or not it has a cap.

    It has no limit until a 429, which lowers it to the requests that the server is still serving.
    `before_sending` is called once a request's worst case is part of `held_nano_usd`.
    """

    def __init__(self, parent: Account | None, before_sending: Callable[[], None]) -> None:
        super().__init__("this job's requests", parent, Cap(calls=sys.maxsize))
        self.limit = math.inf
        self._before_sending = before_sending

    @property
    def held_nano_usd(self) -> int:
        return self._held[0]

    async def admit(self, claim: Claim) -> None:
        await super().admit(claim)
        self._before_sending()

    def _try_hold(self, claim: Claim) -> bool:
        return self._held[2] + 1 <= self.limit and super()._try_hold(claim)

    def call_ended(self, event: Event) -> None:
        if event.data.get("http_status") == 429:
            self.limit = max(1, min(self.limit, self._held[2] - 1))
        elif event.data["status"] == "ok":
            self.limit += _GROWTH_PER_REPLY

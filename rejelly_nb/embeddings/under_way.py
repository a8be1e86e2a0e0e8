"""The texts that are being embedded now, so that calls made together don't each pay for them."""

import asyncio
from collections.abc import Hashable, Set
from concurrent.futures import Future
from contextlib import suppress
from threading import RLock
from time import monotonic

from rejelly_nb.core.forks import hold_across_forks

_STALLED_SECONDS = 10.0
_BEATS_BEFORE_STALLED = 10

_claims: set["TextClaim"] = set()
_lock = RLock()
hold_across_forks(_lock)


class TextClaim:
    """One call's claim to embed some texts, whose vectors go to one `place` in one store.

    Calls in any thread respect it, from when `take` succeeds until `release`.
    """

    def __init__(self, place: Hashable, texts: Set[str]) -> None:
        self._place, self._texts = place, texts
        self._loop = asyncio.get_running_loop()
        self._released: Future[None] = Future()
        self._released.set_running_or_notify_cancel()  # so that no waiter can cancel it

    def take(self) -> "TextClaim | None":
        """Take the claim, or else return another that has some of its texts."""
        with _lock:
            for other in _claims:
                is_rival = other._place == self._place and not other._is_stalled()
                if is_rival and not self._texts.isdisjoint(other._texts):
                    return other
            self._beat()
            _claims.add(self)
        return None

    def release(self) -> None:
        with _lock:
            _claims.remove(self)
        self._next_beat.cancel()
        self._released.set_result(None)

    async def wait(self) -> None:
        """Wait until it is released, or has stalled."""
        while not (self._released.done() or self._is_stalled()):
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._released), _STALLED_SECONDS)

    def _beat(self) -> None:
        self._alive_at = monotonic()
        pause = _STALLED_SECONDS / _BEATS_BEFORE_STALLED
        self._next_beat = self._loop.call_later(pause, self._beat)

    def _is_stalled(self) -> bool:
        """Its event loop may be blocked on the very thread that would wait for it."""
        is_elsewhere = self._loop is not asyncio.get_running_loop()
        return is_elsewhere and monotonic() - self._alive_at > _STALLED_SECONDS

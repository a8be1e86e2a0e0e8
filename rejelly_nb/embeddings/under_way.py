"""The texts that are being embedded now, so that calls made together don't each pay for them."""

import asyncio
from collections.abc import Hashable, Iterator, Set
from contextlib import contextmanager

# A call can wait only for one on its own event loop, so the loop is a part of each key.
_calls: dict[Hashable, dict[asyncio.Event, Set[str]]] = {}


class UnderWay:
    """The calls whose vectors go to one place in one store."""

    def __init__(self, place: Hashable) -> None:
        self._key = asyncio.get_running_loop(), place

    async def wait_for_any(self, texts: Set[str]) -> bool:
        """Wait for a call that has some of these texts to end. Returns whether there was one."""
        for ended, theirs in _calls.get(self._key, {}).items():
            if not texts.isdisjoint(theirs):
                return await ended.wait()
        return False

    @contextmanager
    def working_on(self, texts: Set[str]) -> Iterator[None]:
        calls, ended = _calls.setdefault(self._key, {}), asyncio.Event()
        calls[ended] = texts
        try:
            yield
        finally:
            ended.set()
            del calls[ended]
            if not calls:
                del _calls[self._key]

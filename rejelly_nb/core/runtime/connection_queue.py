"""The queue in which tool calls that share a database connection take turns."""

import asyncio
from concurrent.futures import Future
from contextvars import ContextVar
from threading import RLock

from rejelly_nb.core.forks import after_fork

# The leases of the tool calls that the current code runs inside.
enclosing_leases: ContextVar[tuple["Lease", ...]] = ContextVar("rejelly_leases", default=())
holding: set["Lease"] = set()


class Lease:
    """One call's use of some connections: `await acquire()`, and later `release()`.

    It gets all of them at once, so two calls can't each hold what the other waits for.
    """

    def __init__(self, connections: frozenset[int]) -> None:
        self.connections, self.above = connections, enclosing_leases.get()
        self.granted: Future[None] = Future()

    async def acquire(self) -> None:
        _queue.join(self)
        try:
            if not self.granted.done():
                await asyncio.wrap_future(self.granted)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Let the next call in. This may be called from any thread."""
        _queue.leave(self)


class _Queue:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = RLock()
        holding.clear()
        self._waiting: dict[Lease, None] = {}

    def join(self, lease: Lease) -> None:
        with self._lock:
            self._waiting[lease] = None
            self._grant([lease])

    def leave(self, lease: Lease) -> None:
        with self._lock:
            self._waiting.pop(lease, None)
            holding.discard(lease)
            self._grant(list(self._waiting))

    def _grant(self, leases: list[Lease]) -> None:
        busy = {each for holder in holding for each in holder.connections}
        for lease in leases:
            if busy.isdisjoint(lease.connections) or (lease.above and self._may_borrow(lease)):
                del self._waiting[lease]
                if lease.granted.set_running_or_notify_cancel():
                    holding.add(lease)
                    busy |= lease.connections
                    lease.granted.set_result(None)

    def _may_borrow(self, lease: Lease) -> bool:
        """A tool that waits for a sub-agent lends its connections, or neither would ever end."""
        paused = {above for waiting in self._waiting for above in waiting.above}
        users = holding - paused
        return all(lease.connections.isdisjoint(user.connections) for user in users)


_queue = _Queue()
after_fork(_queue.reset)

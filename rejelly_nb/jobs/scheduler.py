"""Choosing a job's next row, stopping early if all rows fail, and running rows concurrently."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from rejelly_nb.core.tasks import cancel_and_wait
from rejelly_nb.errors import (
    ClusterError,
    HookError,
    ModelConfigError,
    ModelError,
    RejellyError,
    ToolThreadError,
    UnpricedModelError,
    UnrecordedSpendError,
)

_SETUP_FAULTS = (
    ModelConfigError,
    UnpricedModelError,
    HookError,
    ToolThreadError,
    ClusterError,
    UnrecordedSpendError,
)
_LIKELY_BUGS = (NameError, AttributeError, TypeError, ImportError, LookupError, RejellyError)
_FAILURES_BEFORE_PROBING = 10
_PROBES = 5


class Scheduler:
    """Hands out rows in order, until failures look like one fault that hits them all.

    Bad rows often lie together, so it then tries a few from all over the rest. If those fail too,
    it hands out no more, and `stopped_by` says why.
    """

    def __init__(self, positions: Iterable[int]) -> None:
        self.pending = deque(positions)
        self.last_error: BaseException | None = None
        self._fault: BaseException | None = None
        self._any_succeeded = False
        self._streak = 0
        self._allowance = math.inf

    def take(self) -> int | None:
        if not self.pending or self._allowance < 1:
            return None
        self._allowance -= 1
        return self.pending.popleft()

    def give_back(self, positions: Sequence[int]) -> None:
        """Hand these rows out again next, as if they had not been taken."""
        self.pending.extendleft(reversed(positions))
        self._allowance += len(positions)

    def report(self, error: BaseException | None, capped: bool) -> None:
        """Say how a row ended. `capped` means that a cap on the whole job refused it."""
        self.last_error = error
        self._any_succeeded |= error is None
        if not (capped or self._may_hit_all(error)):
            self._fault, self._streak, self._allowance = None, 0, math.inf
            return
        self._fault, self._streak = error, self._streak + 1
        suspicious = self._streak >= _FAILURES_BEFORE_PROBING or isinstance(error, _SETUP_FAULTS)
        if suspicious and self._allowance == math.inf:
            self._probe()

    @property
    def stopped_by(self) -> BaseException | None:
        return self._fault if self.pending and self._allowance < 1 else None

    def raise_setup_fault(self) -> None:
        """Raise a setup error such as a wrong API key, so that a notebook doesn't just carry on."""
        fault = self.stopped_by if self._any_succeeded else self._fault
        if isinstance(fault, _SETUP_FAULTS):
            raise fault

    def _may_hit_all(self, error: BaseException | None) -> bool:
        outage = isinstance(error, ModelError) and error.retries > 0
        bug = isinstance(error, _LIKELY_BUGS) and not self._any_succeeded
        return outage or bug or isinstance(error, _SETUP_FAULTS)

    def _probe(self) -> None:
        self._allowance, pending = _PROBES, self.pending
        if len(pending) > _PROBES:
            for place in (step * len(pending) // _PROBES - 1 for step in range(1, _PROBES + 1)):
                position = pending[place]
                del pending[place]
                pending.appendleft(position)


_FIRST_GAP_SECONDS = 0.0007  # about the CPU time of a row
_WIDENING_SECONDS = 0.00001
_LONGEST_GAP_SECONDS = 0.002
_CATCH_UP_SECONDS = 0.005
_GROUP_SECONDS = 0.005  # rows that start together share a commit, and use the CPU's cache better
_GAP_SHARE = 0.7  # below 1, so that spacing the starts never limits throughput


async def run_pool(
    take: Callable[[], int | None], work: Callable[[int], Coroutine[Any, Any, None]], size: int
) -> None:
    """Work on what `take` gives, until it gives None with nothing left running.

    Starts are spread out evenly. Otherwise rows would get their replies in bursts, and each would
    wait for the event loop to process all the others.
    """
    clock = asyncio.get_running_loop().time
    running: dict[asyncio.Task[None], float] = {}
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    gap, next_start = _FIRST_GAP_SECONDS, 0.0

    def note_end(task: asyncio.Task[None]) -> None:
        nonlocal gap
        even = _GAP_SHARE * (clock() - running[task]) / size
        # It widens only slowly, as a row that was held up must not hold up the next ones.
        gap = min(even, gap + _WIDENING_SECONDS, _LONGEST_GAP_SECONDS)
        ended.put_nowait(task)

    try:
        while True:
            while len(running) < size and (item := take()) is not None:
                running[task := asyncio.create_task(work(item))] = clock()
                task.add_done_callback(note_end)
                # Sleeps often overrun, so the next few starts may come sooner to catch up.
                next_start = max(next_start, clock() - _CATCH_UP_SECONDS) + gap
                if next_start > clock() + _GROUP_SECONDS:
                    await asyncio.sleep(next_start - clock())
            if not running:
                return
            del running[task := await ended.get()]
            if not task.cancelled():
                task.result()
    finally:
        await cancel_and_wait(list(running))

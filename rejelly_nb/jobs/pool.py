"""Running a job's rows concurrently."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from rejelly_nb.core.tasks import cancel_and_wait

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

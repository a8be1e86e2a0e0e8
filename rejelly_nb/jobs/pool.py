"""Running a bounded number of rows at once."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from rejelly_nb.core.tasks import cancel_and_wait

_LONGEST_GAP_SECONDS = 0.002
_CATCH_UP_SECONDS = 0.005
_GAP_SHARE = 0.85  # under 1, so that the gaps alone never set the pace


async def run_pool(
    take: Callable[[], int | None], work: Callable[[int], Coroutine[Any, Any, None]], size: int
) -> None:
    """Work on what `take` gives, until it gives None with nothing left running.

    Starts are spread out evenly. Rows that start together get their replies together, and each then
    waits for the event loop to get through all the others, in every round.
    """
    clock = asyncio.get_running_loop().time
    running: dict[asyncio.Task[None], float] = {}
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    gap = next_start = 0.0

    def note_end(task: asyncio.Task[None]) -> None:
        nonlocal gap
        gap = min(_GAP_SHARE * (clock() - running[task]) / size, _LONGEST_GAP_SECONDS)
        ended.put_nowait(task)

    try:
        while True:
            while len(running) < size and (item := take()) is not None:
                running[task := asyncio.create_task(work(item))] = clock()
                task.add_done_callback(note_end)
                # A timer is often late, and the starts that it delayed may catch up.
                next_start = max(next_start, clock() - _CATCH_UP_SECONDS) + gap
                if next_start > clock():
                    await asyncio.sleep(next_start - clock())
            if not running:
                return
            del running[task := await ended.get()]
            if not task.cancelled():
                task.result()
    finally:
        await cancel_and_wait(list(running))

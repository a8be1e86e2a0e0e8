"""Waiting for and cancelling tasks, so that none is left running."""

import asyncio
from collections.abc import Collection, Coroutine, Iterable
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

GRACE_SECONDS = 5.0
_SECONDS_BETWEEN_YIELDS = 0.02
_last_yield = 0.0


async def wait_through_cancellation(tasks: Collection["asyncio.Future[Any]"]) -> None:
    """Wait for the tasks. If cancelled meanwhile, still wait, and raise afterwards."""
    cancelled = None
    while not all(task.done() for task in tasks):
        try:
            await asyncio.wait(tasks)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


async def cancel_and_wait(tasks: Collection["asyncio.Task[Any]"]) -> None:
    """Cancel the tasks, and wait until they have ended.

    A task that is already being cancelled is given time for its clean-up. After that it is
    cancelled again, because it may have swallowed the first cancellation.
    """
    later = asyncio.get_running_loop().call_later
    timers = [later(GRACE_SECONDS, task.cancel) for task in tasks if task.cancelling()]
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    try:
        await wait_through_cancellation(tasks)
    finally:
        for timer in timers:
            timer.cancel()
        for task in tasks:
            if not task.cancelled():
                task.exception()  # marks it as seen, so that asyncio doesn't log it


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest and waits for them."""
    work = list(coroutines)
    if len(work) == 1:  # the usual case, and twice as fast as `gather`
        return [await _await_one(work[0])]
    tasks = list(map(asyncio.get_running_loop().create_task, work))
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel_and_wait(tasks)
        raise


async def _await_one(work: Coroutine[Any, Any, T]) -> T:
    """Run it as a task. A cancellation that the task swallows still reaches the caller."""
    waiter = asyncio.current_task()
    assert waiter
    cancels = waiter.cancelling()
    task = waiter.get_loop().create_task(_unless_cancelled(work, waiter, cancels))
    if not cancels:
        try:  # a task that never waits is done by then, which saves a pass of the event loop
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            await cancel_and_wait([task])
            raise
    result = await task
    if waiter.cancelling() > cancels:
        raise asyncio.CancelledError
    return result


async def _unless_cancelled(
    work: Coroutine[Any, Any, T], waiter: "asyncio.Task[Any]", cancels: int
) -> T:
    """A waiter that only yields to the loop hears of its cancellation after the work has begun."""
    if waiter.cancelling() > cancels:
        work.close()
        raise asyncio.CancelledError
    return await work


def first_in_group(error: BaseException | None) -> BaseException | None:
    """The error that ended a task group, or the error itself if it is not a group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def is_time_to_yield() -> bool:
    """Whether to yield to the loop. Replay never waits, so it would block Stop and live views."""
    global _last_yield
    if (now := monotonic()) - _last_yield < _SECONDS_BETWEEN_YIELDS:
        return False
    _last_yield = now
    return True


class Children:
    """The tasks that an agent or a run must cancel and wait for before it ends."""

    __slots__ = ("closing", "tasks", "unstarted")

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self.unstarted = 0
        self.closing = False

    async def close(self) -> None:
        self.closing = True
        try:
            if self.tasks:
                await cancel_and_wait(list(self.tasks))
            if self.unstarted:
                await asyncio.sleep(0)  # so that a task that hasn't started yet can cancel itself
        finally:
            self.closing = False

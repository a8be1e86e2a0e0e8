"""Waiting for and cancelling tasks, so that none is left running."""

import asyncio
from collections.abc import Collection, Coroutine, Iterable
from contextvars import copy_context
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
        return [await in_own_task(work[0])]
    tasks = list(map(asyncio.get_running_loop().create_task, work))
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel_and_wait(tasks)
        raise


async def in_own_task(work: Coroutine[Any, Any, T]) -> T:
    """Run it as a task. A cancellation that the task swallows still reaches the caller."""
    earlier = _cancellations()
    try:
        result = await asyncio.create_task(work)
    except Exception:
        if _cancellations() <= earlier:
            raise
    if _cancellations() > earlier:
        raise asyncio.CancelledError
    return result


def _cancellations() -> int:
    """How often the current task has been asked to stop."""
    return task.cancelling() if (task := asyncio.current_task()) else 0


def result_at_once(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never waits. As in a task, the context variables it sets are its own."""
    try:
        copy_context().run(work.send, None)
    except StopIteration as ended:
        return ended.value  # type: ignore[no-any-return]
    raise RuntimeError(f"{work!r} waited, though its code has no `await`.")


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


def is_anything_due() -> bool:
    """Whether yielding may let something happen. A loop that hides its queue is taken as busy."""
    is_busy = getattr(asyncio.get_running_loop(), "_ready", True)
    return bool(is_busy or _cancellations()) or is_time_to_yield()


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

"""Running a coroutine from code that can't await."""

import asyncio
import contextvars
import os
import threading
import weakref
from collections import deque
from collections.abc import Coroutine
from typing import Any, TypeVar

import nest_asyncio2

from rejelly_nb.core.forks import after_fork, set_aside
from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.runtime.host import host

T = TypeVar("T")


class _ThreadLoop:
    """One event loop per thread, kept between calls so that HTTP connections can be reused."""

    def __init__(self) -> None:
        self.runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        weakref.finalize(self, _close, self.runner, os.getpid())


def _close(runner: asyncio.Runner, process: int) -> None:
    if process == os.getpid():
        runner.close()
    else:
        set_aside(runner)


_local = threading.local()


@after_fork
def _leave_the_parents_loops() -> None:
    """The child keeps the settings of the run that it was forked in, but none of its tasks."""
    vars(_local).clear()
    context = current.get()
    while context:
        set_aside(context.task)
        context.task, context = None, context.parent


class _ReadyCallbacks(deque[asyncio.Handle]):
    """A loop's queue, which gives a cancelled callback when it is empty."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._nothing = asyncio.Handle(lambda: None, (), loop, contextvars.Context())
        self._nothing.cancel()

    def popleft(self) -> asyncio.Handle:
        return super().popleft() if self else self._nothing


def _allow_nesting(loop: Any) -> None:
    nest_asyncio2.apply(loop)
    # The patch is too late for the loop's pass that is under way. That pass has counted its
    # callbacks, and would crash the loop on finding that a nested run had taken them.
    if not isinstance(waiting := loop._ready, _ReadyCallbacks):
        loop._ready = _ReadyCallbacks(loop)
        while waiting:
            loop._ready.appendleft(waiting.pop())


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        _allow_nesting(loop)
        return loop.run_until_complete(coroutine)
    context = current.get()
    owner = context.task if context and (context.invocation or context.in_tool) else None
    if owner and not owner.done():  # in a sync tool's thread, so use the agent's loop
        return asyncio.run_coroutine_threadsafe(coroutine, owner.get_loop()).result()
    if host.session and (idle := host.session.idle_loop()):
        return idle.run_until_complete(coroutine)
    if not hasattr(_local, "loop"):
        _local.loop = _ThreadLoop()
    result: T = _local.loop.runner.run(coroutine, context=contextvars.copy_context())
    return result

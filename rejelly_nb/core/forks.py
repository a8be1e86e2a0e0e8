"""What a forked child must not share with its parent: threads, event loops and connections."""

import atexit
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from threading import RLock
from typing import Any, TypeVar

T = TypeVar("T")

_set_aside: list[object] = []


def after_fork(reset: Callable[[], None]) -> Callable[[], None]:
    """Have `reset` called in each forked child. It is kept for the life of the process."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
    return reset


def hold_across_forks(lock: RLock) -> None:
    """Otherwise a child could inherit the lock from a thread that it doesn't have."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def set_aside(inherited: object) -> None:
    """Keep a parent's loop or connection alive, since closing it here would break it there too."""
    _set_aside.append(inherited)


@atexit.register
def _keep_through_exit() -> None:
    """Python frees a module's variables as it exits, unless they have one more reference."""
    if _set_aside:
        ctypes = import_module("ctypes")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_set_aside))


class Threads:
    """A lasting thread pool. A forked child gets a new one, as it inherits none of the threads."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._renew()
        after_fork(self._renew)

    def _renew(self) -> None:
        self._pool = ThreadPoolExecutor(self._most, self._name)

    def submit(self, work: Callable[..., T], *args: Any) -> Future[T]:
        return self._pool.submit(work, *args)

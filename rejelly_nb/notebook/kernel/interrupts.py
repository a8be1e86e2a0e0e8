"""What an interrupt does while a cell runs."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType
from typing import TYPE_CHECKING

from rejelly_nb.notebook.kernel.tracebacks import package_of

if TYPE_CHECKING:
    from rejelly_nb.notebook.kernel.cell import Cell


class Interrupts:
    """The cell's SIGINT handler.

    With no run going on, an interrupt is an ordinary one. Otherwise it stops the cell through the
    event loop: raising could land in the loop's own code, or kill the kernel from a task.
    """

    def __init__(self, cell: "Cell") -> None:
        self._cell = cell
        self._holds = 0
        self._awaiting_loop = False  # True from an interrupt until the event loop next runs
        self._usual = signal.getsignal(signal.SIGINT)
        if _in_main_thread():
            signal.signal(signal.SIGINT, self._handle)

    def release(self) -> None:
        if signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._usual)

    def ignore_further(self) -> None:
        """Ignore SIGINT until the kernel's next request, as another would lose the cell's reply."""
        if _in_main_thread():
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    @contextmanager
    def held(self) -> Iterator[None]:
        """In this block, an interrupt stops the cell but raises nothing, so no record is lost."""
        step = int(_in_main_thread())  # only the main thread receives signals
        self._holds += step
        try:
            yield
        finally:
            self._holds -= step

    def _handle(self, number: int, frame: FrameType | None) -> None:
        cell, again = self._cell, self._cell.stopped
        if cell.runs or self._holds:
            cell.stop()
        if self._holds:
            return
        if cell.ends_by_cancelling:
            self._break_if_blocked(frame)
        elif callable(self._usual) and (not again or self._in_users_code(frame)):
            self._usual(number, frame)

    def _break_if_blocked(self, frame: FrameType | None) -> None:
        """Blocking code can't be cancelled, so raise in it if a second interrupt finds it there."""
        if not (self._cell.runs and (task := running_task())):
            return
        if self._awaiting_loop and not _in_library_code(frame):
            raise asyncio.CancelledError
        self._awaiting_loop = True
        task.get_loop().call_soon_threadsafe(setattr, self, "_awaiting_loop", False)

    def _in_users_code(self, frame: FrameType | None) -> bool:
        """Whether the user's code is still running, rather than IPython's clean-up after it."""
        namespace = self._cell.shell.user_global_ns
        stack = (each.f_globals for each, _ in walk_stack(frame))
        return not _in_library_code(frame) and any(names is namespace for names in stack)


def _in_library_code(frame: FrameType | None) -> bool:
    return frame is None or package_of(frame) in ("rejelly_nb", "asyncio")


def running_task() -> "asyncio.Task[object] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

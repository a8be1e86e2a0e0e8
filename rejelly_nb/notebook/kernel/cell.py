"""One execution of a cell: the runs that it starts, their view, and stopping them."""

import asyncio
import sys
import threading
from collections import Counter
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import ExecutionInfo

from rejelly_nb.core.runtime.run import Run
from rejelly_nb.notebook import kernel
from rejelly_nb.notebook.kernel.interrupts import Interrupts, running_task

if TYPE_CHECKING:
    from rejelly_nb.notebook.session import NotebookSession

_CLICKS_ARRIVE_FROM = (7, 4)  # ipykernel
_TEARDOWN_POLL_SECONDS = 0.01


class Cell:
    def __init__(self, session: "NotebookSession", info: ExecutionInfo) -> None:
        shell = session.shell
        self.session, self.info = session, info
        self.id: str | None = info.cell_id
        self.number: int = shell.displayhook.prompt_count
        self.view: kernel.CellView | None = None
        self.quiet = False
        self.requests: Counter[str] = Counter()
        self.runs: dict[str, Run] = {}  # those that are going on
        self._inside: dict[str, Run] = {}  # those of them that the cell's own thread runs
        self.clickable = False
        self.attended = _is_attended(shell)
        self._thread = threading.current_thread()
        self._outer = session.current
        self._task: asyncio.Task[Any] | None = self._outer._task if self._outer else _own_task()
        self.stopped = self._closed = False
        self._lock = threading.RLock()  # a cell's threads may start runs too
        self.interrupts = Interrupts(self)

    @property
    def owns_thread(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def _awaiting(self) -> bool:
        """Whether the cell is suspended at a top-level `await`."""
        task = self._task
        return task is not None and not task.done() and not task.get_coro().cr_running  # type: ignore[union-attr]

    @property
    def ends_by_cancelling(self) -> bool:
        """Whether `stop` is enough to end it. It is not if the cell waits for other threads."""
        if self.stopped and self._task:
            return True
        return bool(self._inside) and not self._waits_outside_a_loop()

    def _waits_outside_a_loop(self) -> bool:
        """As in a plain `with run_with():`, before its first agent is called."""
        return all(
            run.status == "running" and not run.on_cancel for run in list(self._inside.values())
        )

    def begin(self, run: Run) -> None:
        if self.stopped:  # queued behind the runs that were stopped
            raise asyncio.CancelledError
        with self._lock:
            self.runs[run.id] = run
            if self.owns_thread:
                self._inside[run.id] = run
            version = getattr(sys.modules.get("ipykernel"), "version_info", (0,))
            awaited = self._awaiting or (self._task is not None and self._task is running_task())
            self.clickable = awaited and version[:2] >= _CLICKS_ARRIVE_FROM
            if self.session.settings.views and not self.quiet:
                self.view = self.view or kernel.CellView(self)
                self.view.add(run)

    def end(self, run: Run) -> None:
        with self._lock:
            del self.runs[run.id]
            self._inside.pop(run.id, None)
            if self.view:
                self.view.retire(run)
            if self._closed:
                self.finish_view()

    def finish_view(self) -> None:
        """Make the view static, unless it is still following a run in the background."""
        with self.interrupts.held(), self._lock:
            if self.view and not (self.runs and self.view.live):
                view, self.view = self.view, None
                view.finish()

    def close(self) -> None:
        try:
            if self.stopped and self.runs and (loop := self.session.idle_loop()):
                loop.run_until_complete(self._torn_down())  # in a terminal, nothing else would
        finally:
            self._closed = True
            self.finish_view()
            if self.stopped and self.session.in_kernel and not self._outer:
                self.interrupts.ignore_the_rest()
            self.interrupts.release()

    async def _torn_down(self) -> None:
        while self.runs:
            await asyncio.sleep(_TEARDOWN_POLL_SECONDS)

    def stop(self) -> None:
        """End the cell and all its runs, from any thread. No further run starts."""
        if not self._closed:
            self.stopped = True
            if self._outer:
                self._outer.stop()
            elif self._task:
                self._task.get_loop().call_soon_threadsafe(self._cancel_task)
        for run in list(self.runs.values()):
            run.cancel()

    def _cancel_task(self) -> None:
        # Cancelled in the middle of blocking code, the task would never send its reply.
        if self._task and self._awaiting and not self._task.cancelling():
            self._task.cancel()


def _own_task() -> "asyncio.Task[Any] | None":
    """A cell with a top-level `await` has a task. Any other runs inside the kernel's."""
    task = running_task()
    return task if task and getattr(task.get_coro(), "__name__", "") == "run_cell_async" else None


def _is_attended(shell: Any) -> bool:
    """Whether a person is there. nbconvert, nbval and papermill say that none is."""
    if hasattr(shell, "kernel"):
        return bool(shell.get_parent().get("content", {}).get("allow_stdin"))
    return sys.stdin is not None and sys.stdin.isatty()

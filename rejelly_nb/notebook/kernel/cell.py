"""One execution of a cell: the runs that it starts, their view, and stopping them."""

import asyncio
import sys
import threading
from collections import Counter
from typing import Any, cast

from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.notebook import kernel
from rejelly_nb.notebook.kernel.interrupts import Interrupts, running_task
from rejelly_nb.notebook.kernel.settings import Rejelly

_CLICKS_ARRIVE_FROM = (7, 4)  # the first ipykernel that delivers a click while a cell awaits
_TEARDOWN_POLL_SECONDS = 0.01


class Cell:
    """`outer` is the cell that runs this one, as under `%run`. `account` is the kernel's."""

    def __init__(
        self,
        shell: InteractiveShell,
        info: ExecutionInfo,
        outer: "Cell | None",
        settings: Rejelly,
        account: Account,
    ) -> None:
        self.shell, self.info, self.settings, self.account = shell, info, settings, account
        self._in_kernel = hasattr(shell, "kernel")
        self.id: str | None = info.cell_id
        self.number: int = shell.displayhook.prompt_count
        self.view: kernel.CellView | None = None
        self.quiet = False
        self.requests: Counter[str] = Counter()
        self.runs: dict[str, Run] = {}  # the runs in progress
        self._inside: dict[str, Run] = {}  # the runs in progress on the cell's own thread
        self.clickable = False
        self.attended = _is_attended(shell)
        self._thread = threading.current_thread()
        self._outer = outer
        self._task: asyncio.Task[Any] | None = self._outer._task if self._outer else _own_task()
        self.stopped = self._closed = False
        self._lock = threading.RLock()  # a cell's threads may start runs too
        self.interrupts = Interrupts(self)

    @property
    def owns_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def idle_loop(self) -> asyncio.AbstractEventLoop | None:
        """The terminal's own loop, which the user's connections and queues belong to."""
        if self._in_kernel or not self.owns_thread:
            return None
        return cast(asyncio.AbstractEventLoop, get_asyncio_loop())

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
        """Whether no run has a task to cancel, as in `with run_with():` before any agent call."""
        return all(
            run.status == "running" and not run.on_cancel for run in list(self._inside.values())
        )

    def begin(self, run: Run) -> None:
        if self.stopped:  # it was waiting its turn when the cell was stopped
            raise asyncio.CancelledError
        with self._lock:
            self.runs[run.id] = run
            if self.owns_thread:
                self._inside[run.id] = run
            version = getattr(sys.modules.get("ipykernel"), "version_info", (0,))
            awaited = self._awaiting or (self._task is not None and self._task is running_task())
            self.clickable = awaited and version[:2] >= _CLICKS_ARRIVE_FROM
            if self.settings.views and not self.quiet:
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
            if self.stopped and self.runs and (loop := self.idle_loop()):
                # A terminal's loop stops between cells, so run it until the runs have ended.
                loop.run_until_complete(self._wait_for_runs())
        finally:
            self._closed = True
            self.finish_view()
            if self.stopped and self._in_kernel and not self._outer:
                self.interrupts.ignore_further()
            self.interrupts.release()

    async def _wait_for_runs(self) -> None:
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
        # Cancel only at an `await`. During blocking code, the kernel would never send its reply.
        if self._task and self._awaiting and not self._task.cancelling():
            self._task.cancel()


def _own_task() -> "asyncio.Task[Any] | None":
    """The cell's own task, which it has only if it uses a top-level `await`."""
    task = running_task()
    return task if task and getattr(task.get_coro(), "__name__", "") == "run_cell_async" else None


def _is_attended(shell: Any) -> bool:
    """Whether a person is there. nbconvert, nbval and papermill say that none is."""
    if hasattr(shell, "kernel"):
        return bool(shell.get_parent().get("content", {}).get("allow_stdin"))
    return sys.stdin is not None and sys.stdin.isatty()

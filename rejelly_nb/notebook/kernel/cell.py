"""One execution of a cell: the runs that it starts, their view, and stopping them."""

import asyncio
import sys
import threading
from collections import Counter
from contextvars import ContextVar
from time import time
from typing import Any, cast

from IPython.core import async_helpers
from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.notebook import kernel
from rejelly_nb.notebook.kernel.interrupts import Interrupts, running_task
from rejelly_nb.notebook.kernel.outputs import OutputArea
from rejelly_nb.notebook.kernel.settings import Rejelly

_CLICKS_ARRIVE_FROM = (7, 4)  # the first ipykernel that delivers a click while a cell awaits
_TEARDOWN_POLL_SECONDS = 0.01

# A task copies its creator's context, so it still knows its cell after that cell has ended.
_creator: ContextVar["Cell | None"] = ContextVar("rejelly_cell", default=None)


def creating_cell() -> "Cell | None":
    """The cell that is running this code, or that created its task. A plain thread has none."""
    cell = _creator.get()
    while cell and cell.closed and cell.outer:
        cell = cell.outer
    return cell


class Cell:
    """A cell owns the runs that its code starts, even in tasks that outlive it.

    `outer` is the cell that runs this one, as under `%run`. `account` is the kernel's.
    """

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
        self.began, self.outputs = time(), OutputArea.of(shell)
        self.view: kernel.CellView | None = None
        self.quiet = False
        self.requests: Counter[str] = Counter()
        self.runs: dict[str, Run] = {}  # the runs in progress
        self._inside: dict[str, Run] = {}  # the runs in progress on the cell's own thread
        self._workers: set[asyncio.Task[Any]] = set()  # its tasks that have started a run
        self._awaits_its_runs = False
        self.attended = _is_attended(shell)
        self._thread = threading.current_thread()
        self.outer = outer
        self.root: Cell = outer.root if outer else self  # the one that the notebook shows
        self._task: asyncio.Task[Any] | None = outer._task if outer else _own_task()
        self._kernels_task = running_task()
        self.stopped = self.closed = False
        self._lock = threading.RLock()  # a cell's threads may start runs too
        self.interrupts = Interrupts(self)
        _creator.set(self)

    @property
    def going(self) -> bool:
        """Whether there is anything to stop: its code, a run, or a task that is between runs."""
        return not self.closed or bool(self.runs or self._workers)

    @property
    def clickable(self) -> bool:
        """Whether a click in its view can reach the kernel."""
        version = getattr(sys.modules.get("ipykernel"), "version_info", (0,))
        return (self.closed or self._awaits_its_runs) and version[:2] >= _CLICKS_ARRIVE_FROM

    @property
    def owns_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def idle_loop(self) -> asyncio.AbstractEventLoop | None:
        """The terminal's own loop, which the user's connections and queues belong to."""
        if self._in_kernel or not self.owns_thread:
            return None
        if not hasattr(async_helpers, "get_asyncio_loop"):  # IPython 7
            return cast(asyncio.AbstractEventLoop, cast(Any, async_helpers)._asyncio_runner.loop)
        return cast(asyncio.AbstractEventLoop, async_helpers.get_asyncio_loop())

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
            task = running_task()
            self._awaits_its_runs = self._awaiting or (task is not None and task is self._task)
            if task and task is not self.root._kernels_task and creating_cell() is self:
                self._follow(task)
            if self.settings.views and not self.quiet:
                self.view = self.view or kernel.CellView(self)
                self.view.add(run)

    def _follow(self, task: "asyncio.Task[Any]") -> None:
        if task not in self._workers:
            self._workers.add(task)
            task.add_done_callback(self._forget)

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._workers.remove(task)
        if not self.going:
            self.finish_view(asyncio.CancelledError() if task.cancelled() else None)

    def end(self, run: Run) -> None:
        with self._lock:
            del self.runs[run.id]
            self._inside.pop(run.id, None)
            if self.view:
                self.view.retire(run)
            if not self.going:
                self.finish_view()

    def finish_view(self, error: BaseException | None = None) -> None:
        """Make the view static, unless it is still following work in the background."""
        with self.interrupts.held(), self._lock:
            busy = self.runs or any(not task.done() for task in list(self._workers))
            if self.view and not (busy and self.view.live):
                view = self.view
                if not view.live:  # it can't be updated, so a later run needs a new one
                    self.view = None
                view.finish(error)

    def close(self, error: BaseException | None) -> None:
        try:
            if self.stopped and self.runs and (loop := self.idle_loop()):
                # A terminal's loop stops between cells, so run it until the runs have ended.
                loop.run_until_complete(self._wait_for_runs())
        finally:
            self.closed = True
            _creator.set(self.outer)
            self.finish_view(error)
            if self.stopped and self._in_kernel and not self.outer:
                self.interrupts.ignore_further()
            self.interrupts.release()

    async def _wait_for_runs(self) -> None:
        while self.runs:
            await asyncio.sleep(_TEARDOWN_POLL_SECONDS)

    def stop(self) -> None:
        """End the cell, its runs and the tasks that started them, from any thread.

        No further run starts. Nothing happens if all of them have ended.
        """
        if not self.going:
            return
        self.stopped = True
        if self.outer:
            self.outer.stop()
        elif self._task and not self.closed:
            self._task.get_loop().call_soon_threadsafe(self._cancel_task)
        for run in list(self.runs.values()):
            run.cancel()
        for task in list(self._workers):
            task.get_loop().call_soon_threadsafe(_cancel_once, task)

    def _cancel_task(self) -> None:
        # Cancel only at an `await`. During blocking code, the kernel would never send its reply.
        if self._task and self._awaiting:
            _cancel_once(self._task)


def _cancel_once(task: "asyncio.Task[Any]") -> None:
    if not task.cancelling():  # a second cancellation would cut its teardown short
        task.cancel()


def _own_task() -> "asyncio.Task[Any] | None":
    """The cell's own task, which it has only if it uses a top-level `await`."""
    task = running_task()
    return task if task and getattr(task.get_coro(), "__name__", "") == "run_cell_async" else None


def _is_attended(shell: Any) -> bool:
    """Whether a person is there. nbconvert, nbval and papermill say that none is."""
    if hasattr(shell, "kernel"):
        return bool(shell.get_parent().get("content", {}).get("allow_stdin"))
    return sys.stdin is not None and sys.stdin.isatty()

"""A notebook's state. It lives on an object, as context variables don't outlast a cell."""

import asyncio
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from traceback import walk_stack
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from rejelly_nb import store
from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.runtime import context
from rejelly_nb.core.runtime.host import RunDefaults
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.notebook import kernel
from rejelly_nb.notebook.compiler.checks import missing_await_hint
from rejelly_nb.notebook.kernel.cache import CellCache
from rejelly_nb.notebook.kernel.cell import Cell, creating_cell
from rejelly_nb.notebook.kernel.conversations import Conversations
from rejelly_nb.notebook.kernel.settings import Rejelly, notebook_name
from rejelly_nb.store.ledger import ledger

if TYPE_CHECKING:
    from rejelly_nb.core.llm.adapter import ModelLike

_RECENT_RUNS = 20  # older ones are read from the store


class NotebookSession:
    """The core's `Session`. It gives each outermost run its defaults, and shows and stores it."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self.in_kernel = hasattr(shell, "kernel")
        self.settings = Rejelly(parent=shell)
        self.model: ModelLike | None = None
        self.scope: dict[str, Any] = {}
        self.providers: dict[str, Any] = {}
        self.account = Account("this kernel")
        earlier = UsageStats.total_of(ledger.totals().values())
        self.account.carry_over(earlier.spent, earlier.unconfirmed)
        self.caching = False
        self.conversations = Conversations(shell)
        self.recent: deque[Run] = deque(maxlen=_RECENT_RUNS)
        self.sources: WeakKeyDictionary[Run, str] = WeakKeyDictionary()  # each run's cell source
        self.active: dict[str, Cell | None] = {}  # by run id
        self.cells: list[Cell] = []  # more than one under %run or %%capture
        self._owners: list[Cell] = []  # the cells that have started a run
        self._depth = 0  # how many executions are under way, silent ones included
        self._process = os.getpid()

    @property
    def current(self) -> Cell | None:
        """The running cell. A forked child has none, since it can't draw or use the cell's loop."""
        return self.cells[-1] if self.cells and self._process == os.getpid() else None

    @property
    def owner(self) -> Cell | None:
        """The cell that a run belongs to if it starts here. That cell may have ended."""
        return (creating_cell() or self.current) if self._process == os.getpid() else None

    @property
    def going(self) -> list[Cell]:
        """The cells that have started a run, and that `Cell.stop` would still end."""
        return [cell for cell in self._owners if cell.going]

    @property
    def cell(self) -> int | None:
        return cell.number if (cell := self._shown_cell) else None

    @property
    def _shown_cell(self) -> Cell | None:
        """The outermost cell around this code. A forked child has its parent's."""
        cell = self.owner or next(iter(self.cells), None)
        return cell.root if cell else None

    def defaults(self) -> RunDefaults:
        tags = self.settings.notebook or notebook_name(self.shell), self.settings.attributes
        return RunDefaults(self.model, self.scope, self.providers, self.account, self.cell, *tags)

    def replay_source(self) -> CellCache | None:
        cell = self._shown_cell if self.caching else None
        return CellCache(cell.requests) if cell else None

    def idle_loop(self) -> asyncio.AbstractEventLoop | None:
        return self.current.idle_loop() if self.current else None

    @contextmanager
    def watch(self, run: Run) -> Iterator[None]:
        cell = self.owner
        with self._undisturbed():
            if cell:
                cell.begin(run)
                if cell not in self._owners:
                    self._owners = [*self.going, cell]
                self.sources[run] = cell.info.raw_cell or ""
            self.recent.append(run)
            self.active[run.id] = cell
        try:
            yield
        finally:
            with self._undisturbed():
                del self.active[run.id]
                store.open_store().save_run(run)
                if cell:
                    cell.end(run)

    def _undisturbed(self) -> AbstractContextManager[None]:
        return cell.interrupts.held() if (cell := self.current) else nullcontext()

    def note_usage(self, event: Event[UsageRecord]) -> None:
        record = event.data
        if (cell := self.active.get(record["root_id"])) and cell.view:
            cell.view.note_usage(record)

    async def approve(self, name: str, arguments: Mapping[str, Any]) -> bool:
        asker = context.current.get()
        cell = self.active.get(asker.run.root.run.id) if asker else self.owner
        if cell and cell.view and cell.view.live and cell.clickable:
            return await cell.view.ask(name, arguments)
        if not (self.current and self.current.attended):
            return False
        return await kernel.ask_at_keyboard(name, arguments, self.in_kernel)

    def was_stopped(self) -> bool:
        return self.current is not None and self.current.stopped

    def is_between_cells(self) -> bool:
        """Whether the next cell is a kernel's own, and not one that `%run` or `%%time` starts."""
        return self.in_kernel and not self._depth and not self.cells

    def follow_cells(self) -> Callable[[], None]:
        """Listen to IPython's events, and return the function that stops."""
        names = ("pre_execute", "post_execute", "pre_run_cell", "post_run_cell")
        for name in names:
            self.shell.events.register(name, getattr(self, name))
        # The cell that loads the extension has begun, and may go on to run an agent.
        for info in _executions():
            self.pre_execute()
            if not info.silent:
                self.pre_run_cell(info)

        def stop() -> None:
            for name in names:
                self.shell.events.unregister(name, getattr(self, name))
            while self.cells:
                self.post_run_cell(None)
            self._depth = 0

        return stop

    def pre_execute(self) -> None:
        self._depth += 1

    def post_execute(self) -> None:
        self._depth = max(self._depth - 1, 0)

    def pre_run_cell(self, info: ExecutionInfo) -> None:
        self.cells.append(Cell(self.shell, info, self.current, self.settings, self.account))

    def post_run_cell(self, result: ExecutionResult | None) -> None:
        # IPython reports the end of an empty cell, but not its start.
        if self.cells and (result is None or result.info is self.cells[-1].info):
            try:
                self.cells[-1].close(result.error_in_exec if result else None)
            finally:
                self.cells.pop()
                self._owners = self.going
            if hint := result and missing_await_hint(result):
                print(hint, file=sys.stderr)


def _executions() -> list[ExecutionInfo]:
    """The cells that are running this code, outermost first. IPython keeps no list of them."""
    code = InteractiveShell.run_cell_async.__code__
    frames = [frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code is code]
    return [frame.f_locals["info"] for frame in reversed(frames)]

"""Running rows that spend most of their time waiting: only those at work count as concurrent."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any

from rejelly_nb.core.budget.admission import wait_in_line
from rejelly_nb.core.budget.usage import lock
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.tasks import cancel_and_wait

MOST_ROWS = 25_000  # begun and not ended; at about 35 KB each, they stay under 1 GB

current_row: ContextVar["Row"] = ContextVar("rejelly_batch_row")


class Signal(asyncio.Event):
    """An event that any thread may set. A sync tool may call an agent on a loop of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._home = asyncio.get_running_loop()

    def send(self) -> None:
        if asyncio._get_running_loop() is self._home:
            self.set()
        else:
            with suppress(RuntimeError):  # its loop has closed, so nothing is waiting
                self._home.call_soon_threadsafe(self.set)


class Row:
    """A row is at work while any of its innermost open spans is not waiting.

    So a row that waits for a reply in one tool and computes in another keeps its place.
    """

    __slots__ = ("_open_inside", "_pool", "_waits", "position", "strands")

    def __init__(self, pool: "Pool", position: int) -> None:
        self._pool, self.position = pool, position
        self._open_inside: dict[str | None, int] = {}  # for each span that has open children
        self.strands, self._waits = 1, 0

    @property
    def is_waiting(self) -> bool:
        return self._waits >= self.strands

    def note_event(self, event: Event) -> None:
        if not (step := event.type.endswith(":start") - event.type.endswith(":end")):
            return
        parent = event.trace.parent_span_id
        with lock:
            before = self._open_inside.pop(parent, 0)
            if (after := before + step) > 0:
                self._open_inside[parent] = after
            if before and after:  # a first child only takes its parent's place
                self.strands += step
                self._pool.reconsider(self)

    async def wait(self, event: asyncio.Event) -> None:
        """Let another row work until the event is set, and then wait for a turn to go on."""
        self._count_wait(1)
        try:
            await event.wait()
            await self._pool.turn_of(self)
        finally:
            self._count_wait(-1)

    def _count_wait(self, step: int) -> None:
        with lock:
            self._waits += step
            self._pool.reconsider(self)


class Pool:
    """Its owner calls `advance` each time that `changed` is set."""

    def __init__(self, work: Callable[[int], Coroutine[Any, Any, None]], size: int) -> None:
        self._work, self._size = work, size
        self.rows: dict[Row, asyncio.Task[None]] = {}
        self.changed, self.changed_at = Signal(), monotonic()
        self._working: set[Row] = set()
        self._promised: set[Row] = set()  # they have been given a turn, and have yet to wake
        self._unsure: set[Row] = set()
        self._ready: deque[tuple[Row, Signal]] = deque()
        self._ended: list[Row] = []

    @property
    def is_idle(self) -> bool:
        return not (self._working or self._ready or self._unsure or self._ended)

    def reconsider(self, row: Row) -> None:
        self._unsure.add(row)
        self.changed.send()

    async def turn_of(self, row: Row) -> None:
        with lock:
            if row in self._working:
                return
            self._ready.append((row, turn := Signal()))
        self.changed.send()
        try:
            await turn.wait()
        finally:
            self._promised.discard(row)
            turn.set()  # tells `advance` to skip it, if it was cancelled while in line

    def advance(self, take: Callable[[], int | None]) -> None:
        """Give free places to rows whose wait is over, and then to new ones."""
        self.changed_at = monotonic() if self.changed.is_set() else self.changed_at
        self.changed.clear()
        while self._ended:
            self._working.discard(row := self._ended.pop())
            if not (task := self.rows.pop(row)).cancelled():
                task.result()
        with lock:
            for row in self._unsure:
                if row in self.rows and (row in self._promised or not row.is_waiting):
                    self._working.add(row)
                else:
                    self._working.discard(row)
            self._unsure.clear()
            while self._ready and len(self._working) < self._size:
                self._wake_next()
        while len(self._working) < self._size and len(self.rows) < MOST_ROWS:
            if (position := take()) is None:
                break
            self._start(Row(self, position))

    def unblock(self) -> None:
        """Wake a row beyond the limit, as those at work may be waiting for a lock that it has."""
        with lock:
            if self._ready and len(self._working) < 2 * self._size:
                self._wake_next()
        self.changed_at = monotonic()

    def _wake_next(self) -> None:
        row, turn = self._ready.popleft()
        if not turn.is_set():
            self._working.add(row)
            self._promised.add(row)
            turn.send()

    def _start(self, row: Row) -> None:
        self._working.add(row)
        self.rows[row] = task = asyncio.create_task(self._run(row))
        task.add_done_callback(partial(self._note_end, row))

    async def _run(self, row: Row) -> None:
        current_row.set(row)
        wait_in_line.set(row.wait)
        await self._work(row.position)

    def _note_end(self, row: Row, _: object) -> None:
        self._ended.append(row)
        self.changed.send()

    async def close(self) -> None:
        await cancel_and_wait(list(self.rows.values()))

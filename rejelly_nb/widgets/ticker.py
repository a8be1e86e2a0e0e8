"""Redrawing a live view, rarely enough not to slow the kernel or the page."""

import contextvars
import threading
from collections.abc import Callable
from time import thread_time

from rejelly_nb.core.events.bus import log

_SHORTEST_WAIT = 0.1
_LONGEST_WAIT = 2.0
_WAIT_PER_CPU_SECOND = 25
_BYTES_PER_SECOND = 300_000  # Jupyter's server drops output past 1 MB a second


class Ticker:
    """Calls `draw`, which returns the bytes it sent, until it returns None or `stop` is called.

    It has a thread, since a view must keep up while the user's code blocks the event loop.
    """

    def __init__(self, draw: Callable[[], int | None]) -> None:
        self._draw = draw
        self._wake = threading.Event()
        self._stopped = False
        self._drawing = threading.RLock()
        run = contextvars.copy_context().run  # the kernel routes output to a cell by context
        threading.Thread(target=run, args=[self._tick], name="rejelly-view", daemon=True).start()

    def poke(self) -> None:
        """Draw now."""
        self._wake.set()

    def stop(self) -> None:
        """Once this returns, `draw` is not running and won't be called again."""
        with self._drawing:
            self._stopped = True
        self._wake.set()

    def _tick(self) -> None:
        wait, first = _SHORTEST_WAIT, True
        while True:
            self._wake.wait(wait)
            self._wake.clear()
            began = thread_time()
            with self._drawing:
                try:
                    if self._stopped or (sent := self._draw()) is None:
                        return
                except Exception:
                    log.exception("The live view failed. The run goes on.")
                    return
            # The first drawing imports libraries, so its time is not used to set the pace.
            effort = 0 if first else (thread_time() - began) * _WAIT_PER_CPU_SECOND
            wait = max(_SHORTEST_WAIT, min(effort, _LONGEST_WAIT), sent / _BYTES_PER_SECOND)
            first = False

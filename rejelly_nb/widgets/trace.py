"""A run's trace, as a widget."""

from threading import RLock
from typing import Any

import traitlets

from rejelly_nb.core.runtime.run import Run
from rejelly_nb.render.bundles import explorer_still, live_html
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.trace.search import matching
from rejelly_nb.render.trace.view import RunGroup
from rejelly_nb.widgets.base import HtmlWidget
from rejelly_nb.widgets.ticker import Ticker

_FIRST_ROWS = 300
_MAX_ROWS = 5_000
_CHARS = 250_000


class TraceWidget(HtmlWidget):
    """A trace to explore: with search, a failures-only filter, and details loaded on demand.

    It follows a run that is still going on. Assign to `run` to show another.

        ipywidgets.VBox([TraceWidget(last_run()), BudgetWidget()])
    """

    run = traitlets.Instance(Run, allow_none=True)
    query = traitlets.Unicode().tag(sync=True)
    failures_only = traitlets.Bool(False).tag(sync=True)

    def __init__(self, run: Run | None = None, **kwargs: Any) -> None:
        self._lock = RLock()
        self._group, self._rows = RunGroup(), _FIRST_ROWS
        self._opened: frozenset[str] = frozenset()
        self._ticker: Ticker | None = None
        super().__init__(self._act, **kwargs)
        self.run = run

    @traitlets.observe("run")
    def _follow(self, _change: object) -> None:
        self._stop_following()
        self._group = RunGroup([self.run] if self.run else [])
        self._rows, self._opened = _FIRST_ROWS, frozenset()
        if self._tick() is not None:
            self._ticker = Ticker(self._tick)

    def _tick(self) -> int | None:
        sent = self._draw()
        self._keep(hurry=sent is None)
        return sent

    def still(self) -> dict[str, str]:
        with self._lock:
            return explorer_still(self._group) if self._group.runs else super().still()

    @traitlets.observe("query", "failures_only")
    def _filter(self, _change: object) -> None:
        self._draw()

    def _draw(self) -> int | None:
        with self._lock:
            if not self._group.runs:
                self.show("")
                return None
            going_on = bool(self.run and self.run.on_cancel)
            only = matching(self._group.roots(self._group.runs), self.query, self.failures_only)
            limits = Limits(self._rows, _CHARS, 960, self._opened, only)
            sent = self.show(live_html(self._group, limits, explore=True, stoppable=going_on))
            return sent if going_on else None

    def _act(self, message: dict[str, Any]) -> None:
        match message:
            case {"action": "open", "id": str(key)}:
                self._opened |= {key}
            case {"action": "close", "id": str(key)}:
                self._opened -= {key}
            case {"action": "more"}:
                self._rows = min(self._rows * 2, _MAX_ROWS)
            case {"action": "stop"} if self.run:
                self.run.cancel()
        self._draw()

    def _stop_following(self) -> None:
        if self._ticker:
            self._ticker.stop()

    def close(self) -> None:
        self._stop_following()
        super().close()

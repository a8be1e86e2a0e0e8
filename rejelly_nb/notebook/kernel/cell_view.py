"""The view under a cell: a widget while it runs, then HTML that needs no kernel."""

import asyncio
import contextvars
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

from rejelly_nb import widgets
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import log
from rejelly_nb.core.events.spans import error_text, status_of
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.notebook.kernel.approval import show_arguments
from rejelly_nb.notebook.kernel.outputs import Display
from rejelly_nb.render.bundles import group_bundle, last_state, live_html
from rejelly_nb.render.trace.view import RunGroup
from rejelly_nb.widgets import keeper
from rejelly_nb.widgets.ticker import Ticker

if TYPE_CHECKING:
    from rejelly_nb.notebook.kernel.cell import Cell

_QUESTIONS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class _Question:
    id: str
    name: str
    arguments: str
    answer: Callable[[bool], object]


def _home_of(cell: "Cell") -> keeper.Home | None:
    if not (cell.id and (area := cell.outputs)):
        return None
    return keeper.Home(cellId=cell.id, request=area.request, count=cell.number, began=cell.began)


class CellView:
    """It is open from the first `add` until `finish`. A task that adds a run later reopens it."""

    def __init__(self, cell: "Cell") -> None:
        self._cell, self._id = cell, os.urandom(8).hex()
        self._group = RunGroup(kernel=cell.account)
        self._shown: set[str] = set()
        self._questions: dict[str, _Question] = {}
        self._widget: widgets.HtmlWidget | None = None
        self._ticker: Ticker | None = None
        self._kept_at = 0.0
        self._publish: Callable[..., None] = cell.shell.display_pub.publish
        area = cell.outputs if cell.settings.live and cell.attended else None
        self._display, self.live = area and Display(area), area is not None
        self._home = _home_of(cell.root)
        if self._display:
            # The widget replaces this only if the cell lasts long enough to be seen.
            self._display.show({"text/plain": ""}, keeper.label(self._id))

    def add(self, run: Run) -> None:
        self._shown.add(run.id)
        self._group.add(run)
        self._group.status = "running"
        if self.live and not self._ticker:
            self._ticker = Ticker(self._draw)

    def note_usage(self, record: UsageRecord) -> None:
        if record["root_id"] in self._shown:
            self._group.note_usage(record)

    def retire(self, run: Run) -> None:
        if run.id in self._shown:
            self._shown.remove(run.id)
            self._group.retire(run)

    def finish(self, error: BaseException | None) -> None:
        """Make it static. `error` is what ended the cell, which then shows its traceback."""
        if self._group.status != "running":
            return
        if ticker := self._ticker:
            self._ticker = None
            ticker.stop()
        self._group.status = "cancelled" if status_of(error) == "cancelled" else "ok"
        self._group.raised = error_text(error) if error else None
        final = self._final()
        if self._display:
            self._display.show(final, keeper.label(self._id, ended=True))
        elif self._cell.closed:  # nbconvert hears only the running cell, which a new context names
            contextvars.Context().run(self._publish, final)
        else:
            self._publish(final)
        if widget := self._widget:
            self._widget, self._group.raised = None, None
            widget.close()
            # A page that was reloaded gets no traceback, so its view has to show the error.
            keeper.keep_ended(self._id, self._final() if error else final, self._home)

    def _final(self) -> dict[str, str]:
        try:
            return group_bundle(self._group)
        except Exception:  # a rendering bug must not lose the cell's answer
            log.exception("The run's view could not be drawn. The run is in last_run().")
            return {"text/plain": ""}

    def _draw(self) -> int:
        assert self._display
        if not self._group.runs:
            return 0
        questions = list(self._questions.values())[:_QUESTIONS_SHOWN]
        html = live_html(self._group, stoppable=self._cell.clickable, questions=questions)
        if not self._widget:
            self._widget = widget = widgets.HtmlWidget(self._act, html=html)
            data, metadata = widget.output(self._id, still := last_state(self._group))
            self._display.show(data, metadata)
            return len(html) + self._keep(widget, still)
        sent = self._widget.show(html)
        if self._display.restore() or monotonic() - self._kept_at > keeper.SECONDS_BETWEEN_STILLS:
            sent += self._keep(self._widget, last_state(self._group))
        return sent

    def _keep(self, widget: "widgets.HtmlWidget", still: dict[str, str]) -> int:
        """It is repeated even if nothing has changed, as a reloaded page may be unable to ask."""
        self._kept_at = monotonic()
        stand_in = None if self._cell.clickable else last_state(self._group, ended=False)
        keeper.keep_live(self._id, widget.shown_id, still, self._home, stand_in)
        return len(still["text/html"]) * (2 if stand_in else 1)

    def _poke(self) -> None:
        if ticker := self._ticker:
            ticker.poke()

    def _act(self, message: dict[str, Any]) -> None:
        action = message.get("action")
        if action == "stop":
            self._cell.stop()
        elif action in ("approve", "deny") and (asked := self._questions.get(message["id"])):
            asked.answer(action == "approve")

    async def ask(self, name: str, arguments: Mapping[str, Any]) -> bool:
        loop, answers = asyncio.get_running_loop(), asyncio.Queue[bool]()
        question = _Question(
            os.urandom(8).hex(),
            name,
            show_arguments(arguments),
            lambda approved: loop.call_soon_threadsafe(answers.put_nowait, approved),
        )
        self._questions[question.id] = question
        self._poke()
        try:
            return await answers.get()
        finally:
            del self._questions[question.id]
            self._poke()

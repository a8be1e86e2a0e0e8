"""The view under a cell: a widget while it runs, then HTML that needs no kernel."""

import asyncio
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rejelly_nb import widgets
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import log
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.notebook.kernel.approval import show_arguments
from rejelly_nb.render.page import group_bundle, live_html
from rejelly_nb.render.trace.view import RunGroup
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


class CellView:
    def __init__(self, cell: "Cell") -> None:
        self._cell = cell
        self._group = RunGroup(kernel=cell.account)
        self._shown: set[str] = set()
        self._questions: dict[str, _Question] = {}
        self._widget: widgets.HtmlWidget | None = None
        self._publish: Callable[..., None] = cell.shell.display_pub.publish
        # Under %%capture and in a terminal, output can't be updated.
        updatable = hasattr(cell.shell.display_pub, "pub_socket")
        self.live = cell.settings.live and cell.attended and updatable
        if self.live:
            self._place = {"display_id": os.urandom(8).hex()}
            # Publish a placeholder. The widget replaces it only if the cell lasts long enough to be
            # seen.
            self._publish({"text/plain": ""}, transient=self._place)
            self._ticker = Ticker(self._draw)

    def add(self, run: Run) -> None:
        self._shown.add(run.id)
        self._group.add(run)

    def note_usage(self, record: UsageRecord) -> None:
        if record["root_id"] in self._shown:
            self._group.note_usage(record)

    def retire(self, run: Run) -> None:
        if run.id in self._shown:
            self._shown.remove(run.id)
            self._group.retire(run)

    def finish(self) -> None:
        if self.live:
            self._ticker.stop()
        try:
            final = group_bundle(self._group)
        except Exception:  # a rendering bug must not lose the cell's answer
            log.exception("The run's view could not be drawn. The run is in last_run().")
            final = {"text/plain": ""}
        if self.live:
            self._publish(final, transient=self._place, update=True)
        else:
            self._publish(final)
        if self._widget:
            self._widget.close()

    def _draw(self) -> int:
        if not self._group.runs:
            return 0
        questions = list(self._questions.values())[:_QUESTIONS_SHOWN]
        html = live_html(self._group, stoppable=self._cell.clickable, questions=questions)
        if self._widget:
            return self._widget.show(html)
        self._widget = widgets.HtmlWidget(self._act, html=html)
        # Colab draws the widget only with this metadata.
        data, metadata = self._widget._repr_mimebundle_() or ({}, {})
        data["text/plain"] = "Running…"
        self._publish(data, metadata, transient=self._place, update=True)
        return len(html)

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
        self._ticker.poke()
        try:
            return await answers.get()
        finally:
            del self._questions[question.id]
            self._ticker.poke()

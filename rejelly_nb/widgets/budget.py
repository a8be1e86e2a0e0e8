"""The budget table, as a widget."""

from typing import Any

import traitlets

from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.render.budget import account_gauges, budget_table
from rejelly_nb.render.page import budget_html
from rejelly_nb.store.ledger import ledger
from rejelly_nb.widgets.base import HtmlWidget
from rejelly_nb.widgets.ticker import Ticker


class BudgetWidget(HtmlWidget):
    """Tokens and cost by agent and by model, kept up to date: one run's, or else this kernel's.

    BudgetWidget(last_run())
    """

    run = traitlets.Instance(Run, allow_none=True)

    def __init__(self, run: Run | None = None, **kwargs: Any) -> None:
        self._ticker: Ticker | None = None
        super().__init__(**kwargs)
        self.run = run
        self.observe(self._follow, "run")
        self._follow(None)

    def _follow(self, _change: object) -> None:
        if self._ticker:
            self._ticker.stop()
        self._drawn: object = None
        self._ticker = None if self._draw() is None else Ticker(self._draw)

    def _draw(self) -> int | None:
        run, sent = self.run, 0
        going_on = run is None or run.on_cancel is not None
        account = run.account if run else host.defaults().account
        state = ledger.count, account and account.cap
        if state != self._drawn:
            self._drawn = state
            gauges = account_gauges(account) if account else []
            table = budget_table(ledger.totals([run] if run else None), gauges)
            sent = self.show(budget_html(table, inline=False))
        return sent if going_on else None

    def close(self) -> None:
        if self._ticker:
            self._ticker.stop()
        super().close()

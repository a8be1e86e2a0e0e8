"""The budget table, as a widget."""

from typing import Any

import traitlets

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.render.budget import BudgetTable, account_gauges, budget_table
from rejelly_nb.render.bundles import budget_bundle, budget_html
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
        going_on, account, sent = self._going_on, self._account, 0
        state = ledger.count, account and account.cap
        if state != self._drawn:
            self._drawn = state
            sent = self.show(budget_html(self._table(), inline=False))
        if sent or not going_on:
            self._keep()
        return sent if going_on else None

    @property
    def _going_on(self) -> bool:
        return self.run is None or self.run.on_cancel is not None

    @property
    def _account(self) -> Account | None:
        return self.run.account if self.run else host.defaults().account

    def _table(self) -> BudgetTable:
        gauges = account_gauges(account) if (account := self._account) else []
        return budget_table(ledger.totals([self.run] if self.run else None), gauges)

    def still(self) -> dict[str, str]:
        return budget_bundle(self._table(), ended=self._going_on)

    def close(self) -> None:
        if self._ticker:
            self._ticker.stop()
        super().close()

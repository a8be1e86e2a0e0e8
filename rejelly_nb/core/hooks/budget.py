import contextvars
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rejelly_nb.core.budget.account import Cap
from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.budget.usage import UsageRecord, is_costs
from rejelly_nb.core.runtime.booking import book, new_record, notify
from rejelly_nb.core.runtime.context import Context, in_run, open_draft
from rejelly_nb.core.runtime.threads import open_to_threads
from rejelly_nb.core.values.json import copy_json
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.errors import HookError


@dataclass(frozen=True, slots=True)
class BudgetState:
    """`own` is what an agent used itself, and `aggregate` adds its sub-agents."""

    own: UsageStats
    aggregate: UsageStats


@dataclass(frozen=True, slots=True)
class BudgetUpdate(BudgetState):
    delta: UsageStats


def _state(context: Context) -> BudgetState:
    if invocation := context.invocation:
        return BudgetState(invocation.own.read(), invocation.account.usage())
    return BudgetState(context.run.own.read(), context.account.usage())


def get_usage_stats() -> BudgetState:
    """Return copies of this agent's usage so far.

    get_usage_stats().aggregate.cost_usd
    """
    return _state(in_run("get_usage_stats"))


def equip_budget(
    on_update: Callable[[BudgetUpdate], object] | None = None,
    max_usd: float | None = None,
    max_tokens: int | None = None,
    max_calls: int | None = None,
) -> None:
    """Cap, or watch, what this agent and its sub-agents use. Earlier generations count.

    equip_budget(max_usd=0.50, on_update=lambda update: print(update.aggregate.cost_usd))
    """
    context = in_run("equip_budget")
    if context.invocation or context.in_tool:
        open_draft("equip_budget")
    account = context.invocation.account if context.invocation else context.account
    if (max_usd, max_tokens, max_calls) != (None, None, None):
        account.cap = account.cap.tightened(Cap.of(max_usd, max_tokens, max_calls))
        open_to_threads(account)
    elif on_update is None:
        raise HookError("equip_budget needs on_update, max_usd, max_tokens or max_calls.")
    if on_update is None:
        return
    if not callable(on_update) or inspect.iscoroutinefunction(on_update):
        raise HookError("on_update must be a plain function. For a cap, write max_usd=….")
    variables = contextvars.copy_context()

    def listener(record: UsageRecord) -> None:
        state = _state(context)
        update = BudgetUpdate(state.own, state.aggregate, UsageStats([record]))
        variables.copy().run(on_update, update)

    account.listeners.append(listener)


def record_tool_usage(
    name: str,
    *,
    costs: Mapping[str, int] | None = None,
    quantity: float = 1,
    unit: str = "call",
    details: Mapping[str, Any] | None = None,
) -> None:
    """Book what a tool used. `nano_usd` and `micro_usd` count as dollars; other units add up apart.

    record_tool_usage("search", costs={"micro_usd": 5_000}, unit="query")
    """
    context = in_run("record_tool_usage")
    if not isinstance(costs, Mapping | None):
        raise HookError(f"costs is a dict, such as {{'micro_usd': 5000}}, not {costs!r:.60}.")
    amounts, quantity = copy_json([dict(costs or {}), quantity], "record_tool_usage")
    if not is_costs(amounts):
        raise HookError(
            f"costs are whole numbers, 0 or more, per unit, not {amounts}. "
            "Give dollars as micro_usd or nano_usd: $0.005 is {'micro_usd': 5000}."
        )
    if not isinstance(quantity, int | float) or not 0 <= quantity < math.inf:
        raise HookError(f"quantity must be a number, 0 or more, not {quantity!r}.")
    record = new_record(context)
    record["tool"], record["costs"] = name, amounts
    record["quantity"], record["unit"] = quantity, unit
    record["details"] = preview(copy_json(dict(details), "details")) if details else None
    record = scrub(record)
    book(context, record)
    notify(context, record)

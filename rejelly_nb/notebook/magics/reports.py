"""What the magics say when they are asked for a setting."""

from collections.abc import Mapping
from typing import Any

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.usage import Usage, nano_usd
from rejelly_nb.core.llm.adapter import ModelLike, cost_of, model_name
from rejelly_nb.core.runtime.models import to_adapter
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.core.values.wording import format_usd
from rejelly_nb.render.budget import account_gauges, budget_table
from rejelly_nb.render.bundles import budget_bundle
from rejelly_nb.render.format import literal, printable
from rejelly_nb.store.ledger import ledger

_SAMPLE_TOKENS = 1_000  # below any long-context tier


def describe_model(model: ModelLike) -> str:
    adapter = to_adapter(model)
    name = model_name(adapter)
    samples = Usage(_SAMPLE_TOKENS, 0), Usage(0, _SAMPLE_TOKENS)
    costs = [cost for usage in samples if (cost := cost_of(adapter, usage)) is not None]
    if not costs:
        return (
            f"{name}: price unknown. Check the name; if it is right, give it a price with "
            f"OpenAIModel(..., price=Price(input, output)). {adapter.price_advice}"
        ).rstrip()
    given, written = (nano_usd(cost) * 1_000_000 // _SAMPLE_TOKENS for cost in costs)
    if not given and not written:
        return f"{name}: free"
    return f"{name}: {format_usd(given)} in, {format_usd(written)} out, per million tokens"


def describe_values(values: Mapping[str, Any]) -> str:
    shown = scrub(preview(values))
    return printable("\n".join(f"{key} = {literal(value, 200)}" for key, value in shown.items()))


def list_agents(namespace: Mapping[str, Any]) -> str:
    agents = [
        f"{name}{value.signature}".replace("__main__.", "")
        for name, value in namespace.items()
        if isinstance(value, Agent) and not name.startswith("_")
    ]
    return "\n".join(agents) or "No agents yet. Define one with %%agent or %%prompt."


def kernel_budget(account: Account) -> dict[str, str]:
    return budget_bundle(budget_table(ledger.totals(), account_gauges(account)))

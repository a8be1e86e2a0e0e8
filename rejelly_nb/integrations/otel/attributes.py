"""The names and attributes of spans. Nothing here holds a prompt or a reply, unless asked to."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import SpanKind

from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.events.types import USAGE
from rejelly_nb.core.values.json import dumps

Attributes = dict[str, Any]

_OPERATIONS = {
    "runWith": "invoke_workflow",
    "agent": "invoke_agent",
    "model:call": "chat",
    "tool:call": "execute_tool",
}
# For each kind of span: attributes, and the keys of its data that they come from.
_FROM_DATA = {
    "runWith": {"gen_ai.workflow.name": "name", "rejelly.run_id": "run_id"},
    "agent": {"gen_ai.agent.name": "name", "rejelly.path": "path"},
    "model:call": {"gen_ai.request.model": "model", "rejelly.attempt": "attempt"},
    "embed": {"rejelly.texts": "texts"},
    "tool:call": {"gen_ai.tool.name": "name", "gen_ai.tool.call.id": "call_id"},
}
_PROVIDERS = {  # those that the conventions spell otherwise
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_SETTINGS = ("temperature", "top_p", "top_k", "max_tokens", "seed")
_TOKENS = {
    "gen_ai.usage.input_tokens": "prompt_tokens",
    "gen_ai.usage.output_tokens": "completion_tokens",
    "gen_ai.usage.cache_read.input_tokens": "cache_read_tokens",
    "gen_ai.usage.cache_creation.input_tokens": "cache_write_tokens",
    "gen_ai.usage.reasoning.output_tokens": "reasoning_tokens",
    "gen_ai.response.time_to_first_chunk": "ttft_s",
    "rejelly.estimated": "estimated",
}
_POINT_KEYS_WITHOUT_TEXT = ("generation", "turn", "failure_type", "level")


def _operation_of(span: Span) -> str | None:
    embeds = span.kind == "model:call" and span.parent and span.parent.kind == "embed"
    return "embeddings" if embeds else _OPERATIONS.get(span.kind)


def name_of(span: Span) -> str:
    operation = _operation_of(span)
    return f"{operation} {span.name}" if operation else span.name


def kind_of(span: Span) -> SpanKind:
    remote = span.kind == "model:call" and span.data["provider"] not in ("local", "mock")
    return SpanKind.CLIENT if remote else SpanKind.INTERNAL


def at_start(span: Span) -> Attributes:
    """The attributes that are known when a span starts, which a sampler can use."""
    found = {name: span.data.get(key) for name, key in _FROM_DATA.get(span.kind, {}).items()}
    found |= {"gen_ai.operation.name": _operation_of(span), "rejelly.kind": span.kind}
    if span.kind == "model:call":
        provider = span.data["provider"]
        found["gen_ai.provider.name"] = _PROVIDERS.get(provider, provider)
    return encode(span.attributes | found)


def at_end(span: Span) -> Attributes:
    records = USAGE.data_in(span.events)
    found: Attributes = {"rejelly.status": span.status, "rejelly.reused": span.data.get("reused")}
    if span.failed:
        found["error.type"] = span.data["error"]["type"]
    if records:
        found |= _costs(UsageStats(records))
    if span.kind == "model:call" and records:
        tokens = {name: records[0].get(key) for name, key in _TOKENS.items()}
        found = records[0]["attributes"] | found | tokens | _from_turn(span)
    return encode(span.attributes | found)


def _costs(usage: UsageStats) -> Attributes:
    """The known costs of this span without its children, so that a sum counts nothing twice."""
    return {
        "rejelly.cost_usd": usage.cost_usd,
        "rejelly.saved_usd": usage.saved_usd or None,
        **{f"rejelly.cost_{unit}": amount for unit, amount in usage.other_costs.items()},
    }


def _from_turn(call: Span) -> Attributes:
    """The request settings and finish reason of a model call, which its parent turn records."""
    if (turn := call.parent) is None or turn.kind == "embed":
        return {}
    settings, reason = turn.given_setup.get("settings", {}), turn.data.get("finish_reason")
    return {
        **{f"gen_ai.request.{name}": settings.get(name) for name in _SETTINGS},
        "gen_ai.output.type": "json" if turn.given_setup.get("schema") else "text",
        "gen_ai.response.finish_reasons": [reason] if reason else None,
    }


def of_point(event: Event, content: bool) -> Attributes:
    data = event.data
    return encode({key: data[key] for key in data if content or key in _POINT_KEYS_WITHOUT_TEXT})


def encode(values: Mapping[str, Any]) -> Attributes:
    """Every backend takes scalars, and lists of one scalar type. Other values become JSON."""
    return {
        key: value if _is_scalar(value) or _is_array(value) else dumps(value).decode()
        for key, value in values.items()
        if value is not None
    }


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63)


def _is_array(value: object) -> bool:
    return (
        isinstance(value, list) and len(set(map(type, value))) <= 1 and all(map(_is_scalar, value))
    )

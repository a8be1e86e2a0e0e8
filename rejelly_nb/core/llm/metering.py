"""What a model call may use before it is sent, and what it did use."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from rejelly_nb.core.budget.admission import Claim
from rejelly_nb.core.budget.usage import Costs, Usage, UsageRecord, nano_usd
from rejelly_nb.core.llm.adapter import ModelAdapter, StreamOptions, model_name
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.values.json import dumps
from rejelly_nb.errors import ModelConfigError

DEFAULT_BOUND = 16_384
LEAST_BOUND = 16  # the Responses API refuses less
OUTPUT_LIMIT_OPTIONS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

_CHARS_PER_TOKEN = 4
# Allowances for what a server adds to a prompt, and for images: (typical, worst case).
_TEMPLATE_TOKENS = (3, 64)
_MESSAGE_TOKENS = (4, 8)
_TOOL_PREAMBLE_TOKENS = (0, 600)
_IMAGE_TOKENS = (1_000, 50_000)


def prompt_tokens(messages: Sequence[Message], options: StreamOptions, worst: bool) -> int:
    """Guess a prompt's size. The worst case is a token for every byte."""
    tokens = _TEMPLATE_TOKENS[worst] + _MESSAGE_TOKENS[worst] * len(messages)
    pieces: list[Any] = [options.schema or "", options.tools or ""]
    for message in messages:
        content = message["content"]
        if isinstance(content, str):
            pieces.append(content)
        else:
            pieces += [part["text"] for part in content if part["type"] == "text"]
            tokens += _IMAGE_TOKENS[worst] * sum(part["type"] == "image" for part in content)
        if len(message) > 2:
            pieces += [item for key, item in message.items() if key not in ("role", "content")]
    tokens += _TOOL_PREAMBLE_TOKENS[worst] * bool(options.tools)
    return tokens + len(dumps(pieces)) // (1 if worst else _CHARS_PER_TOKEN)


def estimate_output(options: StreamOptions, chars: int) -> int:
    written = -(-chars // _CHARS_PER_TOKEN)
    return min(written, options.max_tokens or written)


def estimate_usage(messages: Sequence[Message], options: StreamOptions, chars: int) -> Usage:
    return Usage(prompt_tokens(messages, options, worst=False), estimate_output(options, chars))


def is_costs(costs: object) -> bool:
    """Whether these are whole amounts, 0 or more, in units that can't be taken for dollars."""
    if not isinstance(costs, dict | Mapping):
        return False
    for unit, amount in costs.items():
        if type(amount) is not int or amount < 0 or str(unit).lower() == "usd":
            return False
    return True


def cost_of(model: ModelAdapter, usage: Usage) -> Costs | None:
    calculate = getattr(model, "calculate_cost", None)
    costs = calculate(usage) if calculate else None
    if costs is None:
        return None
    if not is_costs(costs):  # dollars in another form would pass every cap unseen
        raise ModelConfigError(
            f"calculate_cost of {model_name(model)} returned {costs!r:.60}. Return None, or whole "
            "numbers per unit: $0.005 is {'nano_usd': 5_000_000}."
        )
    return dict(costs)


def fill_record(record: UsageRecord, model: ModelAdapter, usage: Usage, turn: int) -> None:
    record["provider"], record["model"], record["turn"] = model.provider, model.id, turn
    record["prompt_tokens"] = usage.prompt_tokens
    record["completion_tokens"] = usage.completion_tokens
    record["cache_read_tokens"] = usage.cache_read_tokens
    record["cache_write_tokens"] = usage.cache_write_tokens
    record["reasoning_tokens"] = usage.reasoning_tokens


def own_limit(model: ModelAdapter, options: StreamOptions) -> int | None:
    """The limit that the user put on a reply."""
    for key in OUTPUT_LIMIT_OPTIONS:
        if limit := options.additional_options.get(key):
            return int(limit)
    return getattr(model, "max_tokens", None)


def highest_bound(model: ModelAdapter, options: StreamOptions) -> int | None:
    return own_limit(model, options) or getattr(model, "output_limit", None)


def make_claim(
    model: ModelAdapter, messages: Sequence[Message], options: StreamOptions, cut_at: int | None
) -> Claim:
    """The worst case of a call. `cut_at` is a bound that has already proved too low."""
    count = getattr(model, "max_prompt_tokens", None)
    prompt = count(messages, options) if count else prompt_tokens(messages, options, worst=True)
    bound = own_limit(model, options) or (cut_at * 4 if cut_at else DEFAULT_BOUND)
    bound = min(bound, highest_bound(model, options) or bound)

    @lru_cache(maxsize=4)
    def price(output: int) -> int | None:
        plain = cost_of(model, Usage(prompt, output))
        if plain is None:
            return None
        caching = cost_of(model, Usage(prompt, output, cache_write_tokens=prompt))
        return max(nano_usd(plain), nano_usd(caching or {}))

    least = min(bound, cut_at + 1 if cut_at else LEAST_BOUND)
    return Claim(model_name(model), prompt, bound, least, price)

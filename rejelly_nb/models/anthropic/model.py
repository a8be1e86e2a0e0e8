"""The adapter for Claude, and for every server that speaks Anthropic's Messages API."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

from rejelly_nb.core.budget.usage import Costs, Usage
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.errors import ModelConfigError
from rejelly_nb.models.anthropic import body
from rejelly_nb.models.anthropic.negotiation import (
    ANY_MODEL,
    CLAUDE,
    USUAL_OUTPUT_LIMIT,
    MessagesNegotiation,
)
from rejelly_nb.models.anthropic.reader import MessagesReader
from rejelly_nb.models.anthropic.usage import IN_THE_US, US_SURCHARGE, tier_of
from rejelly_nb.models.http.endpoint import Endpoint, find_endpoint
from rejelly_nb.models.presets import CUSTOM
from rejelly_nb.models.remote.model import RemoteModel, Wire
from rejelly_nb.models.remote.negotiation import Negotiation, WireRequest
from rejelly_nb.models.remote.prompt_cache import CacheRules

_ANTHROPIC = "anthropic"
_PREFIXES = (_ANTHROPIC, "ollama", "vllm")
_VERSION = "2023-06-01"
_CACHE_RULES = CacheRules(least_tokens=512, seconds=300, marks_tools=True)
_PREAMBLE_TOKENS = 400  # what the API may add for tools or a format, beyond the usual allowance


class AnthropicModel(RemoteModel):
    """Claude, or a model on another server that speaks the Messages API.

    AnthropicModel("claude-haiku-5-5", thinking={"type": "adaptive"}, reasoning_effort="low")
    AnthropicModel("name", base_url="http://localhost:8080", price=Price(input=0, output=0))

    The arguments are those of `OpenAIModel`. As in Anthropic's SDK, `base_url` needs no `/v1`.
    """

    _APIS: ClassVar[Mapping[str, Wire]] = {
        "messages": Wire(body.PATH, body.make_body, MessagesReader)
    }
    _NEGOTIATION = MessagesNegotiation
    _BATCH_PROVIDERS = (_ANTHROPIC, CUSTOM)
    _PRICED_SETTINGS = ("service_tier", "speed", "inference_geo", "cache_control")

    def _identify(self, name: str, provider: str | None, base_url: str | None) -> tuple[str, str]:
        if provider:
            return provider, name
        prefix, _, rest = name.partition(":")
        if rest and prefix in _PREFIXES:
            return prefix, rest
        return _ANTHROPIC if base_url is None else CUSTOM, name

    def _endpoint(self) -> Endpoint:
        usual = find_endpoint(self.provider, self._base_url)
        is_usual = self.provider == _ANTHROPIC and self._base_url is None
        moved_to = os.environ.get("ANTHROPIC_BASE_URL") if is_usual else None
        return _for_messages(usual, moved_to, self.provider == _ANTHROPIC or "claude" in self.id)

    def _own_headers(self, endpoint: Endpoint, key: str) -> dict[str, str]:
        if key and self.provider in (_ANTHROPIC, CUSTOM):
            return endpoint.headers("") | {"x-api-key": key, "anthropic-version": _VERSION}
        return endpoint.headers(key) | {"anthropic-version": _VERSION}

    def _request(
        self, negotiation: Negotiation, messages: Sequence[Message], options: StreamOptions
    ) -> WireRequest:
        request = super()._request(negotiation, messages, options)
        is_unset = self.max_tokens is None and request.limit_is_ours
        if is_unset and (least := self.least_max_tokens(options)) > USUAL_OUTPUT_LIMIT:
            raise ModelConfigError(
                f"budget_tokens={least - 1:,} leaves no room for an answer in the usual limit of "
                f"{USUAL_OUTPUT_LIMIT:,} tokens. Set max_tokens above it."
            )
        return request

    def _cache_rules(self) -> CacheRules | None:
        return _CACHE_RULES

    def _tier(self) -> str | None:
        return tier_of(self._settings)

    def _asks_for_long_writes(self) -> bool:
        control = self._settings.get("cache_control")
        return isinstance(control, dict) and control.get("ttl") == "1h"

    @property
    def price_advice(self) -> str:  # type: ignore[override]
        return f"AnthropicModel takes price= in the same way. {super().price_advice}".rstrip()

    def calculate_cost(self, usage: Usage) -> Costs | None:
        tier = usage.tier or self._tier()
        if self.price or not (tier and tier.endswith(IN_THE_US)):
            return super().calculate_cost(usage)
        costs = super().calculate_cost(replace(usage, tier=tier.removesuffix(IN_THE_US)))
        return costs and costs | {"nano_usd": round(costs["nano_usd"] * US_SURCHARGE)}

    def max_prompt_tokens(self, messages: Sequence[Message], options: StreamOptions) -> int:
        preambles = bool(options.tools) + bool(options.schema)
        return super().max_prompt_tokens(messages, options) + _PREAMBLE_TOKENS * preambles

    def least_max_tokens(self, options: StreamOptions) -> int:
        thinking = options.additional_options.get("thinking") or self._settings.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, Mapping) else None
        return budget + 1 if isinstance(budget, int) else 0


@lru_cache(maxsize=256)
def _for_messages(endpoint: Endpoint, moved_to: str | None, is_claude: bool) -> Endpoint:
    """The provider's endpoint, as this API is spoken to it."""
    if moved_to:  # this URL is from the environment, so it pairs with the key there
        moved = find_endpoint(_ANTHROPIC, moved_to)
        needs_key = moved.url.startswith(endpoint.url.removesuffix("/v1"))
        endpoint = replace(moved, key_variable=endpoint.key_variable, needs_key=needs_key)
    url = endpoint.url.removesuffix("/v1/messages").removesuffix("/v1") + "/v1"
    dialect = CLAUDE if is_claude else ANY_MODEL
    return replace(endpoint, url=url, dialect=dialect, adapter="AnthropicModel")

"""The adapter for OpenAI, and for every server that speaks one of its two APIs."""

import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import ClassVar

from rejelly_nb.core.llm.adapter import model_name
from rejelly_nb.core.llm.embedding import BatchLimits, Embeddings
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.values.json import dumps
from rejelly_nb.models.http.errors import BrokenConnection, ServerFault
from rejelly_nb.models.openai import chat, embeddings, responses
from rejelly_nb.models.openai.documents import refuse_if_dropped
from rejelly_nb.models.presets import CUSTOM, PRESETS
from rejelly_nb.models.remote.model import RemoteModel, Wire
from rejelly_nb.models.remote.negotiation import Negotiation, WireRequest
from rejelly_nb.models.remote.prompt_cache import CacheRules

_GPT_VERSION = re.compile(r"(?:openai/)?gpt-(\d)(?:\.(\d+))?(?:-|$)")
_CACHE_RULES = CacheRules(least_tokens=1024, seconds=1800, marks_tools=False)
_GPT_4O_MINI_IMAGE_TOKENS = 50_000  # it counts an image as 33 times the tokens that gpt-4o does


class OpenAIModel(RemoteModel):
    """A model on OpenAI, on a preset provider, or on any compatible server.

    OpenAIModel("gpt-6-luna", reasoning_effort="low")
    OpenAIModel("ollama:qwen3", max_tokens=2000)
    OpenAIModel("name", base_url=url, api_key=key, price=Price(input=0.25, output=2))

    Other keywords go into every request. `timeout` is the longest silence, in seconds, and
    `retries` how often a passing fault is tried again. A key from the environment never goes to
    a `base_url`. With `prompt_cache=False`, nothing in a prompt is marked to be cached.
    """

    _APIS: ClassVar[Mapping[str, Wire]] = {
        "chat": Wire(chat.PATH, chat.make_body, chat.ChatReader),
        "responses": Wire(responses.PATH, responses.make_body, responses.ResponsesReader),
    }
    _BATCH_PROVIDERS = ("openai", CUSTOM)

    def _identify(self, name: str, provider: str | None, base_url: str | None) -> tuple[str, str]:
        if provider:
            return provider, name
        prefix, _, rest = name.partition(":")
        # On an unknown server "mistral:7b" is a whole name, but "vllm:…" can only be a prefix.
        if rest and prefix in PRESETS and (base_url is None or PRESETS[prefix].url_variable):
            return prefix, rest
        return "openai" if base_url is None else CUSTOM, name

    def _request(
        self, negotiation: Negotiation, messages: Sequence[Message], options: StreamOptions
    ) -> WireRequest:
        refuse_if_dropped(self, negotiation.endpoint.url, messages)
        return super()._request(negotiation, messages, options)

    @property
    def batch_limits(self) -> BatchLimits:
        return BatchLimits(self._endpoint().dialect.embedding_texts)

    async def embed(self, texts: Sequence[str]) -> Embeddings:
        """Make one request for embeddings. `rejelly_nb.embed` batches, caps and books these."""
        negotiation = self._negotiation()
        endpoint = negotiation.endpoint
        url, key = endpoint.url_of(embeddings.PATH), endpoint.key(self._api_key)
        body = dumps(embeddings.make_body(self.id, texts, self._settings))
        post = import_module("rejelly_nb.models.http.client").post
        try:
            response = await post(url, endpoint.headers(key) | self._headers, body, self.timeout)
            negotiation.reached = True
            reply = await embeddings.read_reply(response, model_name(self))
        except (ServerFault, BrokenConnection) as fault:
            error = self._to_error(fault, negotiation, key)
            raise embeddings.as_overflow(error, fault, model_name(self)) or error from None
        negotiation.answered += 1
        return reply

    def _cache_rules(self) -> CacheRules | None:
        """Models before GPT-5.6 cache by themselves, and charge nothing for writing."""
        version = _GPT_VERSION.match(self.id)
        is_recent = version and (int(version[1]), int(version[2] or 0)) >= (5, 6)
        return _CACHE_RULES if is_recent else None

    def _asks_for_long_writes(self) -> bool:
        options = self._settings.get("prompt_cache_options")
        return isinstance(options, dict) and options.get("ttl") == "12h"

    def max_prompt_tokens(self, messages: Sequence[Message], options: StreamOptions) -> int:
        tokens = super().max_prompt_tokens(messages, options)
        if "gpt-4o-mini" in self.id:
            contents = (message["content"] for message in messages)
            parts = [part for each in contents if not isinstance(each, str) for part in each]
            images = [part for part in parts if part["type"] == "image"]
            tokens += _GPT_4O_MINI_IMAGE_TOKENS * len(images)
        return tokens

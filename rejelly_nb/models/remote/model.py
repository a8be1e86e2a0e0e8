"""The base of the adapters that send requests to a server."""

import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, Literal, NamedTuple, get_args

from rejelly_nb.core.budget.usage import BATCH_TIER, Costs, Usage, usd_to_nano
from rejelly_nb.core.llm.adapter import ModelAdapter, model_name
from rejelly_nb.core.llm.events import ModelEvent, Note, Queued
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.values.json import copy_json, dumps
from rejelly_nb.core.values.secrets import register_secret
from rejelly_nb.errors import (
    ContextOverflowError,
    ModelConfigError,
    ModelError,
    OutputTruncatedError,
    RateLimitError,
    RequestAdjustedError,
    ServerUnreachableError,
)
from rejelly_nb.models.http.endpoint import Endpoint, find_endpoint
from rejelly_nb.models.http.errors import BrokenConnection, ServerFault, overflow_advice
from rejelly_nb.models.http.identity import is_credential, routing_digest
from rejelly_nb.models.presets import CUSTOM, PRESETS, Api, SchemaMode
from rejelly_nb.models.price import Price
from rejelly_nb.models.remote.documents import note_documents
from rejelly_nb.models.remote.negotiation import Negotiation, WireRequest
from rejelly_nb.models.remote.prompt_cache import CacheRules, PromptCache
from rejelly_nb.models.remote.reader import Reader
from rejelly_nb.models.remote.stream import read_reply
from rejelly_nb.models.remote.terms import Surprises, Terms, served_as
from rejelly_nb.models.settings import check, check_choice, checked_headers, split_settings

_FREE = Price(0, 0)
_MAX_ADJUSTMENTS = 12
_RETRIES_IF_NEVER_REACHED = 1

# aiohttp and the price list take longer to import than all the rest, so they wait for a call.
_load = cache(import_module)


class Wire(NamedTuple):
    """An API: where a request goes, how its body is made, and how its reply is read."""

    path: str
    make_body: Callable[[WireRequest], dict[str, Any]]
    make_reader: Callable[[WireRequest], Reader]


class RemoteModel(ModelAdapter):
    """A model behind an HTTP API. A subclass says which APIs it speaks, and to whom."""

    _APIS: ClassVar[Mapping[str, Wire]]
    _NEGOTIATION: ClassVar[type[Negotiation]] = Negotiation
    _BATCH_PROVIDERS: ClassVar[tuple[str, ...]] = ()  # those that take batches in these APIs
    # A cap must know of these before a request is made.
    _PRICED_SETTINGS: ClassVar[tuple[str, ...]] = ("service_tier",)

    def __init__(
        self,
        name: str,
        *,
        provider: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        api: Api | None = None,
        price: Price | None = None,
        schema_mode: SchemaMode | Literal["auto"] = "auto",
        headers: Mapping[str, str] | None = None,
        timeout: float = 600,
        retries: int = 6,
        prompt_cache: bool = True,
        **settings: Any,
    ) -> None:
        check_choice("provider", provider, (None, *PRESETS))
        check_choice("api", api, (None, *self._APIS))
        check_choice("schema_mode", schema_mode, ("auto", *get_args(SchemaMode)))
        check(isinstance(name, str) and name.strip(), "name", "a model's name", name)
        check(isinstance(price, Price | None), "price", "a Price(input=…, output=…)", price)
        check(isinstance(api_key, str | None), "api_key", "a string", type(api_key))
        check(type(retries) is int and retries >= 0, "retries", "0 or more", retries)
        check(isinstance(prompt_cache, bool), "prompt_cache", "True or False", prompt_cache)
        is_time = isinstance(timeout, int | float) and 0 < timeout < math.inf
        check(is_time, "timeout", "a number of seconds", timeout)
        self._base_url = None if base_url is None else str(base_url)
        self.provider, self.id = self._identify(name.strip(), provider, self._base_url)
        self.price, self.timeout, self.retries = price, timeout, retries
        self._api, self._api_key, self._headers = api, api_key, checked_headers(headers or {})
        self._schema_mode = None if schema_mode == "auto" else schema_mode
        self._settings, self.max_tokens = split_settings(copy_json(settings, "settings"))
        self._negotiations: dict[str, Negotiation] = {}
        self._surprises = Surprises()
        rules = self._cache_rules() if prompt_cache else None
        self._cache = rules and PromptCache(rules)
        self._hide_secrets()
        if self._base_url is not None:
            self._endpoint()

    def _identify(self, name: str, provider: str | None, base_url: str | None) -> tuple[str, str]:
        """The provider and the model's own name."""
        raise NotImplementedError

    def __repr__(self) -> str:
        where = f", base_url={self._negotiation().endpoint.url!r}" if self._base_url else ""
        name = self.id if self.provider == CUSTOM else model_name(self)
        return f"{type(self).__name__}({name!r}{where})"

    def __getstate__(self) -> dict[str, Any]:
        cache = self._cache and PromptCache(self._cache.rules)
        return self.__dict__ | {"_negotiations": {}, "_cache": cache}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._hide_secrets()

    def _hide_secrets(self) -> None:
        register_secret((self._api_key or "").strip())
        for name, value in self._headers.items():
            if is_credential(name, value):
                register_secret(value.rpartition(" ")[2])

    def _endpoint(self) -> Endpoint:
        return find_endpoint(self.provider, self._base_url)

    def _own_headers(self, endpoint: Endpoint, key: str) -> dict[str, str]:
        return endpoint.headers(key)

    def _cache_rules(self) -> CacheRules | None:
        """How the model caches a prefix that is marked, or None if it takes no marks."""
        return None

    def _negotiation(self) -> Negotiation:
        endpoint = self._endpoint()
        if (negotiation := self._negotiations.get(endpoint.url)) is None:
            limit_field = endpoint.dialect.limit_field
            negotiation = self._NEGOTIATION(endpoint, self._schema_mode, limit_field)
            self._negotiations[endpoint.url] = negotiation
        return negotiation

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        """All that shapes a reply besides the prompt: a stored reply is reused only under these."""
        url = self._endpoint().url
        chosen = {"api": self._api, "schema_mode": self._schema_mode, "max_tokens": self.max_tokens}
        return {"endpoint": url, **{k: v for k, v in chosen.items() if v}, **self._settings}

    def behaviour_digest(self) -> str:
        query = self._endpoint().query
        return routing_digest(self._headers, query) if self._headers or query else ""

    @property
    def output_limit(self) -> int | None:  # type: ignore[override]
        return self._negotiation().output_limit

    def price_for(self, prompt_tokens: int = 0) -> Price | None:
        """The rates for a prompt of this size, or None if they are unknown."""
        if self.price or (preset := PRESETS.get(self.provider)) is None:
            return self.price
        if preset.catalog:
            catalog = _load("rejelly_nb.models.list_prices")
            tier = self._tier()
            listed: Price | None = catalog.list_price(preset.catalog, self.id, prompt_tokens, tier)
            return listed
        # Ollama hands its cloud models on to a paid service.
        is_own = self._endpoint().own_server
        return _FREE if is_own and not self.id.endswith((":cloud", "-cloud")) else None

    def calculate_cost(self, usage: Usage) -> Costs | None:
        if self.price is None and usage.cost_usd is not None:
            return {"nano_usd": usd_to_nano(usage.cost_usd)}
        preset = PRESETS.get(self.provider)
        if self.price is None and preset and preset.catalog:
            catalog = _load("rejelly_nb.models.list_prices")
            listed: Costs | None = catalog.list_cost(preset.catalog, self.id, self._tier(), usage)
            return listed
        price = self.price_for(usage.prompt_tokens)
        # A server that we know nothing about may give no discount.
        if price and preset and usage.tier and BATCH_TIER in usage.tier:
            price = price.in_a_batch()
        return price.cost(usage) if price else None

    @property
    def price_advice(self) -> str:  # type: ignore[override]
        return (
            PRESETS[self.provider].price_advice.format(model=self.id)
            if self.provider in PRESETS
            else ""
        )

    def possible_usages(self, prompt_tokens: int, completion_tokens: int) -> list[Usage]:
        every = (Terms(long_writes=self._asks_for_long_writes()), *self._surprises.dearer)
        return [usage for each in every for usage in each.usages(prompt_tokens, completion_tokens)]

    def _tier(self) -> str | None:
        """The tier of service that requests ask for."""
        return self._settings.get("service_tier")

    def _asks_for_long_writes(self) -> bool:
        """Whether requests ask to be cached for an hour or more, which costs more."""
        return False

    async def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        negotiation = self._negotiation()
        endpoint, request = negotiation.endpoint, self._request(negotiation, messages, options)
        path, make_body, make_reader = self._APIS[self._api or request.api]
        key, reader = endpoint.key(self._api_key), make_reader(request)
        headers = self._own_headers(endpoint, key) | self._headers
        if request.schema_mode:
            yield Note({"schema_mode": request.schema_mode})
        if request.schema_mode or request.messages is not messages:
            yield request.as_sent()
        post, failure = _load("rejelly_nb.models.http.client").post, None
        plan = self._cache and self._cache.plan(request, options)
        try:
            if plan:
                yield Queued(True)
                request.marks = await plan.choose()
            yield Queued(False)  # starts the call's timer, so that it excludes the import above
            response = await post(
                endpoint.url_of(path), headers, dumps(make_body(request)), self.timeout
            )
            negotiation.reached, batches = True, read_reply(response, reader, self.timeout)
            try:
                yield Note({"http_status": response.status})
                async for batch in batches:
                    if plan:
                        plan.reply_began()
                    for event in batch:
                        yield event
            finally:
                await batches.aclose()
                response.close()
        except (ServerFault, BrokenConnection) as fault:
            failure = self._explain(fault, negotiation, request, key)
        finally:
            if plan:
                plan.close()
        for event in reader.drain() if failure else reader.close():
            yield event
        if usage := reader.counted():
            self._surprises.note(usage, self)
            if served := served_as(usage, self.id, self._tier()):
                yield Note({"served_as": served})
            yield usage
        if failure:
            raise failure
        negotiation.answered += 1
        if usage and reader.may_have_cut_prompt:
            await self._check_prompt(request, usage, headers)
        if reader.finish == "length" and request.limit_is_allowance:
            raise OutputTruncatedError(
                f"The reply of {model_name(self)} was cut off at {request.limit:,} tokens, the "
                "most that your plan or balance allows. Raise that, or ask for less."
            )

    async def _check_prompt(
        self, request: WireRequest, usage: Usage, headers: Mapping[str, str]
    ) -> None:
        """Raise if the server answered only a part of the prompt."""
        ollama = _load("rejelly_nb.models.remote.ollama")  # it needs the HTTP client
        if window := await ollama.window_that_cut(
            request, usage.prompt_tokens, headers, self.timeout
        ):
            raise ContextOverflowError(
                f"Ollama cut the prompt of {model_name(self)} to fit a context window of "
                f"{window:,} tokens, so its answer is not used. "
                + overflow_advice(PRESETS["ollama"])
            )

    def _request(
        self, negotiation: Negotiation, messages: Sequence[Message], options: StreamOptions
    ) -> WireRequest:
        settings, limit = self._settings, self.max_tokens
        if options.additional_options:
            added, added_limit = split_settings(options.additional_options)
            for name in added.keys() & self._PRICED_SETTINGS:
                raise ModelConfigError(f"{name} changes the price, so set it on the model.")
            settings, limit = settings | added, added_limit or limit
        return negotiation.request(self.id, messages, options, settings, limit)

    def _explain(
        self,
        fault: ServerFault | BrokenConnection,
        negotiation: Negotiation,
        request: WireRequest,
        key: str,
    ) -> ModelError:
        name, error = model_name(self), self._to_error(fault, negotiation, key)
        if isinstance(fault, BrokenConnection):
            return error
        is_invalid = fault.status in (400, 422) and not isinstance(error, ModelConfigError)
        change = negotiation.fit_allowance(request, fault.message)
        if is_invalid and not change:
            change = negotiation.adjust(request, fault.message)
        if not (change or self._api):
            change = negotiation.switch_api(request, fault.status, fault.message)
        if change:
            return RequestAdjustedError(
                f"{name} refused the request, which is sent again {change}: {fault.message:.300}",
                status=fault.status,
                retries=_MAX_ADJUSTMENTS,
                retry_after=0,
            )
        was_moved = request.api == "responses" and negotiation.endpoint.dialect.api != "responses"
        if was_moved and fault.status in (404, 405):
            negotiation.api = None  # requests that don't need it may still work
            return ServerUnreachableError(
                f"{name} needs the Responses API for this request, but {negotiation.endpoint.url} "
                "doesn't serve it. Use a gateway that does, or try reasoning_effort='none'.",
                status=fault.status,
            )
        # Nothing is left to adjust, so forget what we learned: it may be wrong.
        if is_invalid and type(error) is ModelError:
            self._negotiations.pop(negotiation.endpoint.url, None)
        note_documents(error, request.messages)
        return error

    def _to_error(
        self, fault: ServerFault | BrokenConnection, negotiation: Negotiation, key: str
    ) -> ModelError:
        name, retries = model_name(self), self.retries
        if isinstance(fault, ServerFault):
            error = fault.to_error(name, negotiation.endpoint, key, retries)
            if isinstance(error, RateLimitError):
                error.progress = negotiation.answered
            return error
        if not fault.sent and not negotiation.reached:  # more likely a wrong URL than an outage
            retries = min(retries, _RETRIES_IF_NEVER_REACHED)
        return fault.to_error(name, negotiation.endpoint, self.timeout, retries)

"""A remote model as a batch uses it: the same bodies and readers, with no connection between."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rejelly_nb.core.budget.usage import BATCH_TIER, Costs, Usage
from rejelly_nb.core.llm.adapter import (
    ModelAdapter,
    ModelLike,
    WrappedModel,
    metered_stream,
    model_name,
)
from rejelly_nb.core.llm.events import ModelEvent
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.prompting.chat_request import ChatRequest, request_maker
from rejelly_nb.core.runtime.models import AugmentedModel, to_adapter
from rejelly_nb.core.values.json import dumps
from rejelly_nb.errors import ModelError
from rejelly_nb.models.http.errors import BrokenConnection, ServerFault
from rejelly_nb.models.presets import Api
from rejelly_nb.models.price import STANDARD_TIERS
from rejelly_nb.models.remote.model import RemoteModel
from rejelly_nb.models.remote.negotiation import WireRequest
from rejelly_nb.models.remote.prompt_cache import CachePlan


def innermost(model: ModelAdapter) -> ModelAdapter:
    """The model without its middleware."""
    return innermost(model.model) if isinstance(model, AugmentedModel) else model


def why_no_batches(model: ModelAdapter) -> str | None:
    """Why the model's requests can't go in a batch, or None if they can."""
    model, name = innermost(model), model_name(model)
    # A batch would bypass the `stream` of a user's subclass.
    if not isinstance(model, RemoteModel) or type(model).stream is not RemoteModel.stream:
        return f"{name} has no batch API"
    if model.provider not in model._BATCH_PROVIDERS:
        return f"{name} has no batch API that {type(model).__name__} can use"
    if _speed_and_place(model._tier())[0] not in STANDARD_TIERS:
        return f"{name} asks for the {model._tier()} tier, which batches don't have"
    return None


def goes_in_a_batch(model: ModelLike) -> bool:
    """Whether model middleware is handling a chat request that will be part of a batch."""
    in_batch_job = request_maker.get() is not ChatRequest
    return bool(in_batch_job and metered_stream.get() and not why_no_batches(to_adapter(model)))


def _speed_and_place(tier: str | None) -> tuple[str | None, str]:
    """A tier's name may end with where it is served, as in "standard in the US"."""
    speed, space, place = (tier or "").partition(" ")
    return speed or None, space + place


class BatchedModel(WrappedModel, sends_requests=False):
    """Prices a model's calls at batch rates, and makes and reads the lines of its batches."""

    model: RemoteModel

    def __init__(self, model: RemoteModel) -> None:
        super().__init__(model)
        self.endpoint, self.behaviour = model._endpoint(), model.behaviour_digest()

    def headers(self) -> dict[str, str]:
        """Those of its usual requests, its key among them."""
        return self.model._own_headers(self.endpoint, self._key()) | self.model._headers

    def _key(self) -> str:
        return self.endpoint.key(self.model._api_key)

    def path_of(self, api: str) -> str:
        return self.model._APIS[api].path

    def calculate_cost(self, usage: Usage) -> Costs | None:
        return self.model.calculate_cost(replace(usage, tier=self._tier_of(usage)))

    def _tier_of(self, usage: Usage) -> str:
        """OpenAI says that the rows of a batch had the default tier."""
        return BATCH_TIER + _speed_and_place(usage.tier or self.model._tier())[1]

    def prepare(self, messages: Sequence[Message], options: StreamOptions) -> WireRequest:
        request = self.model._request(self.model._negotiation(), messages, options)
        request.api, request.without = self.model._api or request.api, request.without | {"stream"}
        return request

    def plan_cache(self, request: WireRequest, options: StreamOptions) -> CachePlan | None:
        return self.model._cache.plan(request, options) if self.model._cache else None

    def body_of(self, request: WireRequest) -> dict[str, Any]:
        body = self.model._APIS[request.api].make_body(request)
        del body["stream"]
        return body

    def read(self, request: WireRequest, reply: Any) -> Iterator[ModelEvent]:
        """The events of a whole reply. An error in it is raised after its usage."""
        reader, failure = self.model._APIS[request.api].make_reader(request), None
        try:
            # OGX gives a reply as a string of JSON.
            reader.read([(b"", reply.encode() if isinstance(reply, str) else dumps(reply))])
            if not reader.finish:
                raise ServerFault("unreadable: the reply has no end")
        except ServerFault as fault:
            failure = self.explain(fault)
            failure.retries = 0  # it was paid for, and the next would probably be no better
        yield from reader.drain()
        if not failure:
            yield from reader.close()
        if usage := reader.counted():
            usage.tier = self._tier_of(usage)
            self.model._surprises.note(usage, self)
            yield usage
        if failure:
            raise failure

    def usage_in(self, api: Api, reply: Any) -> Usage | None:
        """What a reply says that it used, when nothing else of its request is known."""
        request = self.prepare([{"role": "user", "content": ""}], StreamOptions())
        request.api = api
        with suppress(ModelError):
            return next((e for e in self.read(request, reply) if isinstance(e, Usage)), None)
        return None

    def explain(
        self, fault: ServerFault | BrokenConnection, request: WireRequest | None = None
    ) -> ModelError:
        """The error for a fault. Given the `request` that met it, the model may adjust the next."""
        negotiation = self.model._negotiation()
        if request is None:
            return self.model._to_error(fault, negotiation, self._key())
        return self.model._explain(fault, negotiation, request, self._key())

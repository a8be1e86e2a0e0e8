"""The interface that every model implements."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, Protocol

from rejelly_nb.core.budget.usage import Costs, Usage, is_costs
from rejelly_nb.core.llm.events import ModelEvent
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import OUTPUT_LIMIT_OPTIONS, StreamOptions, without_limit
from rejelly_nb.core.llm.tokens import prompt_tokens
from rejelly_nb.core.values.wording import qualified_name
from rejelly_nb.errors import ModelConfigError

Stream = Callable[[Any, Sequence[Message], StreamOptions], AsyncIterator[ModelEvent]]

ANY_BEHAVIOUR = "*"  # of a model that has no replies of its own, and so takes any recorded ones

# While model middleware runs, this is the runtime's function that reserves, sends and books.
metered_stream: ContextVar[Stream | None] = ContextVar("rejelly_metered_stream", default=None)


class ModelAdapter:
    """A model. Give it an `id`, a `provider` and a `stream`; the rest has defaults.

    `settings` is JSON for all else that shapes a reply, such as the endpoint and the temperature.
    `max_tokens` is the user's limit on a reply, and `output_limit` the most the model can write.
    """

    id: str
    provider: str
    settings: Mapping[str, Any] | None = None
    max_tokens: int | None = None
    output_limit: int | None = None
    price_advice: str = ""  # where a user can find its price, if we don't know it

    def __init_subclass__(cls, sends_requests: bool = True, **options: Any) -> None:
        """Wrap `stream`, so that a request is booked even if middleware calls it directly."""
        super().__init_subclass__(**options)
        if sends_requests and not hasattr(cls.stream, "is_metered"):
            cls.stream = _metered(cls.stream)  # type: ignore[method-assign, assignment]

    def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        """Make one request. Don't retry: raise a `ModelError` that says how often to."""
        raise NotImplementedError(f"{type(self).__name__} needs a `stream` method.")

    def calculate_cost(self, usage: Usage) -> Costs | None:
        """Whole numbers per billing unit, or None if the price is unknown."""
        return None

    def possible_usages(self, prompt_tokens: int, completion_tokens: int) -> list[Usage]:
        """The ways in which so many tokens may be billed. A cap holds room for the dearest."""
        plain = Usage(prompt_tokens, completion_tokens)
        return [plain, Usage(prompt_tokens, completion_tokens, cache_write_tokens=prompt_tokens)]

    def max_prompt_tokens(self, messages: Sequence[Message], options: StreamOptions) -> int:
        """The most tokens that this prompt can be billed as."""
        return prompt_tokens(messages, options, worst=True)

    def least_max_tokens(self, options: StreamOptions) -> int:
        """The lowest limit on the reply that the server accepts. A cap holds room for so much."""
        return 0

    def fingerprint(self, with_limit: bool = False) -> list[Any]:
        """JSON for all that shapes a reply. A stored reply is reused only if this is unchanged.

        A limit on the reply's length doesn't shape a reply that fits it, so it is left out.
        """
        settings = self.settings
        return [self.provider, self.id, settings if with_limit else without_limit(settings)]

    def behaviour_digest(self) -> str:
        """A digest of what shapes a reply but can't be in `settings`, which traces show."""
        return ""


def _metered(stream: Stream) -> Stream:
    @wraps(stream)
    def metered(
        self: ModelAdapter, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        return (current_meter() or stream)(self, messages, options)

    vars(metered)["is_metered"] = True
    return metered


def current_meter() -> Stream | None:
    """A function, because a notebook's adapter is pickled with the globals that `stream` uses."""
    return metered_stream.get()


class PlainModel(Protocol):
    """A class of the user's that doesn't derive from `ModelAdapter`."""

    @property
    def id(self) -> str: ...

    @property
    def provider(self) -> str: ...

    def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]: ...


ModelLike = ModelAdapter | PlainModel | str


class WrappedModel(ModelAdapter):
    """Delegates to another model, and supplies defaults for the members that it lacks."""

    def __init__(self, model: PlainModel) -> None:
        self.model, self.id, self.provider = model, model.id, model.provider

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    @property
    def settings(self) -> Mapping[str, Any] | None:  # type: ignore[override]
        return getattr(self.model, "settings", None)

    @property
    def max_tokens(self) -> int | None:  # type: ignore[override]
        return getattr(self.model, "max_tokens", None)

    @property
    def output_limit(self) -> int | None:  # type: ignore[override]
        return getattr(self.model, "output_limit", None)

    @property
    def price_advice(self) -> str:  # type: ignore[override]
        return getattr(self.model, "price_advice", "")

    def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        return self.model.stream(messages, options)

    def calculate_cost(self, usage: Usage) -> Costs | None:
        calculate = getattr(self.model, "calculate_cost", None) or super().calculate_cost
        return calculate(usage)

    def possible_usages(self, prompt_tokens: int, completion_tokens: int) -> list[Usage]:
        usages = getattr(self.model, "possible_usages", None) or super().possible_usages
        return usages(prompt_tokens, completion_tokens)

    def max_prompt_tokens(self, messages: Sequence[Message], options: StreamOptions) -> int:
        count = getattr(self.model, "max_prompt_tokens", None) or super().max_prompt_tokens
        return count(messages, options)

    def least_max_tokens(self, options: StreamOptions) -> int:
        least = getattr(self.model, "least_max_tokens", None) or super().least_max_tokens
        return least(options)


def as_given(model: ModelAdapter) -> ModelAdapter | PlainModel:
    """The user's own object, to hand back to them."""
    return model.model if type(model) is WrappedModel else model


def model_name(model: ModelAdapter | PlainModel) -> str:
    return qualified_name(model.provider, model.id)


def cost_of(model: ModelAdapter, usage: Usage) -> Costs | None:
    costs = model.calculate_cost(usage)
    if costs is None:
        return None
    if not is_costs(costs):  # caps would not count dollars given in any other form
        raise ModelConfigError(
            f"calculate_cost of {model_name(model)} returned {costs!r:.60}. Return None, or whole "
            "numbers per unit: $0.005 is {'nano_usd': 5_000_000}."
        )
    return dict(costs)


def own_limit(model: ModelAdapter, options: StreamOptions) -> int | None:
    """The limit that the user put on a reply: on the model, on the turn or in middleware."""
    limit = model.max_tokens
    if not (options.additional_options or options.max_tokens):
        return limit or None
    for key in OUTPUT_LIMIT_OPTIONS:
        if given := options.additional_options.get(key):
            limit = int(given)
            break
    return min(filter(None, (limit, options.max_tokens)), default=None)

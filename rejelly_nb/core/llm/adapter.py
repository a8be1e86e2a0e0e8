"""What the runtime asks of a model, and the events that a model streams back."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import iscoroutine
from typing import Any, ClassVar, Protocol, TypedDict

from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.middleware import chain
from rejelly_nb.core.runtime.host import host
from rejelly_nb.errors import NoModelError


@dataclass(slots=True)
class Text:
    type: ClassVar = "text"
    delta: str


@dataclass(slots=True)
class Reasoning:
    type: ClassVar = "reasoning"
    delta: str


@dataclass(slots=True)
class ToolCallChunk:
    """Part of a call. Chunks with one `index` make one call, and their `arguments` add up."""

    type: ClassVar = "tool_call_chunk"
    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    extra: dict[str, Any] | None = None


@dataclass(slots=True)
class Extra:
    """JSON to merge into the reply's `extra`, so that it comes back in later turns."""

    type: ClassVar = "extra"
    data: dict[str, Any]


@dataclass(slots=True)
class Usage:
    """Token counts; the last one sent wins.

    Cached tokens are part of `prompt_tokens`, and reasoning tokens of `completion_tokens`.
    `cost_usd` is a charge that the server itself reported.
    """

    type: ClassVar = "usage"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(slots=True)
class Finish:
    """Why the reply ended: "stop", "tool_calls", "length", "content_filter" or "refusal"."""

    type: ClassVar = "finish"
    reason: str = "stop"
    detail: str | None = None


@dataclass(slots=True)
class Note:
    """JSON about the call for the trace alone, such as the schema mode in use."""

    type: ClassVar = "note"
    data: dict[str, Any]


@dataclass(slots=True)
class Queued:
    """Brackets a wait before the request leaves. A call cancelled inside it costs nothing."""

    type: ClassVar = "queued"
    waiting: bool


ModelEvent = Text | Reasoning | ToolCallChunk | Extra | Usage | Finish | Note | Queued


class ToolSpec(TypedDict):
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(slots=True)
class StreamOptions:
    """What a request holds besides its messages. Adapters must not change the dicts in it.

    `schema` always has an object at its root. `tool_choice` is "auto", "none", "required" or a
    tool's name. `max_tokens` is a cap's bound, which overrides any higher limit. `answer_now` says
    that the last reply was meant as the answer but missed the schema: an adapter that can't
    enforce a schema beside tools should now drop the tools.
    """

    schema: dict[str, Any] | None = None
    tools: Sequence[ToolSpec] = ()
    tool_choice: str | None = None
    additional_options: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    answer_now: bool = False


class ModelAdapter(Protocol):
    """A model. One `stream` is one request: the runtime retries, as a `ModelError` advises.

    An adapter may also have:

    - `calculate_cost(usage)`: integers per billing unit, or None if unknown;
    - `settings`: JSON for all else that shapes a reply, such as the endpoint and temperature;
    - `max_tokens`: the user's own limit on a reply;
    - `output_limit`: the most that the model can write;
    - `max_prompt_tokens(messages, options)`: a tighter bound for caps than a token per byte.
    """

    @property
    def id(self) -> str: ...

    @property
    def provider(self) -> str: ...

    def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]: ...


ModelLike = ModelAdapter | str


def to_adapter(model: ModelLike | None) -> ModelAdapter:
    if model is None:
        raise NoModelError(
            "No model is chosen. In a notebook, run `%model local` (needs no key) or "
            '`%model openai:gpt-5-mini`. Elsewhere, use @create_agent(model="…"), '
            'run_with(model="…") or the REJELLY_MODEL environment variable.'
        )
    if isinstance(model, str):
        return host.services.resolve_model(model)
    if isinstance(model, type) or not hasattr(model, "stream") or not hasattr(model, "provider"):
        raise NoModelError(
            f"{model!r:.60} is not a model. Use a string such as 'openai:gpt-5-mini', "
            "or an adapter with `id`, `provider` and `stream`."
        )
    return model


def model_name(model: ModelAdapter) -> str:
    return model.id if model.id == model.provider else f"{model.provider}:{model.id}"


@dataclass(slots=True)
class ModelContext:
    """What model middleware sees. Replacing `messages` or `options` changes the request."""

    model: ModelAdapter
    messages: Sequence[Message]
    options: StreamOptions


ModelMiddleware = Callable[
    [ModelContext, Callable[[], AsyncIterator[ModelEvent]]], AsyncIterator[ModelEvent]
]


class AugmentedModel:
    """A model inside middleware. In all else it is the model."""

    def __init__(self, model: ModelAdapter, middleware: Sequence[ModelMiddleware]) -> None:
        self.model, self.middleware = model, tuple(middleware)
        self.id, self.provider = model.id, model.provider

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    async def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        ctx = ModelContext(self.model, messages, options)
        opened: list[AsyncIterator[ModelEvent]] = []

        def tracked(layer: Callable[..., Any]) -> Callable[..., AsyncIterator[ModelEvent]]:
            def open_stream(*args: Any) -> AsyncIterator[ModelEvent]:
                if iscoroutine(events := layer(*args)):
                    events.close()
                    raise TypeError(
                        "Model middleware must be an async generator: "
                        "`async for event in next(): yield event`."
                    )
                opened.append(events)
                return opened[-1]

            return open_stream

        send = tracked(lambda: self.model.stream(ctx.messages, ctx.options))
        try:
            async for event in chain([*map(tracked, self.middleware)], ctx, send)():
                yield event
        finally:  # closing a generator leaves the one that it iterates over open
            for events in opened:
                await close_stream(events)


async def close_stream(events: AsyncIterator[object]) -> None:
    if close := getattr(events, "aclose", None):
        await close()


def augment_model(model: ModelLike, middleware: Sequence[ModelMiddleware]) -> ModelAdapter:
    """Return the model inside the middleware, first outermost. It runs once per attempt.

    async def logged(ctx, next):
        async for event in next():
            print(event)
            yield event

    model = augment_model("local", [logged])
    """
    return AugmentedModel(to_adapter(model), middleware)

"""Choosing a model, and wrapping it in middleware."""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from inspect import iscoroutine
from typing import Any

from rejelly_nb.core import llm
from rejelly_nb.core.collector import rare_collections
from rejelly_nb.core.llm.adapter import (
    ModelAdapter,
    ModelLike,
    WrappedModel,
    as_given,
    metered_stream,
)
from rejelly_nb.core.llm.events import ModelEvent, close_stream
from rejelly_nb.core.llm.messages import FixedMessages, Message, copy_messages
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.middleware import chain
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.values.functions import digest_of_code_alone
from rejelly_nb.errors import NoModelError


def default_model() -> str | None:
    """The model of a program that chooses none."""
    return os.environ.get("REJELLY_MODEL") or None


def to_adapter(model: ModelLike | None) -> ModelAdapter:
    """Every model enters here, so the rest of the package sees only `ModelAdapter`s."""
    if isinstance(model, ModelAdapter):
        return model
    if model is None:
        raise NoModelError(
            "No model is chosen. In a notebook, run `%model local` (needs no key) or "
            '`%model openai:gpt-6-luna`. Elsewhere, use @create_agent(model="…"), '
            'run_with(model="…") or the REJELLY_MODEL environment variable.'
        )
    if isinstance(model, str):
        return host.resolve_model(model)
    if isinstance(model, type) or not hasattr(model, "stream") or not hasattr(model, "provider"):
        raise NoModelError(
            f"{model!r:.60} is not a model. Use a string such as 'openai:gpt-6-luna', "
            "or an adapter with `id`, `provider` and `stream`."
        )
    return WrappedModel(model)


@dataclass(slots=True)
class ModelContext:
    """What model middleware sees. Replacing its model, messages or options changes the request."""

    model: ModelLike
    _messages: Sequence[Message]
    options: StreamOptions
    _may_edit: bool = False

    @property
    def messages(self) -> Sequence[Message]:
        """They are copied when first read, so that an edit in place reaches only this request."""
        if self._may_edit and type(self._messages) is FixedMessages:
            with rare_collections():
                self._messages = tuple(copy_messages(self._messages))
        return self._messages

    @messages.setter
    def messages(self, messages: Sequence[Message]) -> None:
        self._messages = messages


ModelMiddleware = Callable[
    [ModelContext, Callable[[], AsyncIterator[ModelEvent]]], AsyncIterator[ModelEvent]
]


class AugmentedModel(WrappedModel, sends_requests=False):
    """A model wrapped in middleware. All but `stream` and what identifies it is delegated."""

    model: ModelAdapter

    def __init__(self, model: ModelAdapter, middleware: Sequence[ModelMiddleware]) -> None:
        super().__init__(model)
        self.middleware = tuple(middleware)
        shaping = [layer for layer in self.middleware if getattr(layer, "shapes_reply", True)]
        self._digests = list(map(digest_of_code_alone, shaping))
        self._shaping = shaping
        self.shapes_replies: bool = bool(shaping) or getattr(model, "shapes_replies", False)

    def fingerprint(self, with_limit: bool = False) -> list[Any]:
        """Includes the middleware's code, except for layers that set `shapes_reply = False`."""
        return [*self.model.fingerprint(with_limit), *self._digests]

    def behaviour_digest(self) -> str:
        own = self.model.behaviour_digest()
        return llm.behaviour.behaviour_of([own, *self._shaping]) if self._shaping else own

    async def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        ctx = ModelContext(as_given(self.model), messages, options, bool(self._shaping))
        opened: list[AsyncIterator[ModelEvent]] = []

        def tracked(layer: Callable[..., Any]) -> Callable[..., AsyncIterator[ModelEvent]]:
            def open_and_track(*args: Any) -> AsyncIterator[ModelEvent]:
                if iscoroutine(events := layer(*args)):
                    events.close()
                    raise TypeError(
                        "Model middleware must be an async generator: "
                        "`async for event in next(): yield event`."
                    )
                opened.append(events)
                return opened[-1]

            return open_and_track

        send = tracked(lambda: open_stream(to_adapter(ctx.model), ctx._messages, ctx.options))
        try:
            async for event in chain([*map(tracked, self.middleware)], ctx, send)():
                yield event
        finally:  # closing a generator leaves the one that it iterates over open
            for events in opened:
                await close_stream(events)


def open_stream(
    model: ModelAdapter, messages: Sequence[Message], options: StreamOptions
) -> AsyncIterator[ModelEvent]:
    """Enter the model's middleware if it has any. Otherwise reserve, send and book its request."""
    if (metered := metered_stream.get()) and not isinstance(model, AugmentedModel):
        return metered(model, messages, options)
    return model.stream(messages, options)


def augment_model(model: ModelLike, middleware: Sequence[ModelMiddleware]) -> ModelAdapter:
    """Return the model inside the middleware, first outermost. It runs once per attempt.

    async def logged(ctx, next):
        async for event in next():
            print(event)
            yield event

    model = augment_model("local", [logged])
    """
    return AugmentedModel(to_adapter(model), middleware)

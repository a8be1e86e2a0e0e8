"""Getting one whole chat reply from a model, through its middleware."""

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache, partial
from time import perf_counter
from typing import cast

from rejelly_nb.core.budget.admission import Claim
from rejelly_nb.core.budget.usage import Usage, nano_usd
from rejelly_nb.core.events.types import ModelCallEnd
from rejelly_nb.core.llm.adapter import ModelAdapter, cost_of, metered_stream, model_name, own_limit
from rejelly_nb.core.llm.events import ModelEvent, close_stream
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.core.llm.tokens import estimate_output, estimate_usage
from rejelly_nb.core.prompting.streaming import TurnStream
from rejelly_nb.core.runtime.models import open_stream
from rejelly_nb.core.runtime.request import Attempts, Request, Used
from rejelly_nb.errors import ModelError, OutputTruncatedError, RefusalError, ToolChoiceError

DEFAULT_BOUND = 16_384
LEAST_BOUND = 16  # the Responses API refuses less


class _CutByCapError(OutputTruncatedError):
    """Our own bound cut the reply, so it is asked for again with a higher one."""

    def __init__(self, bound: int) -> None:
        message = f"The reply needs more than the {bound:,} tokens reserved for it."
        super().__init__(message, retries=sys.maxsize, retry_after=0)


class ModelCall:
    """The reply to one turn. Its usage is in `attempts.records`."""

    def __init__(
        self,
        attempts: Attempts,
        model: ModelAdapter,
        messages: Sequence[Message],
        options: StreamOptions,
        stream: TurnStream | None,
    ) -> None:
        self.attempts, self.model, self.stream = attempts, model, stream
        self._messages, self._options = messages, options
        self._cut_at: int | None = None  # a bound that has proved too low

    async def send(self) -> Reply:
        return await self.attempts.until_success(self._attempt)

    async def _attempt(self) -> Reply:
        self._reply = reply = Reply()
        self._served: tuple[ModelAdapter, StreamOptions] | None = None
        try:
            await self._receive(reply)
            if fault := self._fault_in(reply, *(self._served or (self.model, self._options))):
                raise fault
        except BaseException as error:
            await self._book_if_nothing_was_sent(error)
            if self.stream and self.attempts.records and isinstance(error, Exception):
                self.stream.fail(error)
            raise
        await self._book_if_nothing_was_sent(None)
        return reply

    async def _receive(self, reply: Reply) -> None:
        """Read the events as they leave the model's middleware."""
        if stream := self.stream:
            stream.start()
        outer = metered_stream.get()
        metered_stream.set(self._request)
        events = open_stream(self.model, self._messages, self._options)
        try:
            async for event in events:
                reply.add(event)
                if stream:
                    stream.add(event)
        except BaseException:
            await close_stream(events)
            raise
        finally:
            metered_stream.set(outer)

    async def _request(
        self, model: ModelAdapter, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        """One request, inside all middleware, to whichever model the middleware chose."""
        self._served = model, options
        if self._cut_at and not _can_write_more(model, options, self._cut_at):
            raise _too_long(model, options)
        request = Request(self.attempts, model)
        await request.reserve(partial(_worst_case, model, messages, options, self._cut_at))
        if request.max_tokens:
            options = replace(options, max_tokens=request.max_tokens)
            self._served = model, options
        request.span.start.live = self._reply
        received = Reply()
        error: BaseException | None = None
        try:
            async with aclosing(_unmetered(model, messages, options)) as events:
                async for event in events:
                    received.add(event)
                    yield event
            error = self._fault_in(received, model, options)
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._finish(request, received, _used(received, messages, options, error), error)

    async def _book_if_nothing_was_sent(self, error: BaseException | None) -> None:
        """Middleware may fail, or answer by itself. It is then booked for the usage it reports."""
        if self._served is None:
            request = Request(self.attempts, self.model)
            await request.reserve(None)
            self._finish(request, self._reply, Used(self._reply.usage), error)

    def _finish(
        self, request: Request, received: Reply, used: Used, error: BaseException | None
    ) -> None:
        request.span.start.live = None
        request.span.result.update(cast(ModelCallEnd, received.notes))
        if error:
            request.span.result["partial"] = self._reply.message()
        request.finish(used, error)

    def _fault_in(
        self, reply: Reply, model: ModelAdapter, options: StreamOptions
    ) -> ModelError | None:
        """Why a reply that arrived whole is no answer, if it is none."""
        finish = reply.finish
        if finish and finish.reason == "length":
            return self._truncated(reply, model, options)
        if finish and finish.reason in ("refusal", "content_filter"):
            reason = finish.detail or "a content filter stopped the reply"
            return RefusalError(f"{model_name(model)} gave no answer: {reason}")
        if (choice := options.tool_choice) is None or choice == "auto":
            return None
        called = {call.name for call in reply.calls.values()}
        if {"none": not called, "required": called}.get(choice, called == {choice}):
            return None
        return ToolChoiceError(
            f"{model_name(model)} ignored tool_choice={choice!r}: it called "
            f"{', '.join(sorted(called)) or 'no tool'}. Ask for it in the prompt too, "
            "or use a server that enforces it."
        )

    def _truncated(self, reply: Reply, model: ModelAdapter, options: StreamOptions) -> ModelError:
        bound = options.max_tokens
        # A reply that stopped far short of our bound ran into something else: the context window.
        # With neither a count nor any text, hidden reasoning took the whole bound.
        written = reply.usage.completion_tokens if reply.usage else reply.chars or bound
        if bound and written and written * 2 > bound and _can_write_more(model, options, bound):
            self._cut_at = bound
            return _CutByCapError(bound)
        return _too_long(model, options)


async def _unmetered(
    model: ModelAdapter, messages: Sequence[Message], options: StreamOptions
) -> AsyncGenerator[ModelEvent]:
    """The adapter's own events. If it streams from other adapters, that is part of its request."""
    metered = metered_stream.get()
    metered_stream.set(None)
    try:
        events = model.stream(messages, options)
        try:
            async for event in events:
                metered_stream.set(metered)
                yield event
                metered_stream.set(None)
        except BaseException:
            await close_stream(events)
            raise
    finally:
        metered_stream.set(metered)


def _worst_case(
    model: ModelAdapter, messages: Sequence[Message], options: StreamOptions, cut_at: int | None
) -> Claim:
    prompt = model.max_prompt_tokens(messages, options)
    bound = own_limit(model, options) or (cut_at * 4 if cut_at else DEFAULT_BOUND)
    bound = min(bound, _highest_bound(model, options) or bound)

    @lru_cache(maxsize=4)
    def price(output: int) -> int | None:
        plain = cost_of(model, Usage(prompt, output))
        if plain is None:
            return None
        caching = cost_of(model, Usage(prompt, output, cache_write_tokens=prompt))
        return max(nano_usd(plain), nano_usd(caching or {}))

    least = min(bound, cut_at + 1 if cut_at else LEAST_BOUND)
    return Claim(model.provider, model.id, prompt, bound, least, price)


def _highest_bound(model: ModelAdapter, options: StreamOptions) -> int | None:
    return own_limit(model, options) or model.output_limit


def _can_write_more(model: ModelAdapter, options: StreamOptions, bound: int) -> bool:
    highest = _highest_bound(model, options)
    return highest is None or bound < highest


def _too_long(model: ModelAdapter, options: StreamOptions) -> OutputTruncatedError:
    limit = own_limit(model, options)
    cause = f"max_tokens={limit:,}" if limit else "the model's own token limit"
    return OutputTruncatedError(
        f"The reply of {model_name(model)} was cut off by {cause}. "
        "Raise max_tokens, shorten the prompt or ask for less."
    )


def _used(
    reply: Reply, messages: Sequence[Message], options: StreamOptions, error: BaseException | None
) -> Used:
    used = Used(reply.usage)
    if reply.usage is None and _may_be_billed(reply, error):
        used = Used(estimate_usage(messages, options, reply.chars), estimated=True)
    elif reply.usage and error and not reply.finish:  # a running total, from before the break
        written = max(reply.usage.completion_tokens, estimate_output(options, reply.chars))
        used = Used(replace(reply.usage, completion_tokens=written), estimated=True)
    if (sent_at := reply.sent_at) is not None:
        used.duration_s = perf_counter() - sent_at
        used.ttft_s = reply.first_token_at and reply.first_token_at - sent_at
    return used


def _may_be_billed(reply: Reply, error: BaseException | None) -> bool:
    if error is None or reply.chars or reply.finish:
        return True
    if isinstance(error, ModelError):
        return error.billable
    return reply.sent_at is not None and not isinstance(error, Exception)

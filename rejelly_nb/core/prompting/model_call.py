"""Getting one whole chat reply from a model, through its middleware if it has any."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.adapter import ModelAdapter, metered_stream
from rejelly_nb.core.llm.events import ModelEvent, close_stream
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.core.prompting.chat_request import ChatRequest, CutByCapError, request_maker
from rejelly_nb.core.prompting.sent import SentTracer
from rejelly_nb.core.prompting.streaming import TurnStream
from rejelly_nb.core.runtime.models import AugmentedModel
from rejelly_nb.core.runtime.request import Attempts, Used


class ModelCall:
    """The reply to one turn. Its usage is in `attempts.records`."""

    def __init__(
        self,
        attempts: Attempts,
        model: ModelAdapter,
        messages: Sequence[Message],
        options: StreamOptions,
        stream: TurnStream | None,
        traced: dict[str | bytes, Any],
    ) -> None:
        self.attempts, self._model, self._stream = attempts, model, stream
        self._messages, self._options = messages, options
        self._tracer = SentTracer(model, messages, options, traced)
        self._cut_at: int | None = None  # the token limit that cut an earlier attempt

    def send(self) -> Awaitable[Reply]:
        return self.attempts.until_success(self._attempt)

    async def _attempt(self) -> Reply:
        # If model middleware called this agent, its meter must not book this agent's requests too.
        if outer := metered_stream.get():
            metered_stream.set(None)
        try:
            if isinstance(self._model, AugmentedModel):
                return await self._through_middleware(self._model)
            return await self._directly()
        except Exception as error:
            if isinstance(error, CutByCapError):
                self._cut_at = error.bound
            if self._stream and self.attempts.records:
                self._stream.fail(error)
            raise
        finally:
            if metered_stream.get() is not outer:
                metered_stream.set(outer)

    async def _directly(self) -> Reply:
        request = request_maker.get()(self.attempts, self._model, self._messages, self._options)
        await request.open(self._cut_at)
        try:
            await self._receive(request.stream, request.reply)
            if fault := request.fault_in(request.reply):
                raise fault
        except BaseException as error:
            self._tracer.close(request, error)
            raise
        self._tracer.close(request, None)
        return request.reply

    async def _through_middleware(self, model: AugmentedModel) -> Reply:
        """Middleware may make any number of requests, to any models, and change their events."""
        as_planned = ChatRequest(self.attempts, self._model, self._messages, self._options)
        # A plain class that middleware calls can't be metered, so a spent cap must stop it here.
        # In a batch, the request may be paid for already.
        if request_maker.get() is ChatRequest:
            self.attempts.context.account.refuse_if_spent(partial(as_planned.worst_case, None))
        reply = Reply()
        meter = _Meter(self.attempts, self._cut_at, reply, self._tracer)
        metered_stream.set(meter.open)
        failure: BaseException | None = None
        try:
            await self._receive(partial(model.stream, self._messages, self._options), reply)
            if fault := (meter.requests or [as_planned])[-1].fault_in(reply):
                raise fault
            return reply
        except BaseException as error:
            failure = error
            raise
        finally:
            await meter.close(failure)
            if not meter.requests or meter.missed(reply.usage):
                await as_planned.reserve(None)
                as_planned.finish(Used(reply.usage), failure)

    async def _receive(self, send: Callable[[], AsyncIterator[ModelEvent]], reply: Reply) -> None:
        if stream := self._stream:
            stream.start()
        events = send()
        try:
            async for event in events:
                reply.add(event)
                if stream:
                    stream.add(event)
        except BaseException:
            await close_stream(events)
            raise


class _Meter:
    """Reserves and books each request that middleware makes in one attempt."""

    def __init__(
        self, attempts: Attempts, cut_at: int | None, shown: Reply, tracer: SentTracer
    ) -> None:
        self._attempts, self._cut_at, self._shown = attempts, cut_at, shown
        self._close = tracer.close
        self.requests: list[ChatRequest] = []
        self._counted: list[Usage] = []
        self._streams: list[AsyncIterator[ModelEvent]] = []
        self._abandoned: list[ChatRequest] = []

    def open(
        self, model: ModelAdapter, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        request = request_maker.get()(
            self._attempts, model, messages, options, may_call_others=True
        )
        self.requests.append(request)
        self._streams.append(self._events(request))
        return self._streams[-1]

    async def _events(self, request: ChatRequest) -> AsyncIterator[ModelEvent]:
        await request.open(self._cut_at, self._shown)
        meter, events = metered_stream.get(), None
        try:
            # Turn metering off inside the adapter, so that an adapter it calls isn't booked again.
            metered_stream.set(None)
            events = request.stream()
            async for event in events:
                request.reply.add(event)
                metered_stream.set(meter)
                yield event
                metered_stream.set(None)
        except GeneratorExit:  # middleware stopped reading, and the attempt's end will show why
            self._abandoned.append(request)
            raise
        except BaseException as error:
            self._close(request, error)
            raise
        else:
            self._close(request, request.fault_in(request.reply))
        finally:
            metered_stream.set(meter)
            if request.reply.usage:
                self._counted.append(request.reply.usage)
            if events:
                await close_stream(events)

    async def close(self, failure: BaseException | None) -> None:
        """End the requests that middleware did not read to their end."""
        for stream in self._streams:
            await close_stream(stream)
        for request in reversed(self._abandoned):
            self._close(
                request, failure or (None if request.reply.finish else asyncio.CancelledError())
            )

    def missed(self, usage: Usage | None) -> bool:
        """Whether this usage came from a model that wasn't metered, after ours had failed."""
        answered = any(record["status"] == "ok" for record in self._attempts.records)
        return usage is not None and not answered and usage not in self._counted

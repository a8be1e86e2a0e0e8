"""Getting one whole chat reply from a model, through its middleware if it has any."""

from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import Any

from rejelly_nb.core.llm.adapter import ModelAdapter, metered_stream
from rejelly_nb.core.llm.events import ModelEvent, close_stream
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.core.prompting.chat_request import ChatRequest, CutByCapError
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
    ) -> None:
        self.attempts, self._model, self._stream = attempts, model, stream
        self._messages, self._options = messages, options
        self._cut_at: int | None = None  # the token limit that cut an earlier attempt

    def send(self) -> Awaitable[Reply]:
        return self.attempts.until_success(self._attempt)

    async def _attempt(self) -> Reply:
        # If model middleware called this agent, its meter must not book this agent's requests too.
        if outer := metered_stream.get():
            metered_stream.set(None)
        try:
            if isinstance(self._model, AugmentedModel):
                return await self._through_middleware()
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
        request = ChatRequest(self.attempts, self._model, self._messages, self._options)
        await request.open(self._cut_at)
        try:
            await self._receive(request.options, request.reply)
            if fault := request.fault_in(request.reply):
                raise fault
        except BaseException as error:
            request.close(error)
            raise
        request.close(None)
        return request.reply

    async def _through_middleware(self) -> Reply:
        """Middleware may make any number of requests, to any models, and change their events."""
        reply, requests = Reply(), list[ChatRequest]()

        def meter(*arguments: Any) -> AsyncIterator[ModelEvent]:
            requests.append(ChatRequest(self.attempts, *arguments))
            return _metered(requests[-1], self._cut_at, reply)

        metered_stream.set(meter)
        unsent = ChatRequest(self.attempts, self._model, self._messages, self._options)
        failure: BaseException | None = None
        try:
            await self._receive(self._options, reply)
            if fault := (requests or [unsent])[-1].fault_in(reply):
                raise fault
            return reply
        except BaseException as error:
            failure = error
            raise
        finally:
            # Middleware failed or answered without a request, so book the usage that it reported.
            if not requests:
                await unsent.reserve(None)
                unsent.finish(Used(reply.usage), failure)

    async def _receive(self, options: StreamOptions, reply: Reply) -> None:
        if stream := self._stream:
            stream.start()
        events = self._model.stream(self._messages, options)
        try:
            async for event in events:
                reply.add(event)
                if stream:
                    stream.add(event)
        except BaseException:
            await close_stream(events)
            raise


async def _metered(
    request: ChatRequest, cut_at: int | None, shown: Reply
) -> AsyncIterator[ModelEvent]:
    """The events of a request that middleware made."""
    await request.open(cut_at, shown)
    meter, events = metered_stream.get(), None
    failure: BaseException | None = None
    try:
        # Turn metering off inside the adapter, so that an adapter it calls isn't booked again.
        metered_stream.set(None)
        events = request.model.stream(request.messages, request.options)
        async for event in events:
            request.reply.add(event)
            metered_stream.set(meter)
            yield event
            metered_stream.set(None)
        failure = request.fault_in(request.reply)
    except BaseException as error:
        failure = error
        if events:
            await close_stream(events)
        raise
    finally:
        metered_stream.set(meter)
        request.close(failure)

"""Makes the messages to one conversation wait for each other, in any thread or event loop."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import ContextVar
from threading import Lock

from rejelly_nb.errors import ChatError

_held: ContextVar[tuple[Future[None], ...]] = ContextVar("rejelly_chat_places", default=())


class SendQueue:
    """Each place in the queue is a future, which is done once it and all before it have ended."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._last: Future[None] = Future()
        self._last.set_result(None)
        self._served = self._last

    @property
    def is_busy(self) -> bool:
        return not self._last.done()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        outside = _held.get()
        if self._served in outside and not self._served.done():
            raise ChatError(
                "A chat was sent a message by its own agent or tool, which would wait for ever. "
                "Call the agent itself there, or send the message to chat.fork()."
            )
        mine: Future[None] = Future()
        mine.set_running_or_notify_cancel()  # so that a waiter who is cancelled can't cancel it
        with self._lock:
            before, self._last = self._last, mine
        try:
            if not before.done():
                await asyncio.wrap_future(before)
            self._served = mine
            _held.set((*outside, mine))
            yield
        finally:
            _held.set(outside)
            before.add_done_callback(lambda _: mine.set_result(None))

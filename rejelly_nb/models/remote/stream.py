"""Following one response to its end, in bounded time and memory."""

import asyncio
from collections.abc import AsyncGenerator
from time import monotonic
from typing import TYPE_CHECKING

from rejelly_nb.core.llm.events import ModelEvent
from rejelly_nb.errors import ModelError, ServerUnreachableError
from rejelly_nb.models.http.errors import BrokenConnection, ServerFault
from rejelly_nb.models.http.sse import MAX_EVENT_BYTES, SseDecoder
from rejelly_nb.models.remote.reader import Reader

if TYPE_CHECKING:
    from rejelly_nb.models.http.client import Response

MAX_STREAM_BYTES = 256 * 2**20
_DRAIN_SECONDS = 0.25
_DRAIN_BYTES = 2**16
# Passing an event on costs more than reading it, so the blocks of a fast stream are gathered.
_GATHER_SECONDS = 0.008
_GATHER_BYTES = 2**14
_BLOCKS_BEFORE_GATHERING = 32


async def read_reply(
    response: "Response", reader: Reader, timeout: float
) -> AsyncGenerator[list[ModelEvent]]:
    """Yield the events of each network read that shows the model at work, even if there are none.

    Keep-alive messages don't put off the timeout.
    """
    if "html" in response.content_type:
        raise ServerUnreachableError(
            f"{reader.request.endpoint.url} answered with a web page. "
            "Give the base URL of the API, which usually ends in /v1."
        )
    decoder, size, deadline = SseDecoder(), 0, monotonic() + timeout
    pace = _Pace()
    try:
        if response.content_type.startswith("application/json"):
            reader.read([(b"", await _whole_body(response, timeout))])
            yield reader.drain()
        while not reader.done and (block := await response.read()):
            if pace.is_fast():
                block += await response.read_for(_GATHER_SECONDS, _GATHER_BYTES - len(block))
            if (size := size + len(block)) > MAX_STREAM_BYTES:
                raise ModelError(
                    f"The server sent over {MAX_STREAM_BYTES >> 20} MB, and was cut off.",
                    billable=True,
                )
            steps = reader.silent_steps
            reader.read(decoder.feed(block))
            if (events := reader.drain()) or reader.silent_steps > steps:
                yield events
                deadline = monotonic() + timeout
            elif monotonic() > deadline:
                raise BrokenConnection("stalled", stalled=True)
        if not reader.done and not reader.finish:
            raise BrokenConnection("the stream just ended")
    except ServerFault as fault:
        fault.after_work = reader.silent_steps > 0
        raise
    except BrokenConnection:
        if not reader.finish:
            raise
        if reader.usage_is_early:
            reader.usage = None
    # Read to the end so the connection can be reused, but only briefly: some servers never end.
    if reader.done and not response.has_ended:
        await response.read_for(_DRAIN_SECONDS, _DRAIN_BYTES)


class _Pace:
    """Tells whether blocks have for a while been coming faster than anyone could watch them."""

    def __init__(self) -> None:
        self._due = 0.0

    def is_fast(self) -> bool:
        now = monotonic()
        earliest = now - _BLOCKS_BEFORE_GATHERING * _GATHER_SECONDS
        self._due = min(max(self._due, earliest), now) + _GATHER_SECONDS
        return self._due > now


async def _whole_body(response: "Response", timeout: float) -> bytes:
    try:
        async with asyncio.timeout(timeout):
            return await response.read_all(MAX_EVENT_BYTES)
    except TimeoutError:
        raise BrokenConnection("stalled", stalled=True) from None

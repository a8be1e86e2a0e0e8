"""The queues that carry a generation's stream to its `on_stream` consumers."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.events.spans import warn
from rejelly_nb.core.llm.events import ToolCallChunk
from rejelly_nb.core.llm.messages import ToolCall
from rejelly_nb.core.tasks import cancel_and_wait


@dataclass(slots=True)
class StreamEvent:
    """One step of a turn. Which field is set depends on `type`."""

    type: Literal[
        "turn_start",
        "text",
        "reasoning",
        "tool_call_stream",
        "structured_data",
        "usage",
        "extra",
        "tool_call",
        "turn_done",
        "error",
    ]
    turn_index: int
    delta: str | None = None
    data: Any = None
    status: Literal["partial", "complete", "error"] | None = None
    is_valid: bool | None = None
    chunk: ToolCallChunk | None = None
    tool_call: ToolCall | None = None
    usage: Usage | None = None
    extra: dict[str, Any] | None = None
    finish_reason: str | None = None
    error: BaseException | None = None


Consumer = Callable[[AsyncIterator[StreamEvent]], Awaitable[object]]
_Queue = asyncio.Queue[StreamEvent | None]


@dataclass(slots=True)
class _Running:
    queue: _Queue
    task: "asyncio.Task[None]"
    awaited: bool


class Streams:
    """The consumers of one generation. Each has its own queue, so none can hold up another."""

    def __init__(self) -> None:
        self.consumers: list[_Running] = []

    def start(self, consumer: Consumer, awaited: bool) -> "asyncio.Task[None]":
        queue = _Queue()
        task = asyncio.create_task(_consume(consumer, queue))
        self.consumers.append(_Running(queue, task, awaited))
        return task

    def publish(self, event: StreamEvent) -> None:
        for consumer in self.consumers:
            if not consumer.task.done():
                consumer.queue.put_nowait(event)

    async def close(self, drain: bool, keep: int = 0) -> None:
        """End the stream for all but the first `keep` consumers."""
        self.consumers, ending = self.consumers[:keep], self.consumers[keep:]
        for consumer in ending:
            consumer.queue.put_nowait(None)
        awaited = [consumer.task for consumer in ending if consumer.awaited]
        try:
            if drain:  # if none is awaited, yield once so that the others can read their queues
                await (asyncio.wait(awaited) if awaited else asyncio.sleep(0))
        finally:
            await cancel_and_wait(awaited)


async def _consume(consumer: Consumer, queue: _Queue) -> None:
    try:
        await consumer(_Events(queue))
    except (Exception, SystemExit) as error:
        warn(f"A stream consumer failed: {error!r}")


class _Events:
    """An iterator over a queue. A generator would need closing if its consumer stopped early."""

    def __init__(self, queue: _Queue) -> None:
        self._queue = queue

    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> StreamEvent:
        if (event := await self._queue.get()) is None:
            self._queue.put_nowait(None)
            raise StopAsyncIteration
        return event

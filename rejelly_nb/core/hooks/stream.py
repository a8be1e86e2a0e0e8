import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from rejelly_nb.core.context import in_run, open_draft
from rejelly_nb.core.messages import ToolCall
from rejelly_nb.core.model import ToolCallChunk, Usage
from rejelly_nb.core.spans import warn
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


class Streams:
    """The consumers of one generation. Each has its own queue, so none can hold up another."""

    def __init__(self) -> None:
        self._queues: list[asyncio.Queue[StreamEvent | None]] = []
        self._awaited: list[asyncio.Task[None]] = []

    def start(self, consumer: Consumer, awaited: bool) -> "asyncio.Task[None]":
        queue: asyncio.Queue[StreamEvent | None] = asyncio.Queue()
        self._queues.append(queue)
        task = asyncio.create_task(self._consume(consumer, queue))
        if awaited:
            self._awaited.append(task)
        return task

    async def _consume(
        self, consumer: Consumer, queue: "asyncio.Queue[StreamEvent | None]"
    ) -> None:
        try:
            await consumer(_Events(queue))
        except (Exception, SystemExit) as error:
            warn(f"A stream consumer failed: {error!r}")
        finally:
            self._queues.remove(queue)

    def publish(self, event: StreamEvent | None) -> None:
        for queue in self._queues:
            queue.put_nowait(event)

    async def close(self, drain: bool) -> None:
        self.publish(None)
        try:
            if drain and self._awaited:
                await asyncio.wait(self._awaited)
        finally:
            await cancel_and_wait(self._awaited)


class _Events:
    """Not a generator, which a consumer that stops early would leave for a new task to close."""

    def __init__(self, queue: "asyncio.Queue[StreamEvent | None]") -> None:
        self._queue = queue

    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> StreamEvent:
        if (event := await self._queue.get()) is None:
            self._queue.put_nowait(None)
            raise StopAsyncIteration
        return event


def on_stream(consumer: Consumer, await_on_end: bool = True) -> None:
    """Follow this generation's turns as they stream.

    The generation waits for the consumer to finish; with `await_on_end=False` it doesn't, and the
    consumer is cancelled when the agent ends.

        async def echo(events):
            async for event in events:
                if event.type == "text":
                    print(event.delta, end="")

        on_stream(echo)
    """
    draft = open_draft("on_stream")
    draft.streams = draft.streams or Streams()
    task = draft.streams.start(consumer, await_on_end)
    tasks = in_run("on_stream").children.tasks
    tasks.add(task)
    task.add_done_callback(tasks.discard)

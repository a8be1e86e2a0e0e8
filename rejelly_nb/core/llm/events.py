"""The events that a model streams back."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions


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
class Finish:
    """Why the reply ended: "stop", "tool_calls", "length", "content_filter" or "refusal".

    "error" fails the call, and so does any other reason if the reply is empty.
    """

    type: ClassVar = "finish"
    reason: str = "stop"
    detail: str | None = None


@dataclass(slots=True)
class Note:
    """JSON about the call for the trace alone, such as the schema mode in use."""

    type: ClassVar = "note"
    data: dict[str, Any]


@dataclass(slots=True)
class Sent:
    """The request as it leaves, for the trace, from an adapter that changes what it was given."""

    type: ClassVar = "sent"
    messages: Sequence[Message]
    options: StreamOptions | None = None


@dataclass(slots=True)
class Queued:
    """Marks the start or end of a wait before sending. A call cancelled meanwhile costs nothing."""

    type: ClassVar = "queued"
    waiting: bool


ModelEvent = Text | Reasoning | ToolCallChunk | Extra | Usage | Finish | Note | Sent | Queued


async def close_stream(events: AsyncIterator[object]) -> None:
    if close := getattr(events, "aclose", None):
        await close()

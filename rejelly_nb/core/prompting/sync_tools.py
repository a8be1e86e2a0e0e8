"""Running a sync tool without blocking the event loop."""

import asyncio
import contextvars
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.tools.definition import Tool
from rejelly_nb.errors import ToolThreadError

MAX_THREADS = 1024
_threads = ThreadPoolExecutor(MAX_THREADS, "rejelly-tool")  # each is started only when needed
_WRONG_THREAD = re.compile(
    "in that same thread|only works in main thread|main thread is not in main loop"
    "|switch to a different thread|no (running|current) event loop"
)


async def in_thread(definition: Tool, args: list[Any], kwargs: dict[str, Any]) -> Any:
    outer = current.get()
    # The thread gets its own context, so that a timeout can abandon it without affecting a retry.
    context = outer and outer.inside(outer.address)
    if outer and context:
        context.occurrences = outer.occurrences

    def work() -> Any:
        current.set(context)
        try:
            return definition.handler(*args, **kwargs)
        except StopIteration as error:  # asyncio can't set this exception on a future
            raise RuntimeError("the tool raised StopIteration") from error

    try:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_threads, contextvars.copy_context().run, work)
    except Exception as error:
        if not _WRONG_THREAD.search(str(error)):
            raise
        raise ToolThreadError(
            f"The tool {definition.name} runs in a thread, and that broke it: {error}\n"
            f"Keep it on the main thread: equip_tool(tool({definition.name}, thread=False))."
        ) from error
    finally:
        if outer and context:
            context.abandoned = True
            outer.used_hooks |= context.used_hooks

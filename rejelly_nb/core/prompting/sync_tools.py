"""Running a sync tool: in a thread, and in turn with others that use its database connection."""

import asyncio
import contextvars
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from rejelly_nb.core.forks import Threads
from rejelly_nb.core.llm.content import MAX_RESULT_CELLS
from rejelly_nb.core.llm.tables import fetched
from rejelly_nb.core.runtime.connection_queue import Lease, enclosing_leases
from rejelly_nb.core.runtime.connections import Search, is_connection
from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.runtime.loop_connections import is_used_on_the_loop
from rejelly_nb.core.tools.definition import Tool
from rejelly_nb.errors import ToolThreadError

MAX_THREADS = 1024
_threads = Threads(MAX_THREADS, "rejelly-tool")  # each is started only when needed
_WRONG_THREAD = re.compile(
    "in that same thread|only works in main thread|main thread is not in main loop"
    "|switch to a different thread|no (running|current) event loop"
)


async def run_sync_tool(
    definition: Tool, args: list[Any], kwargs: dict[str, Any], for_model: bool
) -> Any:
    def call() -> Any:
        value = definition.handler(*args, **kwargs)
        return fetched(value, MAX_RESULT_CELLS) if for_model else value  # reads a cursor's rows

    contexts = [context] if (context := current.get()) else []
    connections = Search(definition.handler).connections([*args, *kwargs.values()], contexts)
    if not connections:
        return await _in_thread(definition, call, _threads.submit) if definition.thread else call()
    lease = Lease(connections)
    await lease.acquire()
    return await _with_lease(definition, call, lease)


async def _with_lease(definition: Tool, call: Callable[[], Any], lease: Lease) -> Any:
    working: Future[Any] | None = None

    def submit(*work: Any) -> Future[Any]:
        nonlocal working
        working = _threads.submit(*work)
        return working

    enclosing_leases.set((*lease.above, lease))
    try:
        if definition.thread and not is_used_on_the_loop(lease.connections, definition):
            value = await _in_thread(definition, call, submit)
        else:
            value = call()
    except BaseException:
        if working:  # a thread that is given up on has the connection until it ends
            working.add_done_callback(lambda _: lease.release())
        else:
            lease.release()
        raise
    finally:
        enclosing_leases.set(lease.above)
    if is_connection(value) or isinstance(value, Iterator):  # our caller has yet to read its rows
        asyncio.get_running_loop().call_soon(lease.release)
    else:
        lease.release()
    return value


async def _in_thread(
    definition: Tool, call: Callable[[], Any], submit: Callable[..., Future[Any]]
) -> Any:
    outer = current.get()
    # The thread gets its own context, so that a timeout can abandon it without affecting a retry.
    context = outer and outer.inside(outer.address)
    if outer and context:
        context.occurrences = outer.occurrences

    def work() -> Any:
        current.set(context)
        try:
            return call()
        except StopIteration as error:  # asyncio can't set this exception on a future
            raise RuntimeError("the tool raised StopIteration") from error

    try:
        return await asyncio.wrap_future(submit(contextvars.copy_context().run, work))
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

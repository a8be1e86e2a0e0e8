"""A server as a child process, which is gone when its connection or this process ends."""

import asyncio
import atexit
import os
import signal
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import IO, Any

import psutil
from mcp import StdioServerParameters, stdio_client

_MARK = "REJELLY_MCP_CHILD"
_KILL_AFTER_SECONDS = 5  # the MCP SDK's own graceful shutdown takes a little less
_TAIL_BYTES = 800


@asynccontextmanager
async def child_transport(server: StdioServerParameters, log: IO[Any]) -> AsyncIterator[Any]:
    """The MCP SDK's stdio transport, which also kills the server's process group at the end.

    The SDK leaves a server's own children running, and the server too if Ctrl-C is pressed while
    it waits for it. It doesn't tell the process id, so a variable marks the child.
    """
    mark = os.urandom(8).hex()
    marked = server.model_copy(update={"env": {**(server.env or {}), _MARK: mark}})
    with ExitStack() as last_resort:
        async with stdio_client(marked, errlog=log) as streams:  # type: ignore[arg-type]
            kill = partial(_kill_group, _find_child(mark), os.getpid())
            atexit.register(kill)
            last_resort.callback(atexit.unregister, kill)
            last_resort.callback(kill)
            try:
                yield streams
            finally:
                timer = asyncio.get_running_loop().call_later(_KILL_AFTER_SECONDS, kill)
                last_resort.callback(timer.cancel)


def _find_child(mark: str) -> psutil.Process | None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.environ().get(_MARK) == mark:
                return child
    return None


def _kill_group(leader: psutil.Process | None, owner: int) -> None:
    if owner != os.getpid():  # a forked child is exiting, and the server is its parent's
        return
    if leader is None or os.name == "nt":  # on Windows, the SDK's job object does this
        return
    id_was_reused = psutil.pid_exists(leader.pid) and not leader.is_running()
    if not id_was_reused:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader.pid, signal.SIGKILL)


def stderr_tail(log: IO[bytes]) -> str:
    """The end of a server's stderr, to follow an error's message."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
    text = log.read().decode(errors="replace").strip()
    return text and f"\nIts stderr ended with:\n{text}"

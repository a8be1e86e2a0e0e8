"""Connecting to an MCP server from a command, a URL or a client, and closing it reliably."""

import asyncio
import os
import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from urllib.parse import urlsplit

from mcp import Client, StdioServerParameters
from mcp.server import MCPServer, Server

from rejelly_nb.core.tasks import cancel_and_wait, wait_through_cancellation
from rejelly_nb.core.values.json import digest
from rejelly_nb.errors import McpServerError
from rejelly_nb.integrations.mcp.connection import McpConnection, is_connected
from rejelly_nb.integrations.mcp.process import child_transport, stderr_tail

Target = str | StdioServerParameters | Client | MCPServer | Server[Any]  # a string is a URL
ServerLike = Target | Sequence[str | os.PathLike[str]]


def to_target(server: ServerLike) -> Target:
    match server:
        case str() if server.strip().lower().startswith(("http://", "https://")):
            return server.strip()
        case str() if server.strip():
            return to_target(_split(server))
        case [command, *args]:
            return StdioServerParameters(command=str(command), args=[*map(str, args)])
        case Client() if not is_connected(server):
            raise McpServerError(
                "This MCP client is not connected. Pass it inside `async with client:`, "
                "or pass the server's command or URL."
            )
        case Client() | StdioServerParameters() | MCPServer() | Server():
            return server
    raise TypeError(
        f"{server!r:.60} is not an MCP server. Pass a command, an http(s) URL, "
        "StdioServerParameters, an MCPServer or a connected mcp.Client."
    )


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError as error:
        raise McpServerError(
            f"The MCP server's command can't be split into words: {error}. Pass it as a list."
        ) from None


def label_of(target: Target) -> str:
    """A name for messages and traces. It omits arguments and URL paths, which may hold API keys."""
    match target:
        case str():
            return urlsplit(target).netloc.rpartition("@")[2]
        case StdioServerParameters():
            return Path(target.command).name
        case Client():
            return target.server_info.name if target.server_info else "client"
    return target.name


def key_of(target: Target) -> str:
    """The server's resource key, which is the same in every generation."""
    identity = target if isinstance(target, str | StdioServerParameters) else id(target)
    return f"mcp:{label_of(target)}:{digest(repr(identity).encode())[:8]}"


@asynccontextmanager
async def connect(target: Target, timeout: float) -> AsyncIterator[McpConnection]:
    label = label_of(target)
    if isinstance(target, Client):  # the user opened this client, and will close it
        yield McpConnection(target, label, timeout)
        return
    with ExitStack() as files:
        read_stderr: Callable[[], str] = str
        if isinstance(target, StdioServerParameters):
            # Log to a file, as servers log a great deal and a kernel's stderr may have no
            # descriptor.
            log = files.enter_context(TemporaryFile())
            client = Client(child_transport(target, log))
            read_stderr = partial(stderr_tail, log)
        else:
            client = Client(target, keep_open_on_network_error=isinstance(target, str))
        connection = McpConnection(client, label, timeout, read_stderr)
        async with _held_open(connection):
            yield connection


@asynccontextmanager
async def _held_open(connection: McpConnection) -> AsyncIterator[None]:
    """Keep the client in a task that is cancelled once at most.

    The SDK stops a child process while it unwinds, and a second cancellation (an interrupt after a
    timeout, say) would cut its orderly steps short.
    """
    opened, closing = asyncio.get_running_loop().create_future(), asyncio.Event()

    async def hold() -> None:
        async with connection.client:
            opened.set_result(None)
            await closing.wait()

    task = asyncio.create_task(hold())
    try:
        await asyncio.wait(
            [opened, task], timeout=connection.timeout, return_when=asyncio.FIRST_COMPLETED
        )
        if not opened.done():
            raise _not_connected(connection, task.exception() if task.done() else None)
        yield
    finally:
        closing.set()
        await (wait_through_cancellation if opened.done() else cancel_and_wait)([task])
    task.result()


def _not_connected(connection: McpConnection, error: BaseException | None) -> McpServerError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    reason = (
        f"{str(error).rstrip('.')}. Check its command or URL."
        if error
        else f"no answer in {connection.timeout:g} s. If it starts slowly, pass timeout=seconds."
    )
    return McpServerError(
        f"Could not connect to the MCP server {connection.label}: "
        f"{reason}{connection.stderr_tail()}"
    )

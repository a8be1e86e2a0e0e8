"""A connected MCP server, and what can be asked of it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mcp import Client, ConnectionClosedError, MCPError, types

from rejelly_nb.core.llm.content import Part
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.errors import McpServerError
from rejelly_nb.integrations.mcp.content import part_of, value_of

DEFAULT_TIMEOUT = 60.0
MAX_PAGES = 1_000


@dataclass(slots=True)
class _ToolList:
    tools: list[types.Tool] | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True, eq=False, repr=False)
class McpConnection:
    """What `equip_mcp` returns. For anything else, `client` is the MCP SDK's client.

    equip_instruction(await server.read_resource("docs://returns"))
    """

    client: Client
    label: str
    timeout: float = DEFAULT_TIMEOUT
    stderr_tail: Callable[[], str] = str  # the end of a child process's stderr
    _listed: _ToolList = field(default_factory=_ToolList)

    def __repr__(self) -> str:
        return f"<McpConnection {self.label}>"

    async def list_tools(self, refresh: bool = False) -> list[types.Tool]:
        """Every tool. The server is asked once, and again on `refresh`."""
        listed = self._listed
        async with listed.lock:
            if refresh or listed.tools is None:
                listed.tools = await self._list("tools", self.client.list_tools)
            return list(listed.tools)

    async def call_tool(self, name: str, /, **arguments: Any) -> Any:
        """The tool's text, or its parts if it gave an image."""
        async with self._asking(f"run {name}"):
            return value_of(await self.client.call_tool(name, arguments))

    async def list_resources(self) -> list[types.Resource]:
        return await self._list("resources", self.client.list_resources)

    async def list_resource_templates(self) -> list[types.ResourceTemplate]:
        fetch = self.client.list_resource_templates
        return await self._list("resource_templates", fetch, capability="resources")

    async def read_resource(self, uri: str) -> list[Part]:
        """Its text and images, ready for `equip_instruction`."""
        async with self._asking(f"read {uri}"):
            return [part_of(piece) for piece in (await self.client.read_resource(uri)).contents]

    async def list_prompts(self) -> list[types.Prompt]:
        return await self._list("prompts", self.client.list_prompts)

    async def get_prompt(self, name: str, /, **arguments: object) -> list[Message]:
        """Its messages, ready for `prompt_chat`."""
        texts = {key: str(value) for key, value in arguments.items()}
        async with self._asking(f"give the prompt {name}"):
            prompt = await self.client.get_prompt(name, texts)
        return [{"role": said.role, "content": [part_of(said.content)]} for said in prompt.messages]

    async def _list(
        self, kind: str, fetch: Callable[..., Awaitable[Any]], capability: str | None = None
    ) -> list[Any]:
        items: list[Any] = []
        async with self._asking(f"list its {kind}"):
            if getattr(self.client.server_capabilities, capability or kind) is None:
                return items
            cursor, fetch = None, partial(fetch, cache_mode="refresh")
            for _ in range(MAX_PAGES):
                page = await fetch(cursor=cursor)
                items += getattr(page, kind)
                if not (cursor := page.next_cursor):
                    return items
        raise McpServerError(
            f"The MCP server {self.label} lists {kind} without end: "
            f"there were still more after {MAX_PAGES:,} pages."
        )

    @asynccontextmanager
    async def _asking(self, task: str) -> AsyncIterator[None]:
        failure = f"The MCP server {self.label} did not {task}"
        if not is_connected(self.client):
            raise McpServerError(
                f"{failure}: its connection is closed. "
                "One that equip_mcp opened lasts until the agent that opened it ends."
            )
        try:
            async with asyncio.timeout(self.timeout):
                yield
        except TimeoutError:
            raise McpServerError(
                f"{failure} within {self.timeout:g} s. "
                "If it needs longer, pass equip_mcp(..., timeout=seconds)."
            ) from None
        except ConnectionClosedError:
            self._listed.tools = None  # so the next generation fails before it calls a model
            raise McpServerError(
                f"{failure}: the connection was lost.{self.stderr_tail()}"
            ) from None
        except MCPError as error:
            raise McpServerError(f"{failure}: {error}") from None


def is_connected(client: Client) -> bool:
    try:
        return client.session is not None
    except RuntimeError:
        return False

"""The `equip_mcp` hook."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mcp import types

from rejelly_nb.core.hooks.resource import equip_resource
from rejelly_nb.core.hooks.system import equip_system
from rejelly_nb.core.hooks.tool import equip_tool
from rejelly_nb.core.middleware import Middleware
from rejelly_nb.core.runtime.context import open_draft
from rejelly_nb.core.tools.definition import tool
from rejelly_nb.errors import McpToolNotFoundError
from rejelly_nb.integrations._names import safe_name
from rejelly_nb.integrations.mcp.connection import DEFAULT_TIMEOUT, McpConnection
from rejelly_nb.integrations.mcp.launch import ServerLike, connect, key_of, to_target
from rejelly_nb.integrations.mcp.resources import resource_tools


async def equip_mcp(
    server: ServerLike | McpConnection,
    *,
    namespace: str | None = None,
    tools: str | Sequence[str] | None = None,
    resources: bool = False,
    instructions: bool = True,
    middleware: Sequence[Middleware] = (),
    expose: str | None = None,
    refresh: bool = False,
    timeout: float | None = None,
) -> McpConnection:
    """Offer the model an MCP server's tools: all, or those named in `tools`.

    `resources=True` adds two tools, which list and read its resources. The server's own
    instructions join the system prompt, unless `instructions=False`.

    `server` is a command, an HTTP URL or a connected client. What this opens lasts across reborn,
    and closes when the agent ends. With `expose="name"`, a sub-agent can pass
    `expect_resource("name")` as its `server`. `refresh` reads the tool list again, and `timeout`
    (60 seconds unless given) bounds connecting and each request.

        await equip_mcp("python shop.py", namespace="shop", tools=["find_order"])
    """
    open_draft("equip_mcp")  # fail before a process is started
    if expose and not isinstance(expose, str):
        raise TypeError(f'expose takes a name for expect_resource, such as "shop", not {expose!r}.')
    held = server if isinstance(server, McpConnection) else await _open(server, timeout)
    connection = replace(held, timeout=timeout) if timeout else held
    if expose:
        await equip_resource(expose, lambda: connection, deps=[held, timeout], expose=True)
    listed = {found.name: found for found in await connection.list_tools(refresh)}
    prefix = f"{namespace}_" if namespace else ""
    taken = {prefix + name for name in listed}
    chosen = _chosen(listed, tools, connection.label)
    for found in chosen:
        taken.add(name := safe_name(prefix + found.name, taken))
        definition = tool(
            partial(connection.call_tool, found.name),
            name=name,
            description=found.description or found.title or "",
            parameters={"properties": {}, **found.input_schema},  # some servers require the key
        )
        equip_tool(definition, middleware)
    if resources:
        for definition in resource_tools(connection, prefix, taken):
            equip_tool(definition, middleware)
    if instructions and (chosen or resources) and (advice := connection.client.instructions):
        which = f"the {safe_name(prefix)}* tools" if prefix else "tools"
        equip_system(f"An MCP server that gives you {which} says:\n{advice}")
    return connection


async def _open(server: ServerLike, timeout: float | None) -> McpConnection:
    target = to_target(server)
    create = partial(connect, target, timeout or DEFAULT_TIMEOUT)
    connection: McpConnection = await equip_resource(key_of(target), create, enter=True)
    return connection


def _chosen(
    listed: dict[str, types.Tool], wanted: str | Sequence[str] | None, label: str
) -> list[types.Tool]:
    if wanted is None:
        return list(listed.values())
    names = dict.fromkeys([wanted] if isinstance(wanted, str) else wanted)
    if missing := [name for name in names if name not in listed]:
        raise McpToolNotFoundError(
            f"The MCP server {label} has no tool {', '.join(map(repr, missing))}. "
            f"Choose from: {', '.join(listed) or 'none':.1000}."
        )
    return [listed[name] for name in names]

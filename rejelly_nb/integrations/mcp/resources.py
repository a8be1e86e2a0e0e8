"""Two tools that let the model find and read an MCP server's resources."""

from collections.abc import Container
from functools import partial
from typing import Any

from rejelly_nb.core.llm.content import ToolContent, text_of
from rejelly_nb.core.tools.definition import Tool, tool
from rejelly_nb.integrations._names import safe_name
from rejelly_nb.integrations.mcp.connection import McpConnection

_SHOWN = {"uri", "uri_template", "name", "title", "description", "mime_type", "size"}


def resource_tools(connection: McpConnection, prefix: str, taken: Container[str]) -> list[Tool]:
    def define(handler: Any) -> Tool:
        name = prefix + handler.__name__
        name = f"{prefix}mcp_{handler.__name__}" if name in taken else name
        return tool(partial(handler, connection), name=safe_name(name))

    return [define(list_resources), define(read_resource)]


async def list_resources(connection: McpConnection) -> list[dict[str, Any]]:
    """List the documents and data that can be read. Fill in a `uri_template` to get a URI."""
    listed = [*await connection.list_resources(), *await connection.list_resource_templates()]
    described = (item.model_dump(mode="json", include=_SHOWN) for item in listed)
    return [{key: value for key, value in item.items() if value} for item in described]


async def read_resource(connection: McpConnection, uri: str) -> str | ToolContent:
    """Read one of the listed resources by its URI."""
    parts = ToolContent(await connection.read_resource(uri))
    return parts if any(part["type"] != "text" for part in parts) else text_of(parts)

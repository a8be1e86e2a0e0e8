"""Tools, resources and prompts from Model Context Protocol servers."""

from importlib.util import find_spec

from rejelly_nb.errors import MissingExtraError

if not (find_spec("mcp") and find_spec("psutil")):
    raise MissingExtraError("MCP", "mcp")

from rejelly_nb.integrations.mcp.connection import McpConnection
from rejelly_nb.integrations.mcp.equip import equip_mcp

__all__ = ["McpConnection", "equip_mcp"]

"""Converting MCP content into parts that a model can be sent."""

from base64 import b64decode
from typing import Any

from mcp import types

from rejelly_nb.core.llm.content import IMAGE_TYPES, Part, ToolContent, image_part, text_of, to_part
from rejelly_nb.core.values.json import dumps
from rejelly_nb.errors import ExternalToolError

Block = types.ContentBlock | types.TextResourceContents | types.BlobResourceContents


def part_of(block: Block) -> Part:
    match block:
        case types.TextContent() | types.TextResourceContents():
            return to_part(block.text)
        case types.ImageContent() | types.AudioContent():
            return _binary(block.data, block.mime_type)
        case types.BlobResourceContents():
            return _binary(block.blob, block.mime_type)
        case types.EmbeddedResource():
            return part_of(block.resource)
    return to_part(block.model_dump_json(exclude_none=True))


def _binary(data: str, media_type: str | None) -> Part:
    if media_type in IMAGE_TYPES:
        return image_part(b64decode(data), media_type)
    return to_part(f"[Left out: {media_type or 'binary'} data, which a model can't be sent.]")


def value_of(result: types.CallToolResult) -> Any:
    """Text, or parts if there is an image. A result that reports an error raises it."""
    parts = ToolContent(map(part_of, result.content))
    if not parts and result.structured_content is not None:
        parts.append(to_part(dumps(result.structured_content).decode()))
    if result.is_error:
        raise ExternalToolError(text_of(parts) or "The tool failed, and gave no reason.")
    return parts if any(part["type"] == "image" for part in parts) else text_of(parts)

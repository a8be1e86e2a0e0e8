"""Converting MCP content into parts that a model can be sent."""

import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from mcp import types

from rejelly_nb.core.llm.content import Part, ToolContent, text_of, to_part
from rejelly_nb.core.llm.files import begins_as_image, decode_text
from rejelly_nb.core.llm.images import IMAGE_TYPES, Picture, read_picture
from rejelly_nb.core.llm.pdfs import begins_as_pdf
from rejelly_nb.core.values.json import dumps, parse_json
from rejelly_nb.errors import ExternalToolError, InvalidContentError
from rejelly_nb.integrations._pdfs import pdf_or_note

Block = types.ContentBlock | types.TextResourceContents | types.BlobResourceContents

_CHARSET = re.compile(r'charset="?([\w-]+)', re.IGNORECASE)


def part_of(block: Block) -> Part:
    match block:
        case types.TextContent() | types.TextResourceContents():
            return to_part(block.text)
        case types.ImageContent() | types.AudioContent():
            return _binary(block.data, block.mime_type)
        case types.BlobResourceContents():
            return _binary(block.blob, block.mime_type, _name_in(str(block.uri)))
        case types.EmbeddedResource():
            return part_of(block.resource)
    return to_part(block.model_dump_json(exclude_none=True))


def _name_in(uri: str) -> str:
    return unquote(uri.partition("?")[0].rstrip("/").rpartition("/")[2])


def _binary(encoded: str, media_type: str | None, name: str = "") -> Part:
    data = b64decode(encoded)
    if media_type == "application/pdf" or begins_as_pdf(data):
        return pdf_or_note(data, name)
    if begins_as_image(data) or (media_type and media_type.startswith("image/")):
        with suppress(InvalidContentError):
            return to_part(read_picture(data, "The image"))
        if media_type in IMAGE_TYPES:  # the model's server may read what Pillow can't
            return to_part(Picture(data, media_type))
    if (text := _text_in(data, media_type or "")) is not None:
        return to_part(text)
    return to_part(f"[Left out: {media_type or 'binary'} data, which a model can't be sent.]")


def _text_in(data: bytes, media_type: str) -> str | None:
    if charset := _CHARSET.search(media_type):
        with suppress(LookupError, ValueError):
            return data.decode(charset[1])
    return decode_text(data)


def _parts_of(blocks: list[types.ContentBlock]) -> Iterator[Part]:
    """Several resources would run together, so each goes under its URI."""
    several = sum(isinstance(block, types.EmbeddedResource) for block in blocks) > 1
    for block in blocks:
        if several and isinstance(block, types.EmbeddedResource):
            yield to_part(f"[{block.resource.uri}]")
        yield part_of(block)


def value_of(result: types.CallToolResult) -> Any:
    """Text, or parts if there is an image or a PDF. A result that reports an error raises it."""
    parts = ToolContent(_parts_of(result.content))
    structured = result.structured_content
    if structured is not None and not _is_repeated(structured, result.content):
        parts.append(to_part(dumps(structured).decode()))
    if result.is_error:
        raise ExternalToolError(text_of(parts) or "The tool failed, and gave no reason.")
    return parts if any(part["type"] != "text" for part in parts) else text_of(parts)


def _is_repeated(structured: Any, blocks: list[types.ContentBlock]) -> bool:
    """Whether the text already says it, as servers are told to do for older clients."""
    texts = [block.text for block in blocks if isinstance(block, types.TextContent)]
    values = list(map(_parsed, texts))
    if structured in values:
        return True
    # The Python SDK wraps a value that is not an object, and gives each item of a list a block.
    if not (texts and isinstance(structured, dict) and list(structured) == ["result"]):
        return False
    if structured["result"] == texts and len(texts) > 1 and any("\n" in text for text in texts):
        return False  # joined by line breaks, the items can't be told apart
    return structured["result"] in (texts, values, *texts, *values)


def _parsed(text: str) -> Any:
    try:
        return parse_json(text.encode(errors="replace"))
    except (ValueError, RecursionError):
        return text

"""What a model can be sent: text and images, made from strings, dicts and notebook objects."""

import base64
import io
import mimetypes
from collections.abc import Iterable, Mapping
from inspect import iscoroutine
from pathlib import Path
from typing import Any, Literal, TypedDict

from rejelly_nb.core.values.convert import to_plain
from rejelly_nb.core.values.json import clean_text, dumps, library_of
from rejelly_nb.errors import InvalidContentError, MissingAwaitError

MAX_IMAGE_BYTES = 20 * 2**20
MAX_FRAME_CELLS = 20_000
MAX_TOOL_RESULT_CHARS = 200_000
_MAX_RESULT_CELLS = 1_000_000  # converting more would hold up the event loop for seconds
_BUILT_IN = frozenset({dict, list, int, float, bool, type(None)})
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

mimetypes.types_map.setdefault(".webp", "image/webp")


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImagePart(TypedDict):
    """`image` has a `url`, which may be a data URL, and perhaps a `detail`."""

    type: Literal["image"]
    image: dict[str, str]


Part = TextPart | ImagePart
Content = str | list[Part]


class ToolContent(list[Part]):
    """A tool result that reaches the model as parts, not as JSON."""


def tool_content(parts: Iterable[Any]) -> ToolContent:
    """Return text and images from a tool.

    return tool_content(["Sales by month:", figure])
    """
    return ToolContent(map(to_part, [parts] if isinstance(parts, str) else parts))


def to_content(value: Any) -> Content:
    """Check and copy an instruction, or the content of a message."""
    if isinstance(value, str):
        return clean_text(str.__str__(value))  # for a str enum, this gives its value
    return [to_part(part) for part in (value if isinstance(value, list | tuple) else [value])]


def to_part(value: Any) -> Part:
    if isinstance(value, str):
        return {"type": "text", "text": clean_text(str.__str__(value))}
    if isinstance(value, Mapping):
        return _from_dict(value)
    if isinstance(value, Path):
        return _from_file(value)
    if is_picture(value):
        return _from_picture(value)
    if library_of(value) == "pandas" and hasattr(value, "to_csv"):
        return {"type": "text", "text": table_text(value)}
    refuse_coroutine(value)
    raise InvalidContentError(
        f"A model can't be sent {value!r:.60} ({type(value).__name__}). Pass text, an image, "
        "a figure, the Path of an image, a small DataFrame, or a list of these."
    )


def refuse_coroutine(value: object) -> None:
    if iscoroutine(value):
        value.close()
        raise MissingAwaitError(f"An `await` is missing before {value.__name__}(...).")


def table_text(table: Any) -> str:
    """A DataFrame, Series or array as text, with no rows left out."""
    if table.size > MAX_FRAME_CELLS:
        raise InvalidContentError(
            f"This {type(table).__name__} has {table.size:,} cells, and a prompt takes at most "
            f"{MAX_FRAME_CELLS:,}. Select or summarise first, or use map_agent for one row a call."
        )
    if hasattr(table, "to_csv"):
        return clean_text(table.to_csv(lineterminator="\n"))
    return dumps(to_plain(table)).decode()


def _from_dict(part: Mapping[str, Any]) -> Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return to_part(text)
        case {"type": "image", "image": {"url": str()} as image}:
            return {"type": "image", "image": {key: str(item) for key, item in image.items()}}
        case {"type": "video"}:
            raise InvalidContentError("Video is not supported. Send some of its frames as images.")
    raise InvalidContentError(
        f"{part!r:.80} is not a content part. Use {{'type': 'text', 'text': …}} or "
        "{'type': 'image', 'image': {'url': …}}; to send data, pass json.dumps(data)."
    )


def _from_file(path: Path) -> Part:
    media_type = mimetypes.types_map.get(path.suffix.lower(), "")
    if media_type.startswith("video/"):
        return _from_dict({"type": "video"})
    if media_type not in IMAGE_TYPES:
        raise InvalidContentError(
            f"{path} is not a PNG, JPEG, GIF or WebP image. To send its text, pass .read_text()."
        )
    with path.open("rb") as file:
        return image_part(file.read(MAX_IMAGE_BYTES + 1), media_type)


def is_picture(value: Any) -> bool:
    return (library_of(value) == "PIL" and hasattr(value, "save")) or (
        hasattr(value, "savefig") and not isinstance(value, type)
    )


def _from_picture(picture: Any) -> Part:
    buffer = io.BytesIO()
    if hasattr(picture, "savefig"):
        picture.savefig(buffer, format="png", bbox_inches="tight")
    elif picture.format == "JPEG":  # as PNG, a photo is several times the size
        picture.save(buffer, format="JPEG", quality=90)
        return image_part(buffer.getvalue(), "image/jpeg")
    else:
        as_is = picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        (picture if as_is else picture.convert("RGB")).save(buffer, format="PNG")
    return image_part(buffer.getvalue(), "image/png")


def image_part(data: bytes, media_type: str) -> ImagePart:
    if len(data) > MAX_IMAGE_BYTES:
        raise InvalidContentError(f"An image may take {MAX_IMAGE_BYTES >> 20} MB. Scale it down.")
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image", "image": {"url": url}}


def result_content(value: Any) -> tuple[Content, int]:
    """A tool's result as the model gets it, and how many characters were cut from it."""
    if isinstance(value, str):
        return _cut(clean_text(str.__str__(value)), MAX_TOOL_RESULT_CHARS)
    if type(value) in _BUILT_IN:
        return _json_result(value)
    if is_picture(value):
        return [_from_picture(value)], 0
    if isinstance(value, ToolContent):
        return _cut_parts(value)
    if library_of(value) in ("numpy", "pandas") and getattr(value, "size", 0) > _MAX_RESULT_CELLS:
        raise InvalidContentError(
            f"The result has {value.size:,} cells, far more than can be read. Ask for fewer."
        )
    return _json_result(value)


def _cut_parts(value: ToolContent) -> tuple[Content, int]:
    parts: list[Part] = []
    room, dropped = MAX_TOOL_RESULT_CHARS, 0
    for part in value:
        if part["type"] == "text":
            text, cut = _cut(part["text"], room)
            room, dropped = max(0, room - len(text)), dropped + cut
            part = {"type": "text", "text": text}
        parts.append(part)
    return parts, dropped


def _json_result(value: Any) -> tuple[str, int]:
    try:
        return _cut(dumps(to_plain(value)).decode(), MAX_TOOL_RESULT_CHARS)
    except RecursionError:
        raise InvalidContentError("The result contains itself, or is nested too deeply.") from None


def _cut(text: str, room: int) -> tuple[str, int]:
    if (cut := len(text) - room) <= 0:
        return text, 0
    return f"{text[:room]}\n[Cut: the result has {cut:,} more characters.]", cut


def join_content(contents: list[Content]) -> Content:
    """Join in order, with a blank line between texts."""
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return "\n\n".join(texts)
    joined: list[Part] = []
    for content in contents:
        parts = [to_part(content)] if isinstance(content, str) else list(content)
        match joined[-1:], parts[:1]:
            case [{"text": before}], [{"text": after}]:
                joined.pop()
                parts[0] = to_part(f"{before}\n\n{after}")
        joined += parts
    return joined


def text_of(content: Content | None) -> str:
    """The text in some content, without its images."""
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part["text"] for part in content if part["type"] == "text")

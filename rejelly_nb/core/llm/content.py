"""What a model can be sent: text, images and PDFs, made from strings, dicts and other objects."""

import base64
import re
from collections.abc import Iterable, Mapping
from inspect import iscoroutine
from pathlib import Path
from typing import Any, Literal, TypedDict

from rejelly_nb.core import llm
from rejelly_nb.core.values.json import clean_text, dumps
from rejelly_nb.core.values.secrets import note_text
from rejelly_nb.core.values.wording import counted
from rejelly_nb.errors import InvalidContentError, MissingAwaitError

MAX_IMAGE_BYTES = 20 * 2**20
MAX_FRAME_CELLS = 20_000
MAX_TOOL_RESULT_CHARS = 200_000
# A message has no flag for a tool's failure, since one would change the keys of stored replies.
FAILURE_REPORT_START = '{"error":true,"message":'
MAX_RESULT_CELLS = 1_000_000  # converting more would hold up the event loop for seconds
PDF_URL_START = "data:application/pdf;base64,"
SEND_ITS_TEXT = (
    "Use a model that reads PDFs, such as OpenAI's or Anthropic's, or send the text: "
    "[page.extract_text() for page in pypdf.PdfReader(path).pages]."
)
_ONLY_LABELS = re.compile(r'(?:[\[\],]|"\[(?:image|document) \d+\]")*')


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImagePart(TypedDict):
    """`image` has a `url`, which may be a data URL, and perhaps a `detail`."""

    type: Literal["image"]
    image: dict[str, str]


class Document(TypedDict):
    name: str
    pages: int
    url: str  # "data:application/pdf;base64,…"


class DocumentPart(TypedDict):
    """A PDF."""

    type: Literal["document"]
    document: Document


Part = TextPart | ImagePart | DocumentPart
Content = str | list[Part]


class ToolContent(list[Part]):
    """A tool result that reaches the model as parts, not as JSON."""


def tool_content(parts: Iterable[Any]) -> ToolContent:
    """Return text, images and PDFs from a tool.

    return tool_content(["Sales by month:", figure])
    """
    return ToolContent(_to_parts([parts] if isinstance(parts, str) else parts))


def plain_text(text: str) -> str:
    """Text as it is sent. For a str enum, that is its value. Traces then mask any key in it."""
    note_text(text := clean_text(str.__str__(text)))
    return text


def to_content(value: Any) -> Content:
    """Check and copy an instruction, or the content of a message."""
    if isinstance(value, str):
        return plain_text(value)
    return _to_parts(value if isinstance(value, list | tuple) else [value])


def _to_parts(values: Iterable[Any]) -> list[Part]:
    parts: list[Part] = []
    for value in llm.images.once_for_each_figure(values):
        if isinstance(value, str | Mapping) or is_file_or_picture(value):
            parts.append(to_part(value))
        else:
            parts += _from_table(value)
    return parts


def is_file_or_picture(value: Any) -> bool:
    return isinstance(value, Path) or llm.images.is_picture(value)


def to_part(value: Any) -> Part:
    """Convert text, a part's dict, a file or a picture."""
    if isinstance(value, str):
        return {"type": "text", "text": plain_text(value)}
    if isinstance(value, Mapping):
        return _from_dict(value)
    if isinstance(value, Path):
        return to_part(llm.files.read_file(value))
    if isinstance(value, llm.pdfs.Pdf):
        url = PDF_URL_START + base64.b64encode(value.data).decode()
        return _document_part(value.name, value.pages, url)
    picture = value if isinstance(value, llm.images.Picture) else llm.images.to_picture(value)
    return image_part(picture.data, picture.media_type)


def _from_table(value: Any) -> list[Part]:
    encoder = llm.data.Encoder(MAX_FRAME_CELLS)
    if text := encoder.table_text(value):
        return list(map(to_part, [text, *encoder.attached]))
    refuse_coroutine(value)
    raise InvalidContentError(
        f"A model can't be sent {value!r:.60} ({type(value).__name__}). Pass text, an image, "
        "a figure, the Path of an image, a PDF or a text file, a small table, or a list of these."
    )


def refuse_coroutine(value: object) -> None:
    if iscoroutine(value):
        value.close()
        raise MissingAwaitError(f"An `await` is missing before {value.__name__}(...).")


def _from_dict(part: Mapping[str, Any]) -> Part:
    """Read our own form of a part, or one of OpenAI's."""
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return to_part(text)
        case {"type": "image", "image": {"url": str()} as image}:
            return {
                "type": "image",
                "image": {k: str(v) for k, v in image.items() if v is not None},
            }
        case {"type": "image_url", "image_url": {"url": str()} as image}:
            return _from_dict({"type": "image", "image": image})
        case {"type": "image_url" | "input_image", "image_url": str(url)}:
            return _from_dict(
                {"type": "image", "image": {"url": url, "detail": part.get("detail")}}
            )
        case {
            "type": "document",
            "document": {"name": str(name), "pages": int(pages), "url": str(url)},
        } if pages > 0 and url.startswith(PDF_URL_START):
            return _document_part(name, pages, url)
        case {"type": "file", "file": {"file_data": str()} as file}:
            return _from_dict({**file, "type": "input_file"})
        case {"type": "input_file", "file_data": str(encoded)}:
            return _from_base64(encoded, str(part.get("filename") or llm.pdfs.UNNAMED))
        case {"type": "video"}:
            raise InvalidContentError(llm.files.NO_VIDEO)
    raise InvalidContentError(
        f"{part!r:.80} is not a content part. Use {{'type': 'text', 'text': …}} or "
        "{'type': 'image', 'image': {'url': …}}. For a PDF, pass its Path, and to send data, "
        "json.dumps(data)."
    )


def _document_part(name: str, pages: int, url: str) -> DocumentPart:
    return {"type": "document", "document": {"name": clean_text(name), "pages": pages, "url": url}}


def _from_base64(encoded: str, name: str) -> Part:
    try:
        data = base64.b64decode(encoded.rpartition(",")[2])
    except ValueError:
        raise InvalidContentError(
            f"The file_data of {name} is not base64. Pass its Path."
        ) from None
    return to_part(llm.pdfs.read_pdf(data, name))


def image_part(data: bytes, media_type: str) -> ImagePart:
    if len(data) > MAX_IMAGE_BYTES:
        raise InvalidContentError(f"An image may take {MAX_IMAGE_BYTES >> 20} MB. Scale it down.")
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image", "image": {"url": url}}


def documents_in(content: Content | None) -> list[Document]:
    if content is None or isinstance(content, str):
        return []
    return [part["document"] for part in content if part["type"] == "document"]


def describe_document(document: Document) -> str:
    return f"{document['name']}, {counted(document['pages'], 'page')}"


def result_content(value: Any) -> Content:
    """A tool's result as the model gets it."""
    content = _whole_result(value)
    if (chars := len(text_of(content))) > MAX_TOOL_RESULT_CHARS:
        raise InvalidContentError(
            f"The tool ran, but its result has {chars:,} characters, and at most "
            f"{MAX_TOOL_RESULT_CHARS:,} can be sent. Ask for a part of it, or a summary."
        )
    return content


def failure_report(message: str) -> str:
    """What the model is told when a tool fails."""
    return dumps({"error": True, "message": message}).decode()


def _whole_result(value: Any) -> Content:
    if value is None or type(value) in (int, bool):
        return dumps(value).decode()
    if isinstance(value, Path):
        value = llm.files.read_file(value)
    if isinstance(value, str):
        return plain_text(value)
    if isinstance(value, ToolContent):
        return list(value)
    encoder = llm.data.Encoder(MAX_RESULT_CELLS)
    try:
        text = encoder.json(value)
    except RecursionError:
        raise InvalidContentError("The result contains itself, or is nested too deeply.") from None
    if not encoder.attached:
        note_text(text)
        return text
    parts = list(map(to_part, encoder.attached))
    return parts if _ONLY_LABELS.fullmatch(text) else [to_part(text), *parts]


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
    """The text in some content, without its images and PDFs."""
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part["text"] for part in content if part["type"] == "text")

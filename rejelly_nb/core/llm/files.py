"""What a file holds, told from its bytes: text, a picture or a PDF."""

import codecs
import mimetypes
import re
from pathlib import Path

from rejelly_nb.core.llm.images import Picture, read_picture
from rejelly_nb.core.llm.pdfs import Pdf, begins_as_pdf, read_pdf
from rejelly_nb.errors import InvalidContentError

MAX_FILE_BYTES = 100 * 2**20
NO_VIDEO = "Video is not supported. Send some of its frames as images."
_IMAGE_SIGNATURE = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftypavif|BM....\0{4}",
    re.DOTALL,
)

mimetypes.types_map.setdefault(".webp", "image/webp")


def read_file(path: Path) -> str | Picture | Pdf:
    if not path.is_file():
        state = "is not a file" if path.exists() else "does not exist"
        raise InvalidContentError(
            f"{path} {state}, and a Path sends a file's content. For the name, pass str(path), "
            "or in a template `path | string`."
        )
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise InvalidContentError(
            f"{path} has {size >> 20:,} MB, and a file may have {MAX_FILE_BYTES >> 20}. "
            "Read what the model needs from it, and pass that."
        )
    data = path.read_bytes()
    if begins_as_pdf(data) or path.suffix.lower() == ".pdf":
        return read_pdf(data, path.name)
    media_type = mimetypes.types_map.get(path.suffix.lower(), "")
    named_as_image = media_type.startswith("image/") and media_type != "image/svg+xml"
    if not named_as_image and (text := decode_text(data)) is not None:
        return text
    if media_type.startswith("video/"):
        raise InvalidContentError(f"{path}: {NO_VIDEO}")
    return read_picture(data, str(path))


def decode_text(data: bytes) -> str | None:
    """The text, or None if the bytes are something else."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text or begins_as_pdf(data) else text


def begins_as_image(data: bytes) -> bool:
    return bool(_IMAGE_SIGNATURE.match(data))

"""Thumbnails. They are drawn afresh, so a page holds no bytes that a model or a tool chose."""

import base64
import io

from PIL import Image

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_MAX_PIXELS = 50_000_000


def thumbnail(url: str, size: int) -> str | None:
    """A small data URL, or None for a remote or unreadable image."""
    if not url.startswith("data:"):
        return None
    try:
        image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=_FORMATS)
        if image.width * image.height > _MAX_PIXELS:
            return None
        image.thumbnail((size, size))
        buffer = io.BytesIO()
        image.convert("RGBA").save(buffer, "WEBP", quality=75)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"

"""Pictures as a viewer shows them, in a format that model servers take."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rejelly_nb.core.llm.content import MAX_IMAGE_BYTES
from rejelly_nb.core.values.json import library_of
from rejelly_nb.errors import InvalidContentError

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PHOTO_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF")  # as PNG, a photo is several times the size
_LAYERED_FORMATS = ("MPO", "PSD")  # their other frames are previews or layers of the first
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_ORIENTATION = 0x0112
_LIGHT = 200


@dataclass(frozen=True, slots=True)
class Picture:
    data: bytes
    media_type: str


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image, a figure, the axes of one, or an `IPython.display.Image`."""
    kind = type(value)
    if library_of(value) == "IPython":
        return kind.__name__ == "Image" and isinstance(value.data, bytes)
    return hasattr(kind, "savefig") or hasattr(kind, "get_xaxis") or hasattr(kind, "getexif")


def figure_of(value: Any) -> Any:
    """A figure, or the one that these axes are part of. None for any other picture."""
    if hasattr(type(value), "savefig"):
        return value
    return value.figure.figure if hasattr(type(value), "get_xaxis") else None  # past a subfigure


def once_for_each_figure(values: Iterable[Any]) -> Iterator[Any]:
    """The values, without the axes and figures that another of them already shows."""
    shown_by: dict[object, object] = {}
    for value in values:
        if (figure := figure_of(value)) is None or shown_by.setdefault(figure, value) is value:
            yield value


def to_picture(value: Any) -> Picture:
    """Encode a value for which `is_picture` holds."""
    if library_of(value) == "IPython":
        return read_picture(value.data, "This image")
    if hasattr(value, "getexif"):
        return _encode(value, "This image")
    buffer = io.BytesIO()
    figure_of(value).savefig(buffer, format="png", bbox_inches="tight")
    return read_picture(buffer.getvalue(), "This figure")


def read_picture(data: bytes, name: str) -> Picture:
    """An image file's bytes. They are kept if a server would see what a viewer shows."""
    pillow = import_module("PIL.Image")
    try:
        image = pillow.open(io.BytesIO(data))
        media_type = "image/jpeg" if image.format == "MPO" else pillow.MIME.get(image.format)
        if media_type in IMAGE_TYPES and (_frames(image) > 1 or _needs_no_change(image)):
            return Picture(data, media_type)
        return _encode(image, name)
    except pillow.UnidentifiedImageError:
        raise InvalidContentError(
            f"{name} is neither UTF-8 text, a PDF nor an image that Pillow opens. "
            "Read what the model needs from it, and pass that."
        ) from None
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise InvalidContentError(f"{name} can't be read as an image: {error}") from None


def _frames(image: "Image") -> int:
    return 1 if image.format in _LAYERED_FORMATS else getattr(image, "n_frames", 1)


def _needs_no_change(image: "Image") -> bool:
    return image.mode in _PLAIN_MODES and not _is_turned(image) and not _is_see_through(image)


def _is_turned(image: "Image") -> bool:
    return image.getexif().get(_ORIENTATION) in range(2, 9)


def _is_see_through(image: "Image") -> bool:
    return image.has_transparency_data and any(_rgba(image).getchannel("A").histogram()[:255])


def _rgba(image: "Image") -> "Image":
    return (image.convert("LA") if image.mode == "La" else image).convert("RGBA")


def _encode(image: "Image", name: str) -> Picture:
    if (frames := _frames(image)) > 1:
        raise InvalidContentError(
            f"{name} has {frames:,} pages or frames, and a model would see only one. Pass "
            "PIL.ImageSequence.all_frames(image) for all, or image.copy() for the current one."
        )
    shown = _as_shown(image)
    if image.format not in _PHOTO_FORMATS or shown.mode not in ("L", "RGB"):
        shown.save(buffer := io.BytesIO(), format="PNG")
        # A photo forgets its format once it is cropped or converted, and only its size tells.
        if buffer.tell() <= MAX_IMAGE_BYTES:
            return Picture(buffer.getvalue(), "image/png")
        shown = shown.convert("RGB")
    shown.save(buffer := io.BytesIO(), format="JPEG", quality=90)
    return Picture(buffer.getvalue(), "image/jpeg")


def _as_shown(image: "Image") -> "Image":
    image.load()  # this turns a TIFF upright, which must not be done twice
    if _is_turned(image):
        image = import_module("PIL.ImageOps").exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return _in_eight_bits(image)
    if _is_see_through(image):
        return _on_a_background(_rgba(image))
    if image.mode not in _PLAIN_MODES:
        image = _rgba(image).convert("RGB") if image.has_transparency_data else image.convert("RGB")
        image.info.pop("icc_profile", None)  # it describes the old mode
    return image


def _in_eight_bits(image: "Image") -> "Image":
    """Scale the values, as Pillow's own conversion makes all above 255 white."""
    wide = image if image.mode == "F" else image.convert("I").convert("F")
    low, high = _range_of(wide)
    if image.mode.startswith("I;16") and high >= 2**15:
        low, high = 0, 2**16 - 1
    elif low >= 0 and high <= 255:
        low, high = 0, 1 if high <= 1 else 255
    else:  # measurements, such as a 12-bit scan, whose range only the values tell
        low = min(low, 0)
    scale = 255 / ((high - low) or 1)
    return wide.point(lambda value: value * scale + (0.5 - low * scale)).convert("L")


def _range_of(image: "Image") -> tuple[float, float]:
    extrema: Any = image.getextrema()
    if not all(map(math.isfinite, extrema)):  # a raster marks missing data with NaN
        values = list(filter(math.isfinite, memoryview(image.tobytes()).cast("f")))
        extrema = min(values, default=0), max(values, default=0)
    return extrema[0], extrema[1]


def _on_a_background(image: "Image") -> "Image":
    """Servers drop the alpha channel, which can leave black lines on black."""
    visible = image.convert("L").histogram(mask=image.getchannel("A"))
    is_all_light = any(visible) and not any(visible[:_LIGHT])
    page: Image = import_module("PIL.Image").new(
        "RGB", image.size, "black" if is_all_light else "white"
    )
    page.paste(image, mask=image)
    return page

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

from rejelly_nb import errors, tool_content


def sent(value):
    """The declared type, and the image as a server that ignores EXIF and alpha would see it."""
    [part] = tool_content([value])
    header, _, data = part["image"]["url"].partition(",")
    image = Image.open(io.BytesIO(base64.b64decode(data)))
    assert header == f"data:{Image.MIME[image.format]};base64"
    return image.format, image.convert("RGB")


@pytest.fixture(params=["as a path", "opened"])
def saved(request, tmp_path):
    def save(image, name, **options):
        image.save(path := tmp_path / name, **options)
        return path if request.param == "as a path" else Image.open(io.BytesIO(path.read_bytes()))

    return save


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_a_photo_on_its_side_is_turned_upright(saved, name):
    photo, exif = Image.new("RGB", (40, 20)), Image.Exif()
    photo.paste("white", (0, 0, 20, 20))
    exif[0x0112] = 6
    _, image = sent(saved(photo, name, exif=exif))
    assert image.size == (20, 40)
    assert image.getpixel((10, 5))[0] > 240 and image.getpixel((10, 35))[0] < 15


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [("a.jpg", "PNG", "PNG"), ("a.png", "JPEG", "JPEG"), ("a.bmp", "BMP", "PNG")],
)
def test_the_type_comes_from_the_bytes(saved, name, written, expected):
    assert sent(saved(Image.new("RGB", (2, 2)), name, format=written))[0] == expected


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (np.array([[0, 32768, 65535]], "uint16"), "a.png"),
        (np.array([[0, 2048, 4095]], "uint16"), "a.tiff"),
        (np.array([[-1000, 0, 1000]], "int32"), "a.tiff"),
        (np.array([[0, 0.5, 1]], "float32"), "a.tiff"),
        (np.array([[np.nan, 500, 1000]], "float32"), "a.tiff"),
    ],
)
def test_deep_greys_are_scaled_and_not_clipped(saved, values, name):
    _, image = sent(saved(Image.fromarray(values), name))
    assert np.asarray(image)[0, :, 0].tolist() == pytest.approx([0, 128, 255], abs=1)


def test_cmyk_becomes_rgb(saved):
    _, image = sent(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpg"))
    assert image.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=3)


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_clear_background_stays_visible(saved, ink, paper):
    drawing = Image.new("RGBA", (2, 1), (ink, ink, ink, 0))
    drawing.putpixel((0, 0), (ink, ink, ink, 255))
    assert np.asarray(sent(saved(drawing, "a.png"))[1])[0, :, 0].tolist() == [ink, paper]


def test_a_file_that_needs_no_change_is_sent_as_it_is(tmp_path):
    Image.new("RGBA", (2, 2), "red").save(path := tmp_path / "a.png", compress_level=0)
    [part] = tool_content([path])
    assert part["image"]["url"].endswith(base64.b64encode(path.read_bytes()).decode())


def test_a_scan_of_several_pages_is_refused_with_a_way_to_send_them_all(tmp_path):
    page = Image.new("L", (2, 2))
    page.save(path := tmp_path / "scan.tiff", save_all=True, append_images=[page])
    with pytest.raises(errors.InvalidContentError, match=r"scan.tiff has 2 pages.*all_frames"):
        tool_content([path])
    with Image.open(path) as scan:
        assert len(tool_content(ImageSequence.all_frames(scan))) == 2


def test_a_photo_that_is_too_large_as_a_png_goes_as_a_jpeg(monkeypatch):
    monkeypatch.setattr("rejelly_nb.core.llm.images.MAX_IMAGE_BYTES", 10_000)
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (80, 80, 3), "uint8"))
    assert (sent(photo)[0], sent(photo.crop((0, 0, 8, 8)))[0]) == ("JPEG", "PNG")

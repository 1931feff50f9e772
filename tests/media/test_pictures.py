import base64
import io
import json

import numpy as np
import pytest
import torch
from media_samples import image_bytes, noise
from PIL import Image

from graftlm.core.cells import fingerprint
from graftlm.core.errors import GraftError
from graftlm.media import pictures
from graftlm.media.pictures import parse_pictures


def read(cell, origin):
    (picture,) = parse_pictures(cell, origin).items
    return picture.load()


def test_every_form_of_cell_gives_the_same_pixels(origin):
    image = noise()
    data, array = image_bytes(image), np.array(image)
    (origin.folder / "in").mkdir()
    (origin.folder / "in/a.png").write_bytes(data)
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    files = [" in/a.png", "in\\a.png", origin.folder / "in/a.png", data, uri, {"bytes": data, "path": "gone.png"}]
    files += [{"bytes": None, "path": "in/a.png"}, ["in/a.png"]]
    objects = [image, array, array / 255, array.tolist(), torch.from_numpy(array).permute(2, 0, 1) / 255, array[None]]
    for cells in (files, objects):
        assert len({fingerprint(parse_pictures(cell, origin)) for cell in cells}) == 1
        assert all(np.array_equal(read(cell, origin), array) for cell in cells)


@pytest.mark.parametrize(
    "cell", [["a.png", "b.png"], json.dumps(["a.png", "b.png"]), "['a.png', 'b.png']", "a.png; b.png;", "a.png|b.png"]
)
def test_several_images_in_a_cell(cell, origin):
    noise(size=(4, 4)).save(origin.folder / "a.png")
    noise(size=(5, 5)).save(origin.folder / "b.png")
    assert [item.size for item in parse_pictures(cell, origin).items] == [(4, 4), (5, 5)]


def test_a_name_may_hold_a_separator(origin):
    noise().save(origin.folder / "a;b.png")
    assert read("a;b.png", origin).size == (40, 24)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation(format, origin):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = image_bytes(noise(size=(40, 20)), format, exif=exif)
    (origin.folder / "a").write_bytes(data)
    for cell in ("a", data, Image.open(io.BytesIO(data))):
        assert read(cell, origin).size == parse_pictures(cell, origin).items[0].size == (20, 40)


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("L", (4, 4), 128), "PNG", (128, 128, 128)),
        (Image.new("I;16", (4, 4), 32896), "PNG", (128, 128, 128)),
        (Image.new("I;16", (4, 4), 200), "TIFF", (1, 1, 1)),
        (Image.new("F", (4, 4), 0.2), "TIFF", (51, 51, 51)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGB", (4, 4), "blue").convert("P"), "GIF", (0, 0, 255)),
        (Image.new("RGB", (1, 1), "red"), "PNG", (255, 0, 0)),
    ],
)
def test_colour_modes(image, format, colour, origin):
    for cell in (image, image_bytes(image, format)):
        assert read(cell, origin).getpixel((0, 0)) == colour


def test_a_transparent_palette_entry_is_white(origin):
    assert read(image_bytes(Image.new("P", (2, 2)), transparency=0), origin).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_half_a_file_is_named(format, origin):
    data = image_bytes(noise(size=(128, 128)), format)
    (origin.folder / "half").write_bytes(data[: len(data) // 2])
    for _ in range(2):
        with pytest.raises(ValueError, match="'half' is damaged"):
            parse_pictures("half", origin)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("gone.jpg", "no file 'gone.jpg'"),
        ("x" * 5000, "no file"),
        (".", "no file"),
        (b"", "is empty"),
        (b"<html>", "not an image"),
        ("[]", "lists no image"),
        ({"url": 1}, "not a file"),
        (3.5, "not an image"),
        (np.zeros((5, 5, 7)), "not an image"),
        (-np.ones((5, 5, 3)), "normalised"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_cells(cell, message, origin):
    with pytest.raises(ValueError, match=message):
        parse_pictures(cell, origin)


def test_a_checked_file_is_not_decoded_again(origin, monkeypatch):
    noise().save(origin.folder / "a.jpg")
    first = parse_pictures("a.jpg", origin)
    monkeypatch.setattr(pictures, "_open", None)
    assert parse_pictures("a.jpg", origin) == first


def test_a_file_replaced_after_parsing_is_noticed(origin):
    noise(0).save(origin.folder / "a.png")
    (picture,) = parse_pictures("a.png", origin).items
    noise(1).save(origin.folder / "a.png")
    with pytest.raises(GraftError, match="changed"):
        picture.load()

"""Cells as upright RGB pictures."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from graftlm.core.cells import Origin, digest_of, is_empty
from graftlm.core.errors import DataError, first_line, reworded
from graftlm.media.arrays import as_array
from graftlm.media.files import File, is_file_cell, measured, opened, split_names

# Pillow would also hand an EPS file to Ghostscript, which is not safe for files from anywhere.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF", "ICO")
_ORIENTATION = 0x0112  # The values of this EXIF tag from 5 up swap width and height.


@dataclass(frozen=True)
class Picture:
    """An image that is known to decode."""

    file: File
    size: tuple[int, int]  # The width and height when it is upright.

    @property
    def digest(self) -> str:
        return self.file.digest

    def load(self) -> Image.Image:
        return _upright_rgb(_open(self.file.read()))


@dataclass(frozen=True)
class Pictures:
    """The images of one cell, in order."""

    items: tuple[Picture, ...]

    @property
    def digest(self) -> str:
        return digest_of(" ".join(item.digest for item in self.items).encode())


def parse_pictures(cell: Any, origin: Origin, most: int | None = None) -> Pictures:
    if not (parts := [part for part in _parts(cell, origin) if not is_empty(part)]):
        raise DataError("the cell lists no image.", "Name one, or leave the cell blank.")
    if most and len(parts) > most:
        fix = "Give fewer. Or train with a higher --set kinds.image.max_images=N."
        raise DataError(f"the cell has {len(parts)} images, and the limit is {most}.", fix)
    return Pictures(tuple(_parse_one(part, origin) for part in parts))


def _parts(cell: Any, origin: Origin) -> list[Any]:
    if isinstance(cell, str):
        return split_names(cell, origin.folder)
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "OU" and cell.ndim == 1:
        cell = list(cell)
    if isinstance(cell, list | tuple):
        nested_pixels = bool(cell) and isinstance(cell[0], list)
        return [cell] if nested_pixels else list(cell)
    return list(cell) if getattr(cell, "ndim", 0) == 4 else [cell]


def _parse_one(cell: Any, origin: Origin) -> Picture:
    if is_file_cell(cell):
        with opened(cell, origin) as (file, data):
            width, height = measured(file, origin, "images", lambda: _check(data, file.name, origin))
            return Picture(file, (width, height))
    # Pillow reads a file only when its pixels are needed.
    with reworded(DataError, "the image is damaged", "Replace it.", OSError):
        image = cell if hasattr(cell, "getbands") else _from_array(as_array(cell))
        if image.width * image.height > origin.limits.pixels:
            raise _too_large("the image", origin)
        image = _upright_rgb(image)
    # An uncompressed copy is quick to make, and safe from later changes to the object.
    buffer = io.BytesIO()
    image.save(buffer, "PPM")
    data = buffer.getvalue()
    return Picture(File(digest_of(data), "the image", data), image.size)


def _open(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def _too_large(name: str, origin: Origin) -> DataError:
    return DataError(f"{name} has too many pixels: the limit is {origin.limits.pixels:,}.", "Scale it down.")


def _check(data: bytes, name: str, origin: Origin) -> tuple[int, int]:
    """Decodes the whole file, since a header says nothing of what follows it, and returns the upright size."""
    try:
        image = _open(data)
        width, height = image.size
        if width * height > origin.limits.pixels:
            raise Image.DecompressionBombError
        if image.format == "JPEG":
            image.draft(None, (1, 1))  # This reads every byte, but computes few pixels.
            width, height = (height, width) if image.getexif().get(_ORIENTATION) in (5, 6, 7, 8) else (width, height)
            _upright_rgb(image)
            return width, height
        return _upright_rgb(image).size
    except UnidentifiedImageError:
        raise DataError(f"{name} is not an image that can be read.", "Save it as JPEG, PNG or WebP.") from None
    except Image.DecompressionBombError:
        raise _too_large(name, origin) from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise DataError(f"{name} is damaged ({first_line(error)}).", "Replace it, or leave the cell blank.") from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to 255, not scale them.
        pixels = np.asarray(image)
        image = Image.fromarray(_to_bytes(np.nan_to_num(pixels), 65535 if image.mode.startswith("I;16") else None))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        fix = "Give [height, width] or [height, width, 3]."
        raise DataError(f"an array of shape {array.shape} is not an image.", fix)
    if not np.isfinite(array).all() or array.min() < 0:
        raise DataError("the image has negative or missing pixels.", "Give 0 to 1 or 0 to 255, not normalised.")
    pixels = _to_bytes(array, {"uint8": 255, "uint16": 65535, "bool": 1}.get(array.dtype.name))
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _to_bytes(pixels: np.ndarray, white: int | None) -> np.ndarray:
    """Scales to 8 bits. Where the type does not say what white is, it is the least usual value that fits."""
    top = float(pixels.max())
    usual = (1, 255, 65535) if pixels.dtype.kind == "f" else (255, 65535)
    # Resizing leaves floats slightly above their range.
    scale = white or next((limit for limit in usual if top <= limit * 1.2), top)
    return (pixels.astype(np.float32) * (255 / scale)).round().clip(0, 255).astype(np.uint8)

"""Cells as arrays of numbers, from objects, text or files, and the statistics that scale them."""

import io
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graftlm.core.cells import Origin, digest_of
from graftlm.core.errors import DataError, reworded
from graftlm.core.messages import shorten
from graftlm.core.views import to_fit
from graftlm.media.files import File, find_file, is_data_uri, is_file_cell, is_url, opened

MAX_MAGNITUDE = 1e100  # Squares must fit in float64.
_NUMBERS = {"type": "array", "items": {"type": ["number", "null"]}}
JSON_SCHEMA = {"anyOf": [_NUMBERS, {"type": "array", "items": _NUMBERS}, {"type": "string"}]}
MAX_DEVIATIONS = 100  # A wild value in a new row must not overflow half precision.
_WRAPPER = re.compile(r"(?:np\.|numpy\.|torch\.)?(?:array|tensor)\(\s*(\[.*\])[^\[\]]*\)", re.DOTALL)
_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # This is how numpy 2 prints its numbers inside a list.
_DECIMAL_COMMAS = re.compile(r"-?\d++(?:,\d++)?(?:; ?-?\d++(?:,\d++)?)++;?")  # It matches 0,5;1,25;2.
_GAPS = {"", "na", "n/a", "null", "none"}


@dataclass(frozen=True, eq=False)
class Array:
    """Numbers that are finite or NaN."""

    digest: str
    shape: tuple[int, ...]
    gaps: int  # How many of the numbers are NaN.
    source: File | np.ndarray = field(repr=False)

    def load(self) -> np.ndarray:
        array = _read_npy(self.source.read(), self.source.name) if isinstance(self.source, File) else self.source
        return array.astype(np.float64).reshape(self.shape)


def parse_array(cell: Any, origin: Origin) -> Array:
    if isinstance(cell, str) and not _names_file(cell.strip(), origin):
        return _checked(read_numbers(cell), origin)
    if not is_file_cell(cell):
        return _checked(as_array(cell).copy(), origin)
    with opened(cell, origin) as (file, data):
        return _checked(_read_npy(data, file.name), origin, file)


def of_usual_width(arrays: Sequence[Array]) -> tuple[int, list[Array]]:
    """Returns the commonest width of two-dimensional arrays, and those that have it. A large table is sampled."""
    some = to_fit(arrays)
    width = statistics.mode([array.shape[1] for array in some] or [1])
    return width, [array for array in some if array.shape[1] == width]


def column_scales(tables: Iterable[np.ndarray], width: int) -> dict[str, list[float]]:
    """Returns each column's "mean" and "std" over [rows, width] tables, ignoring NaN. A constant column has std 1."""
    count, mean, squares = np.zeros((3, width))
    for table in tables:
        # Merging each table's own moments keeps a small spread around a large mean exact.
        rows = (~np.isnan(table)).sum(0)
        centre = np.nansum(table, 0) / np.maximum(rows, 1)
        share = rows / np.maximum(count + rows, 1)
        squares += np.nansum((table - centre) ** 2, 0) + (centre - mean) ** 2 * count * share
        mean += (centre - mean) * share
        count += rows
    std = np.sqrt(squares / np.maximum(count, 1))
    return {"mean": mean.tolist(), "std": np.where(std > 1e-12 * np.abs(mean), std, 1.0).tolist()}


def standardise(table: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    return ((table - mean) / std).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS).astype(np.float32)


def _names_file(text: str, origin: Origin) -> bool:
    if is_url(text) or is_data_uri(text) or re.search(r"(?i)\.(np[yz]|pt|pkl|csv|txt)$", text[-5:]):
        return True
    return origin.base is not None and find_file(text, origin.base) is not None


def _read_npy(data: bytes, name: str) -> np.ndarray:
    if not data.startswith(b"\x93NUMPY"):
        raise DataError(f"{name} is not a .npy file.", "Write it with numpy.save.")
    # A damaged header fails in Python's own parser, in several ways.
    with reworded(DataError, f"{name} is damaged or holds more than numbers", "Save an array of floats.", Exception):
        return as_array(np.load(io.BytesIO(data), allow_pickle=False))


def _checked(array: np.ndarray, origin: Origin, file: File | None = None) -> Array:
    if array.size > (limit := origin.limits.numbers):
        raise DataError(f"the array has {array.size:,} numbers, and the limit is {limit:,}.", "Thin it.")
    while array.ndim > 2 and len(array) == 1:  # Models often give a batch of one.
        array = array[0]
    array = np.atleast_1d(array)
    if array.ndim > 2:
        raise DataError(f"the array has shape {array.shape}.", "Reshape it to one or two dimensions.")
    numbers = array.astype(np.float64)
    gaps = int(np.isnan(numbers).sum())
    if gaps == array.size:
        raise DataError("the array holds no numbers.", "Fill it, or leave the cell blank.")
    if np.nanmax(np.abs(numbers)) > MAX_MAGNITUDE:
        raise DataError("the array holds an infinite or enormous value.", "Replace it.")
    return Array(digest_of(str(array.shape).encode() + numbers.tobytes()), array.shape, gaps, file or array)


def as_array(cell: Any) -> np.ndarray:
    """Turns a list, numpy array or torch tensor into an array of real numbers with its dtype. None becomes NaN."""
    if hasattr(cell, "detach"):
        cell = cell.detach().cpu()
        cell = (cell.float() if cell.is_floating_point() and cell.element_size() < 4 else cell).numpy()
    try:
        array = np.asarray(cell)
        if array.dtype == object:  # It has holes, or is Parquet's array of arrays.
            array = np.array(array.tolist(), dtype=np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        if "inhomogeneous" in str(error):
            raise DataError("the rows of the array differ in length.", "Give each as many numbers.") from None
        raise DataError(f"{shorten(repr(cell))} is not an array of numbers.") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{shorten(repr(cell))} is not an array of real numbers.")
    return array


def read_numbers(text: str) -> np.ndarray:
    """Parses JSON, numpy's or torch's printed form, or bare numbers with rows ended by ; or a line break."""
    text = text.strip()
    if "..." in text or "…" in text:
        fix = "Export it again with .tolist(), or as a .npy file."
        raise DataError('the array was printed with "...", so most of its numbers are lost.', fix)
    if wrapped := _WRAPPER.fullmatch(text):
        text = wrapped[1]
    text = _SCALAR.sub(r"\1", text).replace("(", "[").replace(")", "]")
    try:
        nested = _bracketed(text) if text.startswith("[") else _bare(text)
    except (ValueError, RecursionError):
        fix = "Write the numbers as [1.5, 2, 3], or give the path of a .npy file."
        raise DataError(f"{shorten(text)!r} is not a list of numbers.", fix) from None
    return as_array(nested)


def _bracketed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        text = re.sub(r"\[([^\[\]]*)\]", lambda row: json.dumps(_row(row[1])), text)
        return json.loads(re.sub(r"\]\s*\[", "],[", text))


def _bare(text: str) -> list[Any]:
    if _DECIMAL_COMMAS.fullmatch(text):
        text = text.replace(",", ".")
    rows = [_row(line) for line in re.split(r"[;\n]", text) if line.strip()]
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return [number for row in rows for number in row]
    return rows


def _row(text: str) -> list[float]:
    # With commas, spaces do not separate too: "1,5 2,5" is refused, not read as four numbers.
    words = text.strip().removesuffix(",").split(",") if "," in text else text.split()
    return [np.nan if word.strip().lower() in _GAPS else float(word) for word in words]

"""Cells as arrays of one or two dimensions, and the statistics that scale them."""

import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graftlm.core.cells import Origin
from graftlm.core.errors import first_line
from graftlm.data.media.cache import digest_of
from graftlm.data.media.download import is_url
from graftlm.data.media.files import File, find_file, is_data_uri, is_file_cell, opened
from graftlm.data.media.numbers import as_array, read_numbers

MAX_MAGNITUDE = 1e100  # squares must fit in float64
_NUMBERS = {"type": "array", "items": {"type": ["number", "null"]}}
JSON_SCHEMA = {"anyOf": [_NUMBERS, {"type": "array", "items": _NUMBERS}, {"type": "string"}]}
MAX_DEVIATIONS = 100  # a wild value in a new row must not overflow half precision


@dataclass(frozen=True, eq=False)
class Array:
    """Numbers that are finite or NaN."""

    digest: str
    shape: tuple[int, ...]
    gaps: int  # how many are NaN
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


def column_scales(tables: Iterable[np.ndarray], width: int) -> dict[str, list[float]]:
    """The "mean" and "std" of each column over [rows, width] tables, without NaN. A constant column has std 1."""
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
        raise ValueError(f"{name} is not a .npy file. Write it with numpy.save")
    try:
        return as_array(np.load(io.BytesIO(data), allow_pickle=False))
    except Exception as error:  # a damaged header fails in Python's own parser, in several ways
        raise ValueError(
            f"{name} is damaged or holds more than numbers ({first_line(error)}). Save an array of floats"
        ) from error


def _checked(array: np.ndarray, origin: Origin, file: File | None = None) -> Array:
    if array.size > origin.limits.numbers:
        raise ValueError(f"the array has {array.size:,} numbers, and the limit is {origin.limits.numbers:,}. Thin it")
    while array.ndim > 2 and len(array) == 1:  # a batch of one, as models give
        array = array[0]
    array = np.atleast_1d(array)
    if array.ndim > 2:
        raise ValueError(f"the array has shape {array.shape}. Reshape it to one or two dimensions")
    numbers = array.astype(np.float64)
    gaps = int(np.isnan(numbers).sum())
    if gaps == array.size:
        raise ValueError("the array holds no numbers. Fill it, or leave the cell blank")
    if np.nanmax(np.abs(numbers)) > MAX_MAGNITUDE:
        raise ValueError("the array holds an infinite or enormous value. Replace it")
    return Array(digest_of(str(array.shape).encode() + numbers.tobytes()), array.shape, gaps, file or array)

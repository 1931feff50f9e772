"""Arrays of numbers, from objects and from text."""

import json
import re
from typing import Any

import numpy as np

from graftlm.core.console import shorten

_WRAPPER = re.compile(r"(?:np\.|numpy\.|torch\.)?(?:array|tensor)\(\s*(\[.*\])[^\[\]]*\)", re.DOTALL)
_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # how numpy 2 prints its numbers inside a list
_DECIMAL_COMMAS = re.compile(r"-?\d++(?:,\d++)?(?:; ?-?\d++(?:,\d++)?)++;?")  # 0,5;1,25;2
_GAPS = {"", "na", "n/a", "null", "none"}
_FORMS = "Write the numbers as [1.5, 2, 3], or give the path of a .npy file"


def as_array(cell: Any) -> np.ndarray:
    """A list, numpy array or torch tensor as an array of real numbers, of its own dtype. None becomes NaN."""
    if hasattr(cell, "detach"):
        cell = cell.detach().cpu()
        cell = (cell.float() if cell.is_floating_point() and cell.element_size() < 4 else cell).numpy()
    try:
        array = np.asarray(cell)
        if array.dtype == object:  # holes, or Parquet's array of arrays
            array = np.array(array.tolist(), dtype=np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        if "inhomogeneous" in str(error):
            raise ValueError("the rows of the array differ in length. Give each the same count of numbers") from None
        raise ValueError(f"{shorten(repr(cell))} is not an array of numbers") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{shorten(repr(cell))} is not an array of real numbers")
    return array


def read_numbers(text: str) -> np.ndarray:
    """JSON, numpy's or torch's printed form, or bare numbers with rows ended by ; or a line break."""
    text = text.strip()
    if "..." in text or "…" in text:
        raise ValueError(
            'the array was printed with "...", so most of its numbers are lost. '
            "Export it again with .tolist(), or as a .npy file"
        )
    if wrapped := _WRAPPER.fullmatch(text):
        text = wrapped[1]
    text = _SCALAR.sub(r"\1", text).replace("(", "[").replace(")", "]")
    try:
        nested = _bracketed(text) if text.startswith("[") else _bare(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{shorten(text)!r} is not a list of numbers. {_FORMS}") from None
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

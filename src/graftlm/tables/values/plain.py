"""Cells as Python's own values, as text and as JSON. A number keeps the digits with which it was read."""

import datetime
import decimal
import json
import math
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from graftlm.core.cells import Formatted, is_empty, to_text
from graftlm.core.errors import OutputError

_WRITTEN_AS_TEXT = datetime.date | datetime.time | datetime.timedelta | os.PathLike | uuid.UUID


class TypedFloat(float):
    """A number that prints as it was typed in its file, where a float would print other digits (59.90, 1e400)."""

    text: str

    def __new__(cls, text: str) -> "TypedFloat":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __repr__(self) -> str:
        return self.text


def typed_float(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else TypedFloat(text)


def plain(cell: Any) -> Any:
    """Returns arrays and their scalars as Python's own values, a sheet's cell as it is stored, and NaN as None."""
    if isinstance(cell, Formatted):
        return cell.value  # What a sheet shows may be rounded.
    if isinstance(cell, np.floating):
        cell = float(str(cell))  # It keeps the digits of its own precision.
    elif isinstance(cell, np.datetime64 | np.timedelta64):
        cell = str(cell)
    elif hasattr(cell, "tolist"):
        cell = cell.tolist()
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def text_or_blank(cell: Any) -> str:
    return "" if is_empty(cell) or isinstance(cell, bytes) else to_text(cell)


def as_text(cell: Any) -> str:
    cell = plain(cell)
    if cell is None:
        return ""
    if isinstance(cell, int | float | decimal.Decimal | _WRITTEN_AS_TEXT):
        return to_text(cell)
    text = cell if isinstance(cell, str) else as_json(cell)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        fault = "the text holds half of a character, which only JSON can spell."
        raise OutputError(fault, "Write a .jsonl file.") from error
    return text


def as_json(cell: Any) -> str:
    """Unlike json.dumps, this keeps the digits of numbers as they were read."""
    cell = plain(cell)
    if isinstance(cell, TypedFloat) or (isinstance(cell, decimal.Decimal) and cell.is_finite()):
        return str(cell)
    if cell is None or isinstance(cell, str | int | float):
        return json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, Mapping):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(value)}" for key, value in cell.items()) + "}"
    if isinstance(cell, list | tuple):
        return "[" + ", ".join(map(as_json, cell)) + "]"
    if isinstance(cell, decimal.Decimal | _WRITTEN_AS_TEXT):
        return as_json(to_text(cell))
    if isinstance(cell, bytes | bytearray):
        raise OutputError("the cell holds bytes, which this format cannot.", "Write a .parquet file.")
    raise OutputError(f"a file cannot hold a {type(cell).__name__} object.", "Save it, and put its path in the cell.")

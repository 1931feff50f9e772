"""The cells to write, and their spelling in formats that hold only text."""

import datetime
import decimal
import json
import math
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from graftlm.core.cells import to_text
from graftlm.core.errors import GraftError
from graftlm.data.readers.json_rows import TypedFloat
from graftlm.data.table import Table

T = TypeVar("T")

_SPELLED = datetime.date | datetime.time | datetime.timedelta | os.PathLike | uuid.UUID


class UnfitCell(Exception):
    """The format cannot hold a cell. `Output.convert` adds the cell's place."""


class Output:
    """A table with the given columns laid over it."""

    def __init__(self, table: Table, given: Mapping[str, Sequence[Any]]) -> None:
        self.table, self.given = table, given
        self.added = [column for column in given if column not in table.columns]
        self.columns = table.columns + self.added
        self.rows = [dict(row) for row in table.rows]
        for column, values in given.items():
            assert len(values) == len(self.rows), f"{len(values)} values of {column!r} for {len(self.rows)} rows"
            for row, value in zip(self.rows, values, strict=True):
                if value is not None or column in self.added:
                    row[column] = value

    def is_new(self, index: int, column: str) -> bool:
        return column in self.given and self.given[column][index] is not None

    def convert(self, index: int, column: str, how: Callable[[Any], T]) -> T:
        try:
            return how(self.rows[index].get(column))
        except UnfitCell as error:
            raise GraftError(f"{self.table.where(index, column)}: {error}.") from error


def plain(cell: Any) -> Any:
    """Arrays and their scalars as Python's own values, and NaN as None."""
    if isinstance(cell, np.floating):
        cell = float(str(cell))  # with the digits of its own precision
    elif isinstance(cell, np.datetime64 | np.timedelta64):
        cell = str(cell)
    elif hasattr(cell, "tolist"):
        cell = cell.tolist()
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def as_text(cell: Any) -> str:
    cell = plain(cell)
    if cell is None:
        return ""
    if isinstance(cell, int | float | decimal.Decimal | _SPELLED):
        return to_text(cell)
    text = cell if isinstance(cell, str) else as_json(cell)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UnfitCell("the text holds half of a character, which only JSON can spell. Write a .jsonl file") from error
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
    if isinstance(cell, decimal.Decimal | _SPELLED):
        return as_json(to_text(cell))
    if isinstance(cell, bytes | bytearray):
        raise UnfitCell("the cell holds bytes, which this format cannot. Write a .parquet file")
    raise UnfitCell(f"a file cannot hold a {type(cell).__name__} object. Save it, and put its path in the cell")

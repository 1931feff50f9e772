"""The contract of a file format: what it registers, and the rows and cells that its writer is given."""

import datetime
import decimal
import json
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from graftlm.core.cells import Shown, to_text
from graftlm.tables.io.table_file import COMPRESSIONS, TableFile, suffix_of
from graftlm.tables.table import NumberedRow, Table

T = TypeVar("T")

_WRITTEN_AS_TEXT = datetime.date | datetime.time | datetime.timedelta | os.PathLike | uuid.UUID


class OutputRow(NamedTuple):
    cells: dict[str, Any]
    new: list[str]  # The columns in which it has a new value.
    chunk: Table
    position: int  # Its index in the chunk.

    def convert(self, column: str, converter: Callable[[Any], T]) -> T:
        """`converter` raises ValueError for a cell that the format cannot hold."""
        return self.chunk.convert(converter, self.cells.get(column), self.position, column)


class Output:
    """A table with new columns laid over it. A writer may go through its rows more than once.

    A new value may be a function, which is given the cell that it replaces. `path` is where it is written.
    """

    def __init__(self, table: Table, new_columns: Mapping[str, Sequence[Any]], path: Path | None = None) -> None:
        assert all(len(values) == table.length for values in new_columns.values())
        self.in_place = bool(path and table.file and table.file.is_at(path))
        self.table, self.new_columns = table, new_columns
        self.added = [column for column in new_columns if column not in table.columns]
        self.columns = table.columns + self.added

    def __iter__(self) -> Iterator[OutputRow]:
        return chain.from_iterable(self.chunks())

    def chunks(self) -> Iterator[list[OutputRow]]:
        values = {column: iter(cells) for column, cells in self.new_columns.items()}
        for chunk in self.table.chunks():
            rows = []
            for position, cells in enumerate(chunk.rows):
                given = {column: next(values[column]) for column in values}
                new = [column for column in given if given[column] is not None]
                given |= {
                    c: chunk.convert(partial(_changed, given[c]), cells.get(c), position, c)
                    for c in new
                    if callable(given[c])
                }
                laid_over = {column: given[column] for column in given if column in new or column in self.added}
                rows.append(OutputRow(cells | laid_over, new, chunk, position))
            yield rows


def _changed(change: Callable[[Any], Any], cell: Any) -> Any:
    """JSON that a cell held as text stays text."""
    new = change(cell)
    return as_json(new) if isinstance(cell, str) and cell.strip() and isinstance(new, dict | list) else new


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]  # Messages list the first.
    # The row iterator. It is given an empty table, in which it may set `columns` and `layout` and add to `notes`.
    # The keys of the rows become columns in any case. It runs once for each pass over a large table.
    read: Callable[[TableFile, Table], Iterator[NumberedRow]]
    write: Callable[[Output, IO[bytes]], None] | None = None
    # Whether the content is of this format, whatever the suffix says. Without it, the suffix decides.
    sniff: Callable[[TableFile], bool] | None = None
    binary: bool = False  # A binary format is sniffed before any text is decoded, and is not written compressed.
    streams: bool = True  # If `read` must load the whole file, even a large table is read once and held in memory.
    # Raises what `write` would and returns about how many bytes it takes, where writing for a trial would be slow.
    check: Callable[[Output], int] | None = None


FORMATS: dict[str, Format] = {}


def register(format: Format) -> None:
    FORMATS[format.name] = format


def named_format(path: Path) -> Format | None:
    return next((format for format in FORMATS.values() if suffix_of(path) in format.suffixes), None)


def supported(writing: bool = False) -> str:
    """Lists the suffixes, for messages."""
    formats = [format for format in FORMATS.values() if format.suffixes and (format.write or not writing)]
    text = ", ".join(format.suffixes[0] for format in formats if not format.binary)
    binary = " or ".join(format.suffixes[0] for format in formats if format.binary)
    return f"{text} (each also with {' or '.join(COMPRESSIONS)}), {binary}"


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
    if isinstance(cell, Shown):
        return cell.value  # What a sheet shows may be rounded.
    if isinstance(cell, np.floating):
        cell = float(str(cell))  # It keeps the digits of its own precision.
    elif isinstance(cell, np.datetime64 | np.timedelta64):
        cell = str(cell)
    elif hasattr(cell, "tolist"):
        cell = cell.tolist()
    return None if isinstance(cell, float) and math.isnan(cell) else cell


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
        raise ValueError(
            "the text holds half of a character, which only JSON can spell. Write a .jsonl file"
        ) from error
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
        raise ValueError("the cell holds bytes, which this format cannot. Write a .parquet file")
    raise ValueError(f"a file cannot hold a {type(cell).__name__} object. Save it, and put its path in the cell")

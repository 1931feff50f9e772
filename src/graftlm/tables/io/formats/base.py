"""The contract of a file format: what it registers, and the rows and cells that its writer is given."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from graftlm.tables.io.table_file import COMPRESSIONS, TableFile, suffix_of
from graftlm.tables.table import NumberedRow, Table, TableRow
from graftlm.tables.values.plain import as_json

T = TypeVar("T")


class OutputRow(NamedTuple):
    cells: TableRow
    new: list[str]  # The columns in which it has a new value.
    chunk: Table
    position: int  # Its index in the chunk.

    @property
    def line(self) -> int:
        return self.chunk.line(self.position)

    def convert(self, column: str, converter: Callable[[Any], T]) -> T:
        """`converter` raises an OutputError for a cell that the format cannot hold."""
        return self.chunk.convert(converter, self.cells.get(column), self.position, column)


class OutputTable:
    """A table with new columns laid over it. A writer may go through its rows more than once.

    A new value may be a function, which is given the cell that it replaces. `path` is where it is written.
    """

    def __init__(self, table: Table, new_columns: Mapping[str, Sequence[Any]], path: Path | None = None) -> None:
        assert all(len(values) == table.length for values in new_columns.values())
        self.in_place = table.file if path and table.file and table.file.is_at(path) else None  # The file to fill.
        self.table = table
        self.new_columns = new_columns
        self.added = [column for column in new_columns if column not in table.columns]
        self.columns = table.columns + self.added

    def __iter__(self) -> Iterator[OutputRow]:
        return chain.from_iterable(self.chunks())

    def chunks(self) -> Iterator[list[OutputRow]]:
        values = {column: iter(cells) for column, cells in self.new_columns.items()}
        for chunk in self.table.chunks():
            rows = []
            for position, cells in enumerate(chunk.rows):
                row = OutputRow(dict(cells), [], chunk, position)
                for column in values:
                    if (value := next(values[column])) is not None:
                        row.cells[column] = row.convert(column, partial(_changed, value)) if callable(value) else value
                        row.new.append(column)
                    elif column in self.added:
                        row.cells[column] = None
                rows.append(row)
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
    write: Callable[[OutputTable, IO[bytes]], None] | None = None
    # Whether the content is of this format, whatever the suffix says. Without it, the suffix decides.
    sniff: Callable[[TableFile], bool] | None = None
    binary: bool = False  # A binary format is sniffed before any text is decoded, and is not written compressed.
    streams: bool = True  # If `read` must load the whole file, even a large table is read once and held in memory.
    # Raises what `write` would and returns about how many bytes it takes, where writing for a trial would be slow.
    check: Callable[[OutputTable], int] | None = None
    # Returns the indices of the rows in which `write` would refuse to replace a cell, such as a formula.
    protected: Callable[[OutputTable], list[int]] | None = None


FORMATS: dict[str, Format] = {}


def register(format: Format) -> None:
    FORMATS[format.name] = format


def starts_with(pattern: bytes) -> Callable[[TableFile], bool]:
    """Returns the `sniff` of a format whose first bytes give it away."""
    return lambda source: bool(re.match(pattern, source.start, re.DOTALL))


def named_format(path: Path) -> Format | None:
    return next((format for format in FORMATS.values() if suffix_of(path) in format.suffixes), None)


def supported(writing: bool = False) -> str:
    """Lists the suffixes, for messages."""
    formats = [format for format in FORMATS.values() if format.suffixes and (format.write or not writing)]
    text = ", ".join(format.suffixes[0] for format in formats if not format.binary)
    binary = " or ".join(format.suffixes[0] for format in formats if format.binary)
    return f"{text} (each also with {' or '.join(COMPRESSIONS)}), {binary}"

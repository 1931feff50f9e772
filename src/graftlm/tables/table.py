"""A table as it was read: its cells unchanged, and where each row came from."""

import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from graftlm.config.settings import Recognised
from graftlm.core.cells import is_empty, to_text
from graftlm.core.errors import GraftError, choices, nearest
from graftlm.core.messages import note
from graftlm.tables.io.table_file import TableFile
from graftlm.tables.recipe import Recipe

T = TypeVar("T")

CHUNK_ROWS, CHUNK_BYTES = 500, 4 * 2**20  # Larger chunks leave the processor's cache.
MAX_COLUMNS = 16_384  # A sheet holds no more either.
EMPTY = "{} is empty. Give a table with a header and a row for each example."
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060"))

# A row iterator yields each row's line in the file (0 if it has no lines), and its cells by column.
NumberedRow = tuple[int, dict[str, Any]]
PlacedRow = tuple[int, int, dict[str, Any]]  # The same, after the row's number in its file, from 1.


class Shard(NamedTuple):
    """One of several files that make a table."""

    start: int  # How many rows come before it.
    name: str
    folder: Path


@dataclass
class Totals:
    """Facts about a whole column of a large table, which neither a sample nor a chunk can show."""

    filled: int = 0
    distinct: int = 0  # Above a few thousand, it is an estimate.
    lists: int = 0  # How many cells are a list that is written as text.
    list_items: int = 0
    marks: set[str] = field(default_factory=set)  # What `numbers.mark_clue` returned for the cells.


@dataclass
class Table:
    """A large table holds only a sample in `rows`. Code that takes tables of any size goes through `chunks`."""

    name: str  # For messages: the file as the user named it, or "the data".
    columns: list[str] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)  # A key that a row lacks counts as an empty cell.
    lines: list[int] | None = None  # Each row's line in the file, or its row in the sheet.
    numbers: Sequence[int] | None = None  # In a part of a table: each row's number in the whole, from 1.
    folder: Path = field(default_factory=Path)  # Paths in cells are relative to it.
    notes: list[str] = field(default_factory=list)  # What was skipped or guessed, for the user.
    delimiter: str | None = None  # The separator of a CSV or TSV file.
    lists_are_text: bool = False  # Whether its format can hold a list only as text.
    file: TableFile | None = None  # Where it was read from, if that is one file.
    layout: Any = None  # Whatever the format's reader leaves for its writer, so that a copy looks the same.
    no_header: str = ""  # If the header looks like a row of data: what to tell the user who misses a column.
    shards: list[Shard] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)  # The data's other splits.
    sides: dict[str, str] = field(default_factory=dict)  # As in `Recipe`.
    media: Any = None  # The `MediaFinder` of the files that its cells name.
    # If its rows are the items of lists: the file's own table, and what turns new columns into that one's.
    unrolled_from: "tuple[Table, Callable[[Any], Any]] | None" = None
    # The next four are set once its layout is known.
    recipe: Recipe | None = None
    source: "Table | None" = None  # If rows were reshaped or picked: the file's own, which `numbers` refer to.
    set_aside: dict[str, str] = field(default_factory=dict)  # The columns that are no inputs by default, and why.
    never_numbers: set[str] = field(default_factory=set)  # The columns in which a new row may list several values.
    # Only a large table has the last three, and its parts have `totals` too.
    totals: dict[str, Totals] = field(default_factory=dict)
    total_rows: int = 0
    read_again: Callable[[], Iterator[PlacedRow]] | None = None

    @property
    def is_large(self) -> bool:
        return self.read_again is not None

    @property
    def length(self) -> int:
        return self.total_rows or len(self.rows)

    def chunks(self) -> Iterator["Table"]:
        """Yields all rows in order, as tables that fit in memory. A small table is its own only chunk."""
        if self.read_again is None:
            yield self
            return
        yield from map(self.with_placed, batched(self.read_again()))

    def placed_rows(self) -> Iterator[PlacedRow]:
        if self.read_again:
            return self.read_again()
        return zip(self.numbers or count(1), self.lines or [0] * len(self.rows), self.rows, strict=False)

    def recognises(self, what: Recognised) -> bool:
        return self.recipe is None or what not in self.recipe.as_is

    def sample(self) -> "Table":
        """Returns the rows that are in memory, as a small table."""
        return replace(self, total_rows=0, read_again=None)

    def with_rows(self, rows: Sequence[NumberedRow], numbers: Sequence[int] | None = None) -> "Table":
        """Returns a small table of `rows`, which shares this one's columns and notes."""
        lines, cells = [row[0] for row in rows], [row[1] for row in rows]
        return replace(self.sample(), rows=cells, lines=lines, numbers=numbers)

    def with_placed(self, rows: Sequence[PlacedRow]) -> "Table":
        numbers, lines, cells = ([row[part] for row in rows] for part in range(3))
        return replace(self.sample(), rows=cells, lines=lines, numbers=numbers)  # type: ignore[arg-type]

    def part(self, indices: Sequence[int]) -> "Table":
        """Returns some of the rows, which messages still name by their places in this table."""
        part = self.with_rows([(self.line(i), self.rows[i]) for i in indices], [self.number(i) for i in indices])
        return replace(part, notes=[], file=None, layout=None)

    def name_columns(self, labels: Iterable[Any]) -> None:
        self.columns = [column_name(label) or f"Unnamed: {position}" for position, label in enumerate(labels)]
        check_distinct(self.columns, self.name)

    def note_once(self, message: str) -> None:
        """Shows a guess that was made after reading, however many chunks make it."""
        if message not in self.notes:
            self.notes.append(message)
            note(message)

    def number(self, index: int) -> int:
        return self.numbers[index] if self.numbers else index + 1

    def line(self, index: int) -> int:
        return self.lines[index] if self.lines else 0

    def place(self, number: int, line: int) -> str:
        start, name, _ = self.shard_of(number) if self.shards else (0, self.name, None)
        return f"{name}, row {number - start} (line {line})" if line else f"{name}, row {number - start}"

    def places(self) -> list[str]:
        return [self.place(number, line) for number, line, _ in self.sample().placed_rows()]

    def shard_of(self, number: int) -> Shard:
        return self.shards[bisect_right(self.shards, number - 1, key=lambda shard: shard.start) - 1]

    def where(self, index: int, column: str | None = None) -> str:
        """Returns a place for messages, such as "shoes.csv, row 3 (line 4), column 'price'"."""
        return self.place(self.number(index), self.line(index)) + (f", column {column!r}" if column else "")

    def error(self, number: int, line: int, column: str, fault: Any) -> GraftError:
        return GraftError(f"{self.place(number, line)}, column {column!r}: {fault}.")

    def convert(self, converter: Callable[[Any], T], cell: Any, index: int, column: str) -> T:
        """Returns `converter(cell)`. If that raises ValueError, the error gets the cell's place."""
        try:
            return converter(cell)
        except ValueError as error:
            raise self.error(self.number(index), self.line(index), column, error) from None

    def find(self, name: str) -> str:
        """Returns the column `name` as the table's header has it."""
        if (column := match_column(name, self.columns)) is None:
            fix = self.no_header if self.no_header and not nearest(name, self.columns) else choices(name, self.columns)
            raise GraftError(f"{self.name} has no column {name!r}. {fix}")
        return column

    def is_blank(self, index: int) -> bool:
        return all(map(is_empty, self.rows[index].values()))

    def cells(self, column: str) -> list[Any]:
        return [row.get(column) for row in self.rows]


def batched(rows: Iterable[PlacedRow]) -> Iterator[list[PlacedRow]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += row_size(row)
        if size >= CHUNK_BYTES or len(chunk) >= CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def row_size(row: PlacedRow) -> int:
    size = 0
    for cell in row[2].values():
        size += 32 + len(cell) if type(cell) is str else cell_size(cell)
    return size


def cell_size(cell: Any) -> int:
    """Estimates the bytes that a cell takes in memory."""
    if isinstance(cell, list | dict) and cell:
        items = cell if isinstance(cell, list) else list(cell.values())
        return len(items) * cell_size(items[0])
    return 32 + len(cell) if isinstance(cell, str | bytes) else 32


def column_name(cell: Any) -> str:
    return "" if is_empty(cell) else to_text(cell).translate(_INVISIBLE).strip()


def check_width(columns: int, place: str) -> None:
    if columns > MAX_COLUMNS:
        raise GraftError(
            f"{place} has over {MAX_COLUMNS:,} columns, which is the limit. Export only those that are needed, "
            "and keep a vector's numbers in one cell."
        )


def check_distinct(columns: Sequence[str], place: str, fix: str = "") -> None:
    check_width(len(columns), place)
    seen = set()
    for column in columns:
        if column in seen:
            raise GraftError(f"{place}: two columns are called {column!r}. {fix or 'Rename or remove one of them.'}")
        seen.add(column)


@lru_cache(4 * MAX_COLUMNS)
def fold(name: str) -> str:
    """Removes the differences of case and spacing that a column's name may have in a header."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def match_column(name: str, columns: Sequence[str]) -> str | None:
    """Returns the column called `name`, or else the only one that differs from it just in case and spacing."""
    if name in columns:
        return name
    alike = [column for column in columns if fold(column) == fold(name)]
    return alike[0] if len(alike) == 1 else None

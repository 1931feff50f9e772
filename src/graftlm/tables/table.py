"""A table as it was read: its cells unchanged, and where each row came from."""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from graftlm.config.settings import Recognised
from graftlm.core.cells import is_empty, to_text
from graftlm.core.errors import DataError, GraftError, Remark, choices, nearest
from graftlm.core.messages import note
from graftlm.tables.recipe import Recipe

if TYPE_CHECKING:
    from graftlm.tables.io.table_file import TableFile as File

T = TypeVar("T")

CHUNK_ROWS, CHUNK_BYTES = 500, 4 * 2**20  # Larger chunks leave the processor's cache.
MAX_COLUMNS = 16_384  # A sheet holds no more either.
_HAS_HEADER = Remark("")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060"))

TableRow = dict[str, Any]  # Its cells by column. A key that it lacks counts as an empty cell.
NumberedRow = tuple[int, TableRow]  # A row after its line in the file, which is 0 if it has none.
PlacedRow = tuple[int, int, TableRow]  # The same, after the row's number in its file, from 1.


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
    rows: list[TableRow] = field(default_factory=list)
    lines: list[int] | None = None  # Each row's line in the file, or its row in the sheet.
    numbers: Sequence[int] | None = None  # In a part of a table: each row's number in the whole, from 1.
    folder: Path = field(default_factory=Path)  # Paths in cells are relative to it.
    notes: list[str] = field(default_factory=list)  # What was skipped or guessed, for the user.
    delimiter: str | None = None  # The separator of a CSV or TSV file.
    lists_are_text: bool = False  # Whether its format can hold a list only as text.
    file: "File | None" = None  # Where it was read from, if that is one file.
    layout: Any = None  # Whatever the format's reader leaves for its writer, so that a copy looks the same.
    no_header: Remark = _HAS_HEADER  # If the header looks like data: what to tell the user who misses a column.
    shards: list[Shard] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)  # The data's other splits.
    sides: dict[str, str] = field(default_factory=dict)  # As in `Recipe`.
    media: Any = None  # The `MediaFinder` of the files that its cells name.
    # If its rows are the items of lists: the file's own table, and what turns new columns into that one's.
    unrolled_from: "tuple[Table, Callable[[Any], Any]] | None" = None
    # The next four are set once its layout is known.
    recipe: Recipe = field(default_factory=Recipe)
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
        """Returns all rows in order, as tables that fit in memory. A small table is its own only chunk."""
        return map(self.with_placed, batched(self.read_again())) if self.read_again else iter([self])

    def placed_rows(self) -> Iterator[PlacedRow]:
        if self.read_again:
            return self.read_again()
        return zip(self.numbers or count(1), self.lines or [0] * len(self.rows), self.rows, strict=False)

    def recognises(self, what: Recognised) -> bool:
        return what not in self.recipe.as_is

    def sample(self) -> "Table":
        """Returns the rows that are in memory, as a small table."""
        return replace(self, total_rows=0, read_again=None)

    def with_placed(self, rows: Sequence[PlacedRow]) -> "Table":
        """Returns a small table of `rows`, which shares this one's columns and notes."""
        numbers, lines, cells = ([row[part] for row in rows] for part in range(3))
        return replace(self.sample(), rows=cells, lines=lines, numbers=numbers)  # type: ignore[arg-type]

    def part(self, indices: Sequence[int]) -> "Table":
        """Returns some of the rows, which messages still name by their places in this table."""
        part = self.with_placed([(self.number(index), self.line(index), self.rows[index]) for index in indices])
        return replace(part, notes=[], file=None, layout=None)

    def name_columns(self, labels: Iterable[Any]) -> None:
        self.columns = [column_name(label) or f"Unnamed: {position}" for position, label in enumerate(labels)]
        check_distinct(self.columns, self.name)

    def add_columns(self, names: Iterable[str]) -> None:
        self.columns[:] = dict.fromkeys([*self.columns, *names])

    def add_note(self, finding: str, fix: str = "", code: str = "") -> None:
        """Keeps a guess that was made while reading. Whoever opened the table shows it."""
        self.notes.append(Remark(f"{self.name}: {finding}", fix, code))

    def note_once(self, message: str) -> None:
        """Shows a guess that was made after reading, however many chunks make it."""
        if message not in self.notes:
            self.notes.append(message)
            note(message)

    def note_column(self, column: str, message: str) -> None:
        self.note_once(f"{self.name}, column {column!r}: {message}")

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
        """Puts a cell's place before `fault`, which is an error of ours or the words of a parser's ValueError."""
        place = f"{self.place(number, line)}, column {column!r}"
        if isinstance(fault, GraftError):
            return type(fault)(f"{place}: {fault.fault}", fault.fix, fault.code)
        return DataError(f"{place}: {fault}.")

    def header_error(self, fault: str, fix: str) -> DataError:
        """Returns an error about the columns. If the file seems to lack a header, that is the likelier cause."""
        if self.no_header:
            return DataError(f"{fault} {self.no_header.fault}", self.no_header.fix, "header")
        return DataError(fault, fix)

    def convert(self, converter: Callable[[Any], T], cell: Any, index: int, column: str) -> T:
        """Returns `converter(cell)`. If that raises ValueError, the error gets the cell's place."""
        try:
            return converter(cell)
        except ValueError as error:
            raise self.error(self.number(index), self.line(index), column, error) from None

    def find(self, name: str) -> str:
        """Returns the column `name` as the table's header has it."""
        if (column := match_column(name, self.columns)) is None:
            error = DataError if nearest(name, self.columns) else self.header_error
            raise error(f"{self.name} has no column {name!r}.", choices(name, self.columns))
        return column

    def present(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the table's own column for each of `names` that it has, with that name."""
        return {column: name for name in names if (column := match_column(name, self.columns))}

    def is_blank(self, index: int) -> bool:
        return all(map(is_empty, self.rows[index].values()))

    def cells(self, column: str) -> list[Any]:
        return [row.get(column) for row in self.rows]

    def first_cell(self, column: str) -> Any:
        return next((cell for row in self.rows if not is_empty(cell := row.get(column))), None)

    def filled(self, column: str) -> dict[int, Any]:
        """Returns the column's cells that are not empty, by their index."""
        return {index: cell for index, cell in enumerate(self.cells(column)) if not is_empty(cell)}


def spread(items: Sequence[T], least: int) -> Sequence[T]:
    """Returns items from all over the sequence: at least `least` of them, and fewer than twice as many."""
    return items[:: max(1, len(items) // least)]


def most(tests: Iterable[Any]) -> bool:
    """Whether more than half of the tests hold."""
    results = list(map(bool, tests))
    return 2 * sum(results) > len(results)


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


def key_of(fields: Iterable[Any], column: str) -> str:
    """Returns the key that was read as `column`, or else that name."""
    return column if column in fields else next((key for key in fields if column_name(key) == column), column)


def check_width(columns: int, place: str) -> None:
    if columns > MAX_COLUMNS:
        fix = "Export only those that are needed, and keep a vector's numbers in one cell."
        raise DataError(f"{place} has over {MAX_COLUMNS:,} columns, which is the limit.", fix)


def check_distinct(columns: Sequence[str], place: str, error: Callable[[str, str], DataError] = DataError) -> None:
    check_width(len(columns), place)
    for column, times in Counter(columns).items():
        if times > 1:
            raise error(f"{place}: two columns are called {column!r}.", "Rename or remove one of them.")


@lru_cache(4 * MAX_COLUMNS)
def fold(name: str) -> str:
    """Removes the differences of case and spacing that a column's name may have in a header."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def fold_words(name: str) -> str:
    """Also parts the words of a name in camel case."""
    return fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))


def match_column(name: str, columns: Sequence[str]) -> str | None:
    """Returns the column called `name`, or else the only one that differs from it just in case and spacing."""
    if name in columns:
        return name
    alike = [column for column in columns if fold(column) == fold(name)]
    return alike[0] if len(alike) == 1 else None

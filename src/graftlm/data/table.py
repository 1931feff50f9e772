"""A table as it was read: cells unchanged, and where each row came from."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from graftlm.core.cells import is_empty
from graftlm.core.console import note
from graftlm.core.errors import GraftError, choices


def fold(name: str) -> str:
    """A column name without the differences of case and spacing that a header may have."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def match_column(name: str, columns: Sequence[str]) -> str | None:
    """The column called `name`, or else the only one that differs from it just in case and spacing."""
    if name in columns:
        return name
    alike = [column for column in columns if fold(column) == fold(name)]
    return alike[0] if len(alike) == 1 else None


@dataclass
class Totals:
    """What a part of a large table cannot show of one of its columns."""

    filled: int = 0
    distinct: int = 0  # above a few thousand, an estimate
    lists: bool = True  # whether every filled cell is text that spells a list
    marks: set[str] = field(default_factory=set)  # the decimal marks that cells prove


@dataclass
class Table:
    name: str  # for messages: the file as the user named it, or "the data"
    columns: list[str]
    rows: list[dict[str, Any]]  # a row may lack keys, which counts as empty cells
    lines: list[int] | None = None  # each row's line in the file, or its row in the sheet
    folder: Path = field(default_factory=Path)  # that paths in cells are relative to
    delimiter: str | None = None  # of a CSV or TSV file
    notes: list[str] = field(default_factory=list)  # what the reader skipped or guessed, for the user
    numbers: list[int] | None = None  # of its rows in the table that they were taken from, counted from 1
    totals: dict[str, Totals] = field(default_factory=dict)  # if it is part of a large table
    flat: ClassVar[bool] = False  # whether its format can hold a list only as text

    def tell(self, message: str) -> None:
        """Notes a guess that was made after reading, once."""
        if message not in self.notes:
            self.notes.append(message)
            note(message)

    def number(self, index: int) -> int:
        """The row's, as messages count."""
        return self.numbers[index] if self.numbers else index + 1

    def where(self, index: int, column: str | None = None) -> str:
        """A place for messages, such as "shoes.csv, row 3 (line 4), column 'price'"."""
        line = f" (line {self.lines[index]})" if self.lines else ""
        return f"{self.name}, row {self.number(index)}{line}" + (f", column {column!r}" if column else "")

    def find(self, name: str) -> str:
        """The table's own spelling of the column `name`."""
        if (column := match_column(name, self.columns)) is None:
            raise GraftError(f"{self.name} has no column {name!r}. {choices(name, self.columns)}")
        return column

    def is_blank(self, index: int) -> bool:
        """Such a row is layout, and no example."""
        return all(map(is_empty, self.rows[index].values()))

    def part(self, indices: Sequence[int]) -> "Table":
        """Some of its rows, which messages still name by their places here."""
        rows, lines = [self.rows[i] for i in indices], self.lines and [self.lines[i] for i in indices]
        return replace(self, rows=rows, lines=lines, numbers=[self.number(i) for i in indices], notes=[])

    def cells(self, column: str) -> list[Any]:
        return [row.get(column) for row in self.rows]

"""The contract of a layout: how it is recognised, how it turns rows into examples, and how a text goes back in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Self

from graftlm.config.base import Settings
from graftlm.tables.table import PlacedRow, Table, fold, spread

JUDGED_CELLS = 500

# The file's column that a generated text belongs in, and a function from the text and its old cell to the new one.
Filling = tuple[str, Callable[[str, Any], Any]]


@dataclass(frozen=True)
class Wanted:
    """The columns that the user named."""

    target: str
    others: Sequence[str] = ()  # A layout does not take these apart.
    trains: bool = True  # Other commands take a column apart only to reach a named field.
    more_targets: Sequence[str] = ()

    @property
    def targets(self) -> list[str]:
        return [self.target, *self.more_targets]

    def is_target(self, column: str) -> bool:
        return fold(column) in map(fold, self.targets)

    def is_named(self, column: str) -> bool:
        return fold(column) in map(fold, self.others)

    def fields_of(self, column: str) -> list[str]:
        """Returns the rest of each name that starts with the column's and a dot."""
        names = (*self.targets, *self.others)
        return [name[len(column) + 1 :] for name in names if fold(name[: len(column) + 1]) == fold(f"{column}.")]


class Layout(Settings):
    """Its fields are what was recognised. A model stores them, so a new field needs a default.

    New tables and single rows may lack any of its columns.
    """

    @classmethod
    def recognise(cls, table: Table, wanted: Wanted) -> Self | None:
        """Judges the rows that `table` holds, which for a large one are a sample."""
        raise NotImplementedError

    def applies_to(self, table: Table) -> bool:
        return True

    def rows(self, table: Table, shaped: Table) -> Iterator[PlacedRow]:
        """Yields the new rows, each with the number of the row that its text belongs in. It runs once for each pass.

        `shaped` starts with the columns of `table`, and gains the rows' new keys. This may add to its other fields.
        A new table gets the columns that training made, even if none of its rows fills them.
        """
        raise NotImplementedError

    def describe(self, table: Table, shaped: Table) -> str:
        """Says what was done, for a note."""
        raise NotImplementedError

    def filling(self, column: str, is_plain_text: bool) -> Filling | None:
        """Says how a text for `column` goes back into the file, unless it simply is that column's cell."""
        return None


def in_turn(steps: Sequence[Callable[[Any], Any]]) -> Callable[[Any], Any] | None:
    """Joins the changes to one cell into one. Without any, the cell has no new value."""
    return partial(reduce, lambda cell, step: step(cell), steps) if steps else None


def filled_cells(table: Table, column: str) -> Sequence[Any]:
    """Returns some of the column's cells that are not empty, from all over the table."""
    return spread(list(table.filled(column).values()), JUDGED_CELLS)


def field_name(parent: str, key: str, taken: Iterable[str]) -> str:
    """A new column has its short name unless another column has that."""
    return f"{parent}.{key}" if fold(key) in map(fold, taken) else key


def listed(names: Iterable[str]) -> str:
    names = list(map(repr, names))
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")

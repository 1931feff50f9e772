"""A first pass over a large table, for a small one that stands for it when columns are told apart."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from graftlm.config.training import Reading
from graftlm.core.cells import is_empty
from graftlm.core.console import note
from graftlm.core.views import SAMPLE
from graftlm.data.numbers import decimal_mark
from graftlm.data.readers.files import find_table
from graftlm.data.readers.objects import check_spellings
from graftlm.data.readers.pieces import Pieces, ways_to_stream
from graftlm.data.schema import MAX_LABELS, is_word
from graftlm.data.table import Table
from graftlm.errors import GraftError

LARGE_BYTES = 128 * 2**20  # of cells; a table with fewer, and with at most `SAMPLE` rows, is held in memory
SAMPLE_BYTES = 16 * 2**20
GROWTH = 30  # of a file's size, as Python's objects
SHORT = 100  # characters: a longer cell is no label


@dataclass(frozen=True)
class LargeTable:
    sample: Table
    read: Pieces
    length: int

    def pieces(self) -> Iterator[Table]:
        """What is guessed of them is told once."""
        return (replace(piece, columns=self.sample.columns, notes=self.sample.notes) for piece in self.read())


def survey(data: Any, reading: Reading, expect: Sequence[str]) -> LargeTable | None:
    """None if the table should be read whole: it is small, or has a layout that only that reader copes with."""
    ways, fault = [], None
    try:
        ways = ways_to_stream(data, reading, expect)
    except GraftError as error:
        fault = error
    for way in ways:
        try:
            return _survey(way)
        except GraftError as error:
            fault = error
    if fault and isinstance(data, str | Path):
        size = find_table(Path(data)).stat().st_size
        if GROWTH * size > psutil.virtual_memory().available:
            raise fault
    return None


def _size(cell: Any) -> int:
    if isinstance(cell, list | dict) and cell:
        items = cell if isinstance(cell, list) else list(cell.values())
        return len(items) * _size(items[0])
    return 32 + len(cell) if isinstance(cell, str | bytes) else 32


@dataclass
class _Column:
    """Finds the few rows that a random sample would miss, and that decide a column's kind."""

    values: set[Any] = field(default_factory=set)
    marks: set[str | None] = field(default_factory=lambda: {None})
    filled: bool = False
    has_word: bool = False

    def is_news(self, cell: Any) -> bool:
        if (self.has_word and len(self.values) > MAX_LABELS) or is_empty(cell):
            return False
        news, self.filled = not self.filled, True
        if not isinstance(cell, str | int | float):
            return news
        if len(self.values) <= MAX_LABELS and (key := hash(cell)) not in self.values:
            self.values.add(key)
            news = news or len(str(cell)) <= SHORT or len(self.values) < 10
        if isinstance(cell, str) and not self.has_word and not (cell.isdecimal() and cell[0] != "0"):
            self.has_word, mark = is_word(cell.strip()), decimal_mark([cell])
            news = news or self.has_word or mark not in self.marks
            self.marks.add(mark)
        return news


def _survey(read: Pieces) -> LargeTable | None:
    chance, columns, notes = random.Random(0), dict[str, _Column](), dict[str, None]()
    kept: list[tuple[float, int, int, dict[str, Any]]] = []  # each row after its lot, its number and its line
    share, length, size, first = 1.0, 0, 0, None
    for piece in read():
        first, length = first or piece, length + len(piece.rows)
        size += len(piece.rows) * sum(_size(cell) for row in piece.rows[:20] for cell in row.values()) // 20
        notes |= dict.fromkeys(piece.notes)
        columns |= {name: _Column() for name in piece.columns if name not in columns}
        for index, row in enumerate(piece.rows):
            lot = -1.0 if sum(columns[name].is_news(cell) for name, cell in row.items()) else chance.random()
            if lot < share:
                kept.append((lot, piece.number(index), piece.lines[index] if piece.lines else 0, row))
        share = min(1.0, SAMPLE / max(1, length), SAMPLE_BYTES / max(1, size))
        kept = [own for own in kept if own[0] < share]
    if first is None or (length <= SAMPLE and size <= LARGE_BYTES):
        return None
    _, numbers, lines, rows = map(list, zip(*kept, strict=True)) if kept else ([], [], [], [])
    sample = replace(first, columns=list(columns), rows=rows, lines=first.lines and lines, numbers=numbers)
    check_spellings(sample)
    sample.notes = []
    for message in notes:
        sample.tell(message)
    note(f"{sample.name} has {length:,} rows, so it is read in pieces and kept on the disk.")
    return LargeTable(sample, read, length)

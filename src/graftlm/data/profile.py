"""A first pass over a large table, for a small one that stands for it when columns are told apart."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from graftlm.config.training import Reading
from graftlm.core.cells import is_empty, listed_texts
from graftlm.core.console import note
from graftlm.core.errors import GraftError
from graftlm.core.views import SAMPLE
from graftlm.data.numbers import decimal_mark
from graftlm.data.readers.files import find_table
from graftlm.data.readers.objects import check_spellings
from graftlm.data.readers.pieces import Pieces, ways_to_stream
from graftlm.data.schema import MAX_LABELS, is_short, is_word
from graftlm.data.table import Table, Totals, match_column

LARGE_BYTES = 128 * 2**20  # of cells; a table with fewer, and with at most `SAMPLE` rows, is held in memory
SAMPLE_BYTES = 16 * 2**20
GROWTH = 30  # of a file's size, as Python's objects
LIGHT_BYTES = 1000  # of a cell that is kept beside the one that its row was kept for
MAX_HASHES = 4096


@dataclass(frozen=True)
class LargeTable:
    sample: Table
    read: Pieces
    length: int

    def pieces(self) -> Iterator[Table]:
        """What is guessed of them is told once."""
        return (
            replace(piece, columns=self.sample.columns, notes=self.sample.notes, totals=self.sample.totals)
            for piece in self.read()
        )


def profile(data: Any, reading: Reading, expect: Sequence[str]) -> LargeTable | None:
    """None if the table should be read whole: it is small, or has a layout that only that reader copes with.

    `expect` starts with the target.
    """
    ways, fault = [], None
    try:
        ways = ways_to_stream(data, reading, expect)
    except GraftError as error:
        fault = error
    for way in ways:
        try:
            return _profile(way, next(iter(expect), ""))
        except GraftError as error:
            fault = error
    if fault and isinstance(data, str | Path):
        size = find_table(Path(data)).stat().st_size
        if GROWTH * size > psutil.virtual_memory().available:
            raise GraftError(
                f"{fault} If the file is sound, save it as UTF-8 CSV, JSON Lines or Parquet: it is too large to be "
                "read whole, as other layouts must be."
            ) from fault
    return None


def _size(cell: Any) -> int:
    if isinstance(cell, list | dict) and cell:
        items = cell if isinstance(cell, list) else list(cell.values())
        return len(items) * _size(items[0])
    return 32 + len(cell) if isinstance(cell, str | bytes) else 32


class _Column:
    """Counts a column's cells, and finds the few that a random sample would miss but that decide its kind."""

    def __init__(self) -> None:
        self.totals, self.met = Totals(), set[Any]()
        self.hashes, self.one_in = set[int](), 1  # those of the distinct cells that this divides

    def is_news(self, cell: Any, has_target: bool) -> bool:
        if is_empty(cell):
            return self._first("empty")
        totals = self.totals
        totals.filled += 1
        totals.lists = totals.lists and isinstance(cell, str) and listed_texts(cell) is not None
        news = self._first((type(cell), has_target))
        if not isinstance(cell, str | int | float):
            return news
        text = str(cell).strip()
        if self._count(text) and totals.distinct <= MAX_LABELS + 1 and "long" not in self.met:
            news |= is_short(text) or self._first("long")
        if isinstance(cell, str) and not (text.isdecimal() and text[0] != "0"):
            news |= "word" not in self.met and is_word(text) and self._first("word")
            if text[-1].isdigit() and (mark := decimal_mark([text])):
                totals.marks.add(mark)
                news |= self._first(mark)
        return news

    def _first(self, sort: Any) -> bool:
        new = sort not in self.met
        self.met.add(sort)
        return new

    def _count(self, text: str) -> bool:
        """Whether it is known to be a new value."""
        key = int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
        if key % self.one_in or key in self.hashes:
            return False
        self.hashes.add(key)
        if len(self.hashes) > MAX_HASHES:
            self.one_in *= 2
            self.hashes = {own for own in self.hashes if not own % self.one_in}
        self.totals.distinct = len(self.hashes) * self.one_in
        return True


class _Kept(NamedTuple):
    lot: float  # it is in the random sample while this is below the sample's share
    number: int
    line: int
    row: dict[str, Any]
    news: list[str]  # the columns that it stays for in any case

    def lightened(self) -> "_Kept":
        """Without pictures and the like that tell nothing new."""
        row = {name: cell for name, cell in self.row.items() if name in self.news or _size(cell) <= LIGHT_BYTES}
        return self._replace(lot=-1.0, row=row)


def _profile(read: Pieces, target: str) -> LargeTable | None:
    rng, columns, notes, kept = random.Random(0), dict[str, _Column](), dict[str, None](), list[_Kept]()
    share, length, size, first = 1.0, 0, 0, None
    for piece in read():
        first, length, some = first or replace(piece, rows=[]), length + len(piece.rows), piece.rows[:20]
        size += len(piece.rows) * sum(_size(cell) for row in some for cell in row.values()) // max(1, len(some))
        notes |= dict.fromkeys(piece.notes)
        columns |= {name: _Column() for name in piece.columns if name not in columns}
        target = match_column(target, list(columns)) or target
        for index, row in enumerate(piece.rows):
            lot, has_target = rng.random(), not is_empty(row.get(target))
            news = [name for name, cell in row.items() if columns[name].is_news(cell, has_target)]
            if news or lot < share:
                line = piece.lines[index] if piece.lines else 0
                kept.append(_Kept(lot, piece.number(index), line, row, news and [*news, target]))
        share = min(1.0, SAMPLE / max(1, length), SAMPLE_BYTES / max(1, size))
        kept = [own if own.lot < share else own.lightened() for own in kept if own.news or own.lot < share]
    if first is None or not kept or (length <= SAMPLE and size <= LARGE_BYTES):
        return None
    sample = replace(first, columns=list(columns), rows=[own.row for own in kept], notes=[])
    sample.numbers, sample.lines = (
        [own.number for own in kept],
        None if first.lines is None else [own.line for own in kept],
    )
    sample.totals = {name: own.totals for name, own in columns.items()}
    check_spellings(sample)
    for message in notes:
        sample.tell(message)
    note(f"{sample.name} has {length:,} rows, so it is read in pieces and kept on the disk.")
    return LargeTable(sample, read, length)

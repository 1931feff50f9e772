"""The first pass over a table that may be large. It keeps a sample, from which the columns' kinds can be told."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from graftlm.core.cells import is_empty, listed_texts
from graftlm.core.views import SAMPLE
from graftlm.data.numbers import mark_clue
from graftlm.data.schema import MAX_LABELS, is_short, is_word
from graftlm.data.table import NumberedRow, Table, Totals, batched, cell_size, match_column, row_size

LARGE_BYTES = 128 * 2**20  # A table is large if its cells take more, or if it has more than `SAMPLE` rows.
SAMPLE_BYTES = 16 * 2**20
LIGHT_BYTES = 1000  # A row that is kept for one rare cell keeps its other cells only up to this size.
MAX_HASHES = 4096


def profile(
    table: Table, rows: Iterator[NumberedRow], read_again: Callable[[], Iterator[NumberedRow]], expect: Sequence[str]
) -> Table:
    """Returns `table` with all of `rows` if they are few, and otherwise as a large table with a sample of them."""
    first_rows, size = [], 0
    for row in rows:
        first_rows.append(row)
        size += row_size(row)
        if len(first_rows) > SAMPLE or size > LARGE_BYTES:
            large = _sample(table, chain(first_rows, rows), expect[0] if expect else "")
            large.notes.append(f"{table.name} has {large.length:,} rows, so it is read in pieces and kept on the disk.")
            return replace(large, read_again=read_again)
    return table.with_rows(first_rows)


class _Column:
    """Counts a column's cells, and finds the few that a random sample would miss but that decide its kind."""

    def __init__(self) -> None:
        self.totals, self.traits = Totals(), set[Any]()
        self.hashes, self.one_in = set[int](), 1  # Only the hashes that `one_in` divides are kept.

    def add(self, cell: Any, has_target: bool) -> bool:
        """Counts a cell, and returns whether it is the first of its sort."""
        if is_empty(cell):
            return self._is_first("empty")
        totals = self.totals
        totals.filled += 1
        is_rare = self._is_first((type(cell), has_target))
        if not isinstance(cell, str | int | float):
            return is_rare
        text = str(cell).strip()
        if self._is_new_value(text) and totals.distinct <= MAX_LABELS + 1 and "long" not in self.traits:
            is_rare |= is_short(text) or self._is_first("long")
        if isinstance(cell, str) and not (text.isdecimal() and text[0] != "0"):
            is_rare |= "word" not in self.traits and is_word(text) and self._is_first("word")
            if text[-1].isdigit() and (clue := mark_clue(text)):
                totals.marks.add(clue)
                is_rare |= self._is_first(clue)
            elif totals.lists == totals.filled - 1 and (items := listed_texts(text)) is not None:
                totals.lists += 1
                totals.list_items += len(items)
        return is_rare

    def _is_first(self, trait: Any) -> bool:
        is_first = trait not in self.traits
        self.traits.add(trait)
        return is_first

    def _is_new_value(self, text: str) -> bool:
        """Estimates the number of distinct values, and returns whether `text` is known to be a new one."""
        key = int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
        if key % self.one_in or key in self.hashes:
            return False
        self.hashes.add(key)
        if len(self.hashes) > MAX_HASHES:
            self.one_in *= 2
            self.hashes = {kept for kept in self.hashes if not kept % self.one_in}
        self.totals.distinct = len(self.hashes) * self.one_in
        return True


class _Kept(NamedTuple):
    draw: float  # The row is in the random sample while this is below the sample's share of the table.
    number: int
    row: NumberedRow
    rare: list[str]  # If it has rare cells, it stays in any case, with these columns.

    def lightened(self) -> "_Kept":
        line, cells = self.row
        light = {name: cell for name, cell in cells.items() if name in self.rare or cell_size(cell) <= LIGHT_BYTES}
        return self._replace(draw=-1.0, row=(line, light))


def _sample(table: Table, rows: Iterable[NumberedRow], target: str) -> Table:
    rng, columns, kept = random.Random(0), defaultdict[str, _Column](_Column), list[_Kept]()
    share, length, size = 1.0, 0, 0
    for chunk in batched(rows):
        target = match_column(target, table.columns) or target
        for number, (line, cells) in enumerate(chunk, length + 1):
            draw, has_target = rng.random(), not is_empty(cells.get(target))
            rare = [name for name, cell in cells.items() if columns[name].add(cell, has_target)]
            if rare or draw < share:
                kept.append(_Kept(draw, number, (line, cells), rare and [*rare, target]))
        length += len(chunk)
        size += sum(map(row_size, chunk))
        share = min(1.0, SAMPLE / length, SAMPLE_BYTES / max(1, size))
        kept = [item if item.draw < share else item.lightened() for item in kept if item.rare or item.draw < share]
    sample = table.with_rows([item.row for item in kept], [item.number for item in kept])
    return replace(sample, totals={name: columns[name].totals for name in table.columns}, total_rows=length)

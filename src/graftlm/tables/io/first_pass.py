"""The first pass over a table that may be large. It keeps a sample, from which the columns' kinds can be told."""

import random
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any, NamedTuple

from graftlm.core.cells import is_empty, listed_texts
from graftlm.core.views import SAMPLE
from graftlm.tables.table import PlacedRow, Table, Totals, batched, cell_size, match_column, row_size
from graftlm.tables.values.numbers import SHAPE_CHARACTERS, is_word, mark_clue, shapes_of
from graftlm.tables.values.texts import MAX_LABELS, is_short

LARGE_BYTES = 128 * 2**20  # A table is large if its cells take more, or if it has more than `SAMPLE` rows.
SAMPLE_BYTES = 16 * 2**20
LIGHT_BYTES = 1000  # A row that is kept for one rare cell keeps its other cells only up to this size.
MAX_HASHES = 4096
MAX_WORD_SHAPES = 1000  # A column with more is not one of numbers or dates, so its shapes no longer matter.


def first_pass(
    table: Table, rows: Iterator[PlacedRow], read_again: Callable[[], Iterator[PlacedRow]], expect: Sequence[str]
) -> Table:
    """Returns `table` with all of `rows` if they are few, and otherwise as a large table with a sample of them."""
    first_rows, size = [], 0
    for row in rows:
        first_rows.append(row)
        size += row_size(row)
        if len(first_rows) > SAMPLE or size > LARGE_BYTES:
            return replace(_sample(table, chain(first_rows, rows), expect[0] if expect else ""), read_again=read_again)
    return table.with_placed(first_rows)


class _Census:
    """Counts a column's cells, and finds the few that a random sample would miss but that decide its kind."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.traits = set[Any]()
        self.hashes, self.one_in = set[int](), 1  # Only the hashes that `one_in` divides are kept.
        self.values = set[str]()
        self.word_shapes = 0

    def add(self, cells: Sequence[Any], has_target: Sequence[bool]) -> set[int]:
        """Counts a chunk's cells, and returns the places of those that are the first of their sort."""
        texts = [cell.strip() if type(cell) is str else _scalar_text(cell) for cell in cells]
        sorts = dict(zip(zip(map(type, cells), map("".__eq__, texts), has_target, strict=True), count()))
        rare = {place for sort, place in sorts.items() if self._is_first(sort)}
        self.totals.filled += len(texts) - texts.count("")
        places = {text: place for place, text in enumerate(texts) if text}
        self._count_distinct(places)
        self._count_lists(texts)
        return rare | {places[text] for text in chain(self._new_values(places), self._new_shapes(list(places)))}

    def _is_first(self, trait: Any) -> bool:
        is_first = trait not in self.traits
        self.traits.add(trait)
        return is_first

    def _count_distinct(self, texts: Iterable[str]) -> None:
        hashes = [zlib.crc32(text.encode("utf-8", "replace")) for text in texts]
        self.hashes.update([key for key in hashes if not key % self.one_in])
        while len(self.hashes) > MAX_HASHES:
            self.one_in *= 2
            self.hashes = {kept for kept in self.hashes if not kept % self.one_in}
        self.totals.distinct = len(self.hashes) * self.one_in

    def _count_lists(self, texts: Iterable[str | None]) -> None:
        for text in texts if "no list" not in self.traits else ():
            if text and (items := listed_texts(text)) is not None:
                self.totals.lists += 1
                self.totals.list_items += len(items)
            elif text != "":
                self.traits.add("no list")
                return

    def _new_values(self, texts: Iterable[str]) -> Iterator[str]:
        """Yields each value for as long as the column may be one of labels, or constant."""
        for text in texts:
            if len(self.values) > (1 if "long" in self.traits else MAX_LABELS):
                return
            if text not in self.values:
                self.values.add(text)
                if not is_short(text):
                    self.traits.add("long")
                yield text

    def _new_shapes(self, texts: list[str]) -> Iterator[str]:
        """Yields a cell for each pattern of digits and other characters."""
        if self.word_shapes > MAX_WORD_SHAPES:
            return
        for shape, text in shapes_of(texts).items():
            if self._is_first(("shape", shape)):
                self.word_shapes += (word := is_word(text))
                self.totals.marks |= {clue} if (clue := mark_clue(text)) else set()
                if not word or len(text) <= SHAPE_CHARACTERS or self._is_first("long word"):
                    yield text


def _scalar_text(cell: Any) -> str | None:
    """Returns "" for an empty cell, and None for one that is neither text nor a number."""
    return "" if is_empty(cell) else str(cell).strip() if isinstance(cell, str | int | float) else None


class _Kept(NamedTuple):
    draw: float  # The row is in the random sample while this is below the sample's share of the table.
    row: PlacedRow
    rare: list[str]  # If it has rare cells, it stays in any case, with these columns.

    def lightened(self) -> "_Kept":
        number, line, cells = self.row
        light = {name: cell for name, cell in cells.items() if name in self.rare or cell_size(cell) <= LIGHT_BYTES}
        return self._replace(draw=-1.0, row=(number, line, light))


def _sample(table: Table, rows: Iterable[PlacedRow], target: str) -> Table:
    rng = random.Random(0)
    columns = defaultdict[str, _Census](_Census)
    kept = list[_Kept]()
    share = 1.0
    length = 0
    size = 0
    thinned_at = 1.0
    for chunk in batched(rows):
        target = match_column(target, table.columns) or target
        rare = defaultdict[int, list[str]](list)
        cells = [row[2] for row in chunk]
        has_target = [not is_empty(row.get(target)) for row in cells]
        for name in table.columns:
            for place in columns[name].add([row.get(name) for row in cells], has_target):
                rare[place].append(name)
        for place, row in enumerate(chunk):
            if (draw := rng.random()) < share or place in rare:
                kept.append(_Kept(draw, row, [*rare[place], target] if place in rare else []))
        length += len(chunk)
        size += sum(map(row_size, some := chunk[:: 1 + len(chunk) // 100])) * len(chunk) // len(some)
        share = min(1.0, SAMPLE / length, SAMPLE_BYTES / max(1, size))
        if share < 0.8 * thinned_at:
            kept = _thinned(kept, share)
            thinned_at = share
    sample = table.with_placed([item.row for item in _thinned(kept, share)])
    return replace(sample, totals={name: columns[name].totals for name in table.columns}, total_rows=length)


def _thinned(kept: list[_Kept], share: float) -> list[_Kept]:
    return [item if item.draw < share else item.lightened() for item in kept if item.rare or item.draw < share]

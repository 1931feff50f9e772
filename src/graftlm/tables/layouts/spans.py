"""Rows that each name a part of a longer recording, by its start and its end or duration."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from graftlm.core.cells import Origin, TimeSpan, is_empty
from graftlm.media.kinds import guess_kind
from graftlm.media.sounds import parse_sound, seconds_of
from graftlm.tables.io.media_finder import located_cells
from graftlm.tables.layouts.base import Layout, Wanted, filled_cells
from graftlm.tables.table import PlacedRow, Table, TableRow, fold, match_column, spread

JUDGED_ROWS = 10
_UNIT = r"( ?(time|s|sec|secs|seconds|ms))*"
_START = re.compile(rf"(.*[. ])?(offset|start|begin|onset){_UNIT}")
_END = re.compile(rf"(.*[. ])?(end|stop){_UNIT}")
_DURATION = re.compile(rf"(.*[. ])?(duration|dur|length){_UNIT}")


class Spans(Layout):
    recording: str
    start: str
    end: str
    is_duration: bool

    @classmethod
    def recognise(cls, table: Table, wanted: Wanted) -> Self | None:
        start, end, duration = (
            next((name for name in table.columns if pattern.fullmatch(fold(name)) and _are_times(table, name)), None)
            for pattern in (_START, _END, _DURATION)
        )
        if not start or not (last := end or duration):
            return None
        some = spread(list(table.filled(start)), JUDGED_ROWS)
        for column in table.columns:
            if column in (start, end, duration) or wanted.is_target(column):
                continue
            cells = located_cells(table, column, some)
            guess = guess_kind([cell for cell in cells if not is_empty(cell)], table.folder, column)
            if guess and guess[0] == "audio":
                found = cls(recording=column, start=start, end=last, is_duration=not end)
                spans = (found._span(table.rows[at] | {column: cell}) for at, cell in zip(some, cells, strict=True))
                # Clips that are already cut often keep their times in the original, which then do not fit them.
                return found if found._repeats_files(table) or all(_fits(span, table) for span in spans) else None
        return None

    def applies_to(self, table: Table) -> bool:
        return bool(table.present([self.recording]) and table.present([self.start, self.end]))

    def rows(self, table: Table, shaped: Table) -> Iterator[PlacedRow]:
        names = {key: match_column(getattr(self, key), table.columns) or "" for key in ("recording", "start", "end")}
        here = self.replace(**names)
        shaped.set_aside |= dict.fromkeys((here.start, here.end), f"it says which part of {self.recording!r} is meant")
        for number, line, row in table.placed_rows():
            yield number, line, row if is_empty(row.get(here.recording)) else row | {here.recording: here._span(row)}

    def describe(self, table: Table, shaped: Table) -> str:
        return f"each row is the part of {self.recording!r} that {self.start!r} and {self.end!r} name"

    def _span(self, row: TableRow) -> TimeSpan:
        start, end = (0.001 if fold(name).endswith("ms") else 1.0 for name in (self.start, self.end))
        return TimeSpan(row.get(self.recording), row.get(self.start), row.get(self.end), self.is_duration, (start, end))

    def _repeats_files(self, table: Table) -> bool:
        starts = defaultdict(set)
        for row in table.rows:
            if isinstance(name := row.get(self.recording), str) and name.strip():
                starts[name].add(str(row.get(self.start)))
        return any(len(times) > 1 for times in starts.values())


def _are_times(table: Table, column: str) -> bool:
    cells = filled_cells(table, column)
    times = 0
    for cell in cells:
        with suppress(ValueError):
            times += seconds_of(cell) >= 0
    return 2 * times > len(cells)


def _fits(span: TimeSpan, table: Table) -> bool:
    with suppress(ValueError):
        return bool(parse_sound(span, Origin(table.folder, table.media.download)))
    return False

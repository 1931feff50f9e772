"""Finds the header and the rows in a grid of cells, for CSV files and sheets alike."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice, takewhile
from math import inf
from typing import Any, NamedTuple

from graftlm.core.cells import is_empty, to_text
from graftlm.core.errors import Remark
from graftlm.core.messages import shorten
from graftlm.tables.io.headings import SURE, count_usual_names, evidence
from graftlm.tables.io.table_file import ReadRequest
from graftlm.tables.table import NumberedRow, Table, check_distinct, column_name, fold, most

MAX_TITLE_ROWS = 30
MAX_HEADINGS = 5  # So many lines of labels, keys, units or advice may follow the first line of names.
ROWS_TO_FIT = 50  # A header is judged by this many of the rows below it.
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt|totaal|totale|合计|合計|итого):?")
# No one names a column with a number, a file's name or a sentence.
_DATA = re.compile(r"[-+]?[\d.,]+|.*\.(?i:jpe?g|png|webp|wav|flac|mp3|ogg)|(\S+\s+){2,}\S*[.!?]|.{81,}", re.DOTALL)
_DATE = re.compile(r"\d[-./]\d\d?[-./]\d")
_IN_TITLE = re.compile(rf"\w=\w|:\Z|{_DATE.pattern}")  # A setting, its label, or a date.


class GridRow(NamedTuple):
    """The cells of one line of the grid, which may be a title, the header or a row."""

    line: int  # It is 0 in a header that the user gave.
    cells: list[Any]

    @property
    def blank(self) -> bool:
        return all(map(is_empty, self.cells))

    @property
    def filled(self) -> list[int]:
        return [position for position, cell in enumerate(self.cells) if not is_empty(cell)]

    @property
    def names(self) -> list[str]:
        return list(map(column_name, self.cells))


class Header(GridRow):
    """The heading line that names the columns. Its cells are as typed, and other heading lines complete its names."""

    names: list[str] = []
    end: int  # The last heading line. The rows start below it.
    headings: list[list[Any]]  # The cells of each heading line, which may come again further down.
    is_certain = False  # Whether it has a name that the caller expects.

    @classmethod
    def of(cls, record: GridRow, end: int = 0, others: Sequence[GridRow] = (), expect: Sequence[str] = ()) -> "Header":
        header = cls(*record)
        header.names = record.names
        header.end = end or record.line
        header.headings = [each.cells for each in (record, *others)]
        for other in others:
            counts = Counter(header.names)
            group = ""
            for position, (name, theirs) in enumerate(zip(header.names, other.names, strict=False)):
                group = theirs or group  # A group's name stands over its first column only.
                if not name or counts[name] > 1:
                    header.names[position] = f"{group} {name}".strip() if name else theirs
        header.is_certain = count_expected(header, expect) > 0
        return header


def count_expected(record: GridRow, expect: Sequence[str]) -> int:
    return len({fold(name) for name in expect} & set(map(fold, record.names)))


def choose_header(grid: Iterable[GridRow], request: ReadRequest) -> Header | None:
    """Returns the file's own header, or else the names that the user or the model has for a file without one."""
    several = "headings" not in request.reading.as_is
    if not (request.reading.header or request.headers):
        return find_header(grid, request.expect, several)
    records = list(islice(grid, MAX_TITLE_ROWS + ROWS_TO_FIT))
    if not (filled := [record for record in records if not record.blank]):
        return None
    if names := request.reading.header:
        is_typed = count_expected(filled[0], names) == len(names)
        return Header.of(GridRow(filled[0].line if is_typed else 0, names))
    own = find_header(records, [*request.expect, *request.headers[0]], several)
    if own and own.is_certain:
        return own
    fitting = (names for names in request.headers if len(names) in (1, len(filled[0].cells)))
    return next((Header.of(GridRow(0, names)) for names in fitting), own)


def find_header(grid: Iterable[GridRow], expect: Sequence[str], several: bool = True) -> Header | None:
    """Returns the record with the most expected names, or else goes by shape. It is None if all records are blank.

    With `several`, the lines next to it may be headings too.
    """
    records = list[GridRow]()
    candidates = list[int]()
    for index, record in enumerate(grid):
        records.append(record)
        if len(candidates) <= MAX_TITLE_ROWS and not record.blank:
            candidates.append(index)
        elif len(candidates) > MAX_TITLE_ROWS and index >= candidates[-1] + ROWS_TO_FIT:
            break
    if not candidates:
        return None
    best = None
    best_score = (0, 0)
    widest = 0
    has_names = False
    for index in candidates:
        matches = count_expected(records[index], expect)
        width = len(records[index].filled)
        # A cell may happen to equal a column's name, so a match counts only where a header could stand.
        plausible = width > widest or widest == 1 or records[index - 1].blank or matches > 1 or not has_names
        if matches and plausible and (matches, width) > best_score:
            best = index
            best_score = (matches, width)
        widest = max(widest, width)
        has_names = has_names or not any(map(_IN_TITLE.search, records[index].names))
    if not several:
        return Header.of(records[_header_by_shape(records, candidates) if best is None else best], expect=expect)
    first = _header_by_shape(records, candidates[_count_titles(records, candidates) :]) if best is None else best
    last = first + _count_headings(records, first, expect)

    def header_at(index: int) -> Header:
        above = [record for record in records[:index][-1:] if len(record.filled) > 1]
        return Header.of(records[index], records[last].line, [*records[index + 1 : last + 1], *above], expect)

    def merit(header: Header) -> tuple[float, ...]:
        names = set(header.names) - {""}
        # Of two lines that complete each other, the lower one names the columns, and the upper one their groups.
        tie = inf if header.names == GridRow(*header).names else header.line
        return count_expected(header, expect), len(names), len(names & set(expect)), tie

    return max(map(header_at, range(first, last + 1)), key=merit)


def _rows_below(records: Sequence[GridRow], index: int) -> list[list[Any]]:
    return [record.cells for record in records[index + 1 : index + ROWS_TO_FIT] if not record.blank]


def _count_titles(records: Sequence[GridRow], candidates: list[int]) -> int:
    """Lines are titles or groups' names if a line follows them that names more columns and is plainly no row."""
    widest = records[candidates[0]]
    for count, index in enumerate(candidates[1:], 1):
        record = records[index]
        # The header over pandas' index is narrower than its rows too, but only by the first cell.
        width = len(record.filled) - (0 not in records[candidates[0]].filled)
        named = len({name for name in widest.names if name and not _DATE.search(name)})
        if named < width and _could_be_names(record) and _most_rows_fit(records, index):
            rows = _rows_below(records, index + _count_headings(records, index, ()))
            # A full line may be a header that repeats a name or holds a date, so it takes more to pass over one.
            if _weighed(evidence(record.cells, [], rows), record, widest) >= (
                1 if len(widest.filled) < width else SURE
            ):
                return count
        widest = max(widest, record, key=lambda each: len(each.filled))
    return 0


def _weighed(found: float, record: GridRow, above: GridRow) -> float:
    """Adds to the evidence for a line of names how much more it reads like one than the line above does.

    Columns of short or missing texts give little evidence, and a short first text gives as much as a name.
    """
    is_dated = any(map(_DATE.search, above.names))
    return found and found + count_usual_names(record.cells) - count_usual_names(above.cells) + is_dated


def _count_headings(records: Sequence[GridRow], index: int, expect: Sequence[str]) -> int:
    """Counts the lines right below a line of names that are headings too: labels, keys, units, or a group's parts."""
    above = records[index]

    def is_heading(record: GridRow, rows: list[list[Any]]) -> bool:
        if not (found := evidence(record.cells, above.cells, rows)):
            return False
        # It names what the line above leaves unnamed, as below a group's name. Only an index lacks a name otherwise.
        completes = bool(set(record.filled) - {0, *above.filled}) and _could_be_names(record)
        gaps = len(set(above.filled) - set(record.filled))  # A row has them more often than a heading does.
        is_likelier = _weighed(found, record, above) >= 1 and not count_expected(above, expect)
        is_part = completes and (gaps >= len(above.filled) / 2 or is_likelier)
        return is_part or found + 2 * count_expected(record, expect) - gaps >= SURE

    lines = list(takewhile(lambda record: not record.blank, records[index + 1 : index + 1 + MAX_HEADINGS]))
    for count in range(len(lines) if len(above.cells) > 1 else 0, 0, -1):
        rows = _rows_below(records, index + count)
        if all(is_heading(record, rows) for record in reversed(lines[:count])):
            return count
    return 0


def _header_by_shape(records: Sequence[GridRow], candidates: list[int]) -> int:
    """Titles are lone cells, or narrow rows that a blank row sets apart. In doubt, the first row is the header."""
    widest = 0
    for index in candidates:
        filled = records[index].filled
        wider = widest and len(filled) > widest and (widest == 1 or records[index - 1].blank)
        if wider and _could_be_names(records[index]) and _most_rows_fit(records, index):
            return index
        if widest == 1 and len(filled) > 1 and not any(record.blank for record in records[index + 1 : index + 5]):
            break
        widest = max(widest, len(filled))
        if filled == [1] and index + 1 < len(records) and 0 in records[index + 1].filled:
            break  # This is pandas' unnamed index beside a single column.
    return candidates[0]


def _could_be_names(record: GridRow) -> bool:
    cells = [record.cells[position] for position in record.filled]
    are_names = most(isinstance(cell, str) and len(cell) <= 80 and re.search(r"[^\W\d]", cell) for cell in cells)
    # "Light, warm" under a lone name is a sentence that was split at its comma.
    return are_names and not all(isinstance(cell, str) and cell.startswith(" ") for cell in cells[1:])


def _most_rows_fit(records: Sequence[GridRow], index: int) -> bool:
    filled = records[index].filled
    below = _rows_below(records, index)
    is_compact = len(filled) > (filled[-1] - filled[0] + 1) / 2
    return is_compact and most(filled[-1] < len(row) and all(map(is_empty, row[filled[-1] + 1 :])) for row in below)


def find_columns(table: Table, header: Header, grid: Iterable[GridRow]) -> dict[str, int]:
    """Sets the table's columns, and returns their positions. A column without a header counts if it has data."""
    records = iter(grid)
    took = f"took line {header.line} as the header, and skipped"
    above = takewhile(lambda record: record.line < header.line, records) if header.line else ()
    if titles := [record for record in above if not record.blank]:
        first = shorten(to_text(titles[0].cells[titles[0].filled[0]]), 40)
        table.add_note(f"{took} {len(titles)} title row(s) above it ({first!r}).")
    if header.end > header.line:
        fix = "If those are data, pass --as-is headings."
        table.add_note(f"{took} the heading(s) below it, to line {header.end}.", fix)
    records = dropwhile(lambda record: record.line <= header.end, records)
    names = {position: name for position, name in enumerate(header.names) if name}
    nameless = set(range(len(header.cells))) - names.keys()
    below = list(islice(records, ROWS_TO_FIT))
    with_data = {position for record in chain(below, records) for position in record.filled} if nameless else set()
    for position in sorted(nameless & with_data):
        names[position] = f"Unnamed: {position}"
        table.add_note(f"column {position + 1} has no header, so it is {names[position]!r}.")
    table.columns = [names[position] for position in sorted(names)]
    table.lists_are_text = True
    if header.line and not header.is_certain and _looks_like_data(table.columns, below):
        finding = f"It seems to have no header, since line {header.line} looks like a row of data."
        table.no_header = Remark(finding, f"Name its {len(names)} column(s) with --header NAME,NAME...", "header")
    check_distinct(table.columns, f"{table.name}, line {header.line}", table.header_error)
    return dict(zip(table.columns, sorted(names), strict=True))


def _looks_like_data(names: Sequence[str], below: Sequence[GridRow]) -> bool:
    """A cell is data if it is no name, or if it has as many words as most cells below it, and those are several."""

    def is_like_those_below(position: int, words: int) -> bool:
        cells = [record.cells[position] for record in below if position < len(record.cells)]
        return most(isinstance(cell, str) and words / 2 < len(cell.split()) < 2 * words for cell in cells)

    counts = {position: words for position, name in enumerate(names[:50]) if (words := len(name.split())) > 2}
    return any(map(_DATA.fullmatch, names)) or any(is_like_those_below(*item) for item in counts.items())


def grid_rows(
    table: Table, header: Header, body: Iterable[GridRow], positions: dict[str, int]
) -> Iterator[NumberedRow]:
    """Yields the rows below the header, without repeats of the header and without the blank rows around the data."""
    several = len(positions) > 1
    waiting: list[NumberedRow] = []  # A blank row waits here until data follows it.
    repeats: list[int] = []
    count = skipped = 0
    row: NumberedRow = 0, {}  # The last one with data.
    names = list(positions)
    width = len(names) if max(positions.values(), default=0) == len(names) - 1 else -1  # Only if each has a name.
    for line, cells in dropwhile(lambda record: record.line <= header.end, body):
        blank = not (cells and type(cells[0]) is str and cells[0].strip()) and all(map(is_empty, cells))
        if count and len(cells) == width and not (blank or waiting or cells in header.headings):
            count += 1  # Nearly every row takes this short way.
            yield (row := (line, dict(zip(names, cells))))  # noqa: B905 (A keyword makes the call twice as slow.)
            continue
        if several and not (cells or count or waiting):
            skipped += 1
        elif several and cells in header.headings:
            repeats.append(line)
        elif several and blank:
            waiting.append((line, {}))
        else:
            row = line, {name: cells[at] if at < len(cells) else "" for name, at in positions.items()}
            waiting.append(row)
        # A lone quoted empty cell is how programs write an empty row of a one-column file, so that one is meant.
        if not blank or (not several and cells == [""]):
            yield from waiting
            count += len(waiting)
            waiting = []
    if repeats:
        table.add_note(f"skipped {len(repeats)} repeat(s) of the header, from line {repeats[0]}.")
    if skipped or waiting:
        table.add_note(f"skipped {skipped + len(waiting)} blank row(s) before or after the data.")
    filled = [cell for cell in row[1].values() if not is_empty(cell)]
    if count > 1 and 0 < len(filled) < len(names) and _TOTAL.fullmatch(str(filled[0]).strip()):  # It may be real.
        place = table.place(count, row[0])
        table.notes.append(f"{place} looks like a row of totals. It was read as data: delete it if not.")

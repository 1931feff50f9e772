"""Finds the header and the rows in a grid of cells, for CSV files and sheets alike."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from graftlm.core.cells import is_empty, to_text
from graftlm.core.console import shorten
from graftlm.core.errors import GraftError
from graftlm.data.table import Table, fold

MAX_TITLE_ROWS = 30
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt|totaal|totale|合计|合計|итого):?")
_UNIT = re.compile(r"[(\[]?([$€£¥%]|°[CF]|[kmc]?[gm]|USD|EUR|GBP)[)\]]?")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060"))


class Record(NamedTuple):
    line: int
    cells: list[Any]

    @property
    def blank(self) -> bool:
        return all(is_empty(cell) for cell in self.cells)

    @property
    def filled(self) -> list[int]:
        return [position for position, cell in enumerate(self.cells) if not is_empty(cell)]


def column_name(cell: Any) -> str:
    return "" if is_empty(cell) else to_text(cell).translate(_INVISIBLE).strip()


def check_distinct(columns: Sequence[str], place: str) -> None:
    seen = set()
    for column in columns:
        if column in seen:
            raise GraftError(f"{place}: two columns are called {column!r}. Rename or remove one of them.")
        seen.add(column)


def count_expected(record: Record, expect: Sequence[str]) -> int:
    return len({fold(name) for name in expect} & {fold(column_name(cell)) for cell in record.cells})


def find_header(records: Sequence[Record], expect: Sequence[str]) -> int | None:
    """The index of the header, or None if all records are blank."""
    top = list(islice((index for index, record in enumerate(records) if not record.blank), MAX_TITLE_ROWS + 1))
    if not top:
        return None
    best, best_score, widest = None, (0, 0), 0
    for index in top:
        matches, width = count_expected(records[index], expect), len(records[index].filled)
        # A cell may happen to equal a column's name, so a match counts only where a header could stand.
        plausible = width > widest or widest == 1 or records[index - 1].blank or matches > 1
        if matches and plausible and (matches, width) > best_score:
            best, best_score = index, (matches, width)
        widest = max(widest, width)
    return _header_by_shape(records, top) if best is None else best


def _header_by_shape(records: Sequence[Record], top: list[int]) -> int:
    """Titles are lone cells, or narrow rows that a blank row sets apart. In doubt, the first row is the header."""
    widest = 0
    for index in top:
        filled = records[index].filled
        wider = widest and len(filled) > widest and (widest == 1 or records[index - 1].blank)
        if wider and _could_be_names(records[index]) and _most_rows_fit(records, index):
            return index
        if widest == 1 and len(filled) > 1 and not _has_gap_soon(records, index):
            break
        widest = max(widest, len(filled))
        if len(filled) == 1 and filled[0] == 1 and index + 1 < len(records) and 0 in records[index + 1].filled:
            break  # pandas' unnamed index, and one column
    return top[0]


def _has_gap_soon(records: Sequence[Record], index: int) -> bool:
    return any(record.blank for record in records[index + 1 : index + 5])


def _could_be_names(record: Record) -> bool:
    cells = [record.cells[position] for position in record.filled]
    names = [cell for cell in cells if isinstance(cell, str) and len(cell) <= 80 and re.search(r"[^\W\d]", cell)]
    # "Light, warm" under a lone name is a sentence that was split at its comma.
    prose = all(isinstance(cell, str) and cell.startswith(" ") for cell in cells[1:])
    return len(names) > len(cells) / 2 and not prose


def _most_rows_fit(records: Sequence[Record], index: int) -> bool:
    header = records[index]
    below = [record for record in records[index + 1 : index + 50] if not record.blank]
    first, last = header.filled[0], header.filled[-1]
    fitting = sum(last < len(record.cells) and record.filled[-1] <= last for record in below)
    return fitting > len(below) / 2 and len(header.filled) > (last - first + 1) / 2


def fill_table(table: Table, records: Sequence[Record], start: int) -> dict[str, int]:
    """Fills `table` from the header `records[start]` and the records below it. Returns the columns' positions."""
    header, body = records[start], list(records[start + 1 :])
    table.notes += title_note(table.name, records, start)
    positions = name_columns(table, header, body)
    table.columns = list(positions)
    table.lines = []
    several = len(positions) > 1
    # A lone quoted empty cell is how programs write an empty row of a one-column file, so that one is meant.
    while body and body[-1].blank and (several or body[-1].cells != [""]):
        body.pop()
    repeats = []
    for record in body:
        if several and not record.cells and not table.rows:
            continue
        if several and record.cells == header.cells:
            repeats.append(record.line)
            continue
        cells = record.cells
        row = {column: cells[position] if position < len(cells) else "" for column, position in positions.items()}
        table.rows.append({} if several and record.blank else row)
        table.lines.append(record.line)
    if repeats:
        table.notes.append(f"{table.name}: skipped {len(repeats)} repeat(s) of the header, from line {repeats[0]}.")
    if ignored := len(records) - start - 1 - len(table.rows) - len(repeats):
        table.notes.append(f"{table.name}: skipped {ignored} blank row(s) before or after the data.")
    if several:
        note_odd_rows(table)
    return positions


def title_note(name: str, records: Sequence[Record], start: int) -> list[str]:
    if not (titles := [record for record in records[:start] if not record.blank]):
        return []
    first, line = shorten(to_text(titles[0].cells[titles[0].filled[0]]), 40), records[start].line
    return [f"{name}: took line {line} as the header, and skipped {len(titles)} title row(s) above it ({first!r})."]


def note_odd_rows(table: Table) -> None:
    """Rows of totals and of units stay, since they may be real. The user is told."""
    indexes = [index for index, row in enumerate(table.rows) if row]
    if len(indexes) < 2:
        return
    for index, pattern, what in ((indexes[0], _UNIT, "units"), (indexes[-1], _TOTAL, "totals")):
        cells = [cell for cell in table.rows[index].values() if not is_empty(cell)]
        if len(cells) < len(table.columns) and isinstance(cells[0], str) and pattern.fullmatch(cells[0].strip()):
            table.notes.append(
                f"{table.where(index)} looks like a row of {what}. It was read as data: delete it if not."
            )


def name_columns(table: Table, header: Record, body: Sequence[Record]) -> dict[str, int]:
    names = {}
    for position, cell in enumerate(header.cells):
        if name := column_name(cell):
            names[position] = name
        elif any(position < len(record.cells) and not is_empty(record.cells[position]) for record in body):
            names[position] = f"Unnamed: {position}"
            table.notes.append(f"{table.name}: column {position + 1} has no header, so it is {names[position]!r}.")
    check_distinct(list(names.values()), f"{table.name}, line {header.line}")
    return {name: position for position, name in names.items()}

"""Reads one sheet of an Excel workbook."""

import io
import re
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graftlm.core.errors import GraftError, choices, first_line
from graftlm.data.readers.formats import SUPPORTED
from graftlm.data.readers.grid import Record, count_expected, fill_table, find_header
from graftlm.data.table import Table, match_column

# How a workbook spells what XML cannot hold. openpyxl leaves these as they are.
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f]|005[Ff]|FFF[EF])_")


@dataclass
class SheetTable(Table):
    """Remembers the workbook and the table's place in it, so that cells can be added and the rest kept."""

    workbook: bytes = field(default=b"", repr=False)
    sheet: str = ""
    header_line: int = 1
    positions: dict[str, int] = field(default_factory=dict)  # of the columns, from 0
    width: int = 0  # columns from here on are free
    covered: set[tuple[int, int]] = field(default_factory=set)  # line and position of cells that a merge hides
    flat = True


def read_xlsx(raw: bytes, name: str, sheet: str | None, expect: Sequence[str]) -> SheetTable:
    table = SheetTable(name, [], [], workbook=raw)
    book = _load(raw, name, data_only=True)
    page = _choose_sheet(table, book, sheet, expect)
    table.sheet = page.title
    _check_formulas(table, page)
    records = _records(page)
    if (start := find_header(records, expect)) is None:
        raise GraftError(f"{name}: the sheet {page.title!r} is empty. Fill it, or name another with --sheet.")
    table.header_line = records[start].line
    table.width = len(records[start].cells)
    _fill_merged(table, page, records)
    table.positions = fill_table(table, records, start)
    if failed := [cell for cell in _cells(page) if cell.data_type == "e" and cell.row > table.header_line]:
        table.notes.append(
            f"{name}: {len(failed)} cell(s) hold a formula's error, read as text "
            f"({failed[0].value} in {failed[0].coordinate})."
        )
    return table


def _load(raw: bytes, name: str, data_only: bool) -> Any:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            is_workbook = "xl/workbook.xml" in archive.namelist()
        if is_workbook:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about styles and extensions, which do not touch the cells
                return openpyxl.load_workbook(io.BytesIO(raw), data_only=data_only, keep_links=False)
    except Exception as error:  # openpyxl passes on whatever a damaged part makes its parsers raise
        raise GraftError(f"{name} is damaged or cut short ({first_line(error)}). Save or copy it again.") from error
    raise GraftError(f"{name} is a zip archive but no xlsx workbook. Unpack it, or save the table as {SUPPORTED}.")


def _choose_sheet(table: Table, book: Any, sheet: str | None, expect: Sequence[str]) -> Any:
    titles = [page.title for page in book.worksheets]
    if sheet is not None:
        if (title := match_column(sheet, titles)) is None:
            raise GraftError(f"{table.name} has no sheet {sheet!r}. {choices(sheet, titles)}")
        return book[title]
    used = [page for page in book.worksheets if any(cell.value is not None for cell in _cells(page))]
    used = [page for page in used if page.sheet_state == "visible"] or used
    if not used:
        raise GraftError(f"{table.name} is empty. Give a table with a header and a row for each example.")
    if len(used) > 1:
        matches = [_expected_in(page, expect) for page in used]
        # A sheet that has only some of the columns may still be the one meant, so the others must have none.
        if sum(count > 0 for count in matches) != 1:
            names = ", ".join(repr(page.title) for page in used)
            raise GraftError(f"{table.name} has several sheets: {names}. Name one with --sheet.")
        used = [used[matches.index(max(matches))]]
    if len(titles) > 1:
        table.notes.append(f"{table.name}: read the sheet {used[0].title!r}. For another, pass --sheet.")
    return used[0]


def _expected_in(page: Any, expect: Sequence[str]) -> int:
    records = _records(page)
    start = find_header(records, expect)
    return 0 if start is None else count_expected(records[start], expect)


def _cells(page: Any) -> list[Any]:
    # iter_rows would create every cell of the rectangle, which one formatted cell far away makes billions.
    return list(page._cells.values())


def _records(page: Any) -> list[Record]:
    """One for each line from the first, all of one width."""
    filled = [cell for cell in _cells(page) if cell.value is not None]
    width = max((cell.column for cell in filled), default=0)
    records = [Record(line + 1, [None] * width) for line in range(max((cell.row for cell in filled), default=0))]
    for cell in filled:
        records[cell.row - 1].cells[cell.column - 1] = _value(cell)
    return records


def _value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell.value)
    if type(cell.value) is int and cell.value >= 0 and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))  # a code that the sheet shows as 007
    return cell.value


def _check_formulas(table: SheetTable, page: Any) -> None:
    # A formula whose result is empty text has the type "str". Only a cell without a value can be an unworked one.
    suspects = [cell.coordinate for cell in _cells(page) if cell.value is None and cell.data_type == "n"]
    if not suspects:
        return
    formulas = _load(table.workbook, table.name, data_only=False)[page.title]
    for place in suspects:
        if formulas[place].data_type == "f":
            raise GraftError(
                f"{table.name}, sheet {page.title!r}, cell {place}: the formula has no stored result. "
                "Open the workbook in Excel or LibreOffice and save it, which stores the results."
            )


def _fill_merged(table: SheetTable, page: Any, records: list[Record]) -> None:
    """A cell merged downwards belongs to each row that it spans."""
    spanning = 0
    for merged in page.merged_cells.ranges:
        lines = range(merged.min_row, min(merged.max_row, len(records)) + 1)
        if not lines or lines[-1] < table.header_line:
            continue
        table.width = max(table.width, merged.max_col)
        if merged.min_row == table.header_line and merged.max_row > merged.min_row:
            raise GraftError(
                f"{table.name}, sheet {page.title!r}: the header is merged over several rows ({merged.coord}). "
                "Unmerge it, and give each column its name in one row."
            )
        first = merged.min_col - 1
        hidden = {(line, position) for line in lines for position in range(first, merged.max_col)}
        table.covered |= hidden - {(merged.min_row, first)}
        if len(lines) > 1 and first < len(records[0].cells):
            spanning += 1
            for line in lines:
                records[line - 1].cells[first] = records[merged.min_row - 1].cells[first]
    if spanning:
        table.notes.append(f"{table.name}: {spanning} merged cell(s) were repeated in each row that they span.")

"""One sheet of an Excel workbook. Only its filled cells are held, so its size follows its data and not its extent."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.worksheet.cell_range import CellRange

from graftlm.core.cells import is_empty
from graftlm.core.errors import DataError, SettingError, choices, reworded
from graftlm.tables.io.binary.xlsx_writer import WORKBOOK, XlsxFile
from graftlm.tables.io.formats.base import supported
from graftlm.tables.io.grid import GridRow, Header, choose_header, count_expected, find_columns, find_header, grid_rows
from graftlm.tables.io.table_file import TableFile, check_unpacked, empty_file
from graftlm.tables.table import NumberedRow, Table, match_column
from graftlm.tables.values.number_formats import shown

MAX_CELLS = 20_000_000  # In the rectangle from A1 to the last row and column that hold something.
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f]|005[Ff]|FFF[EF])_")  # openpyxl leaves these as they are.


@dataclass
class _Sheet:
    title: str
    part: str  # Its file in the archive.
    is_visible: bool
    rows: dict[int, dict[int, Any]] = field(default_factory=dict)  # The filled cells, by line and position.
    spaces: dict[tuple[int, int], str] = field(default_factory=dict)  # The cells that hold only white space.
    merged: list[Any] = field(default_factory=list)
    formulas: set[tuple[int, int]] = field(default_factory=set)
    arrays: list[Any] = field(default_factory=list)  # The ranges that a formula in their first cell fills.
    unstored: str = ""  # The first formula that has no result.
    errors: list[tuple[int, str]] = field(default_factory=list)  # Each failed formula's line and description.
    formatted: str = ""  # The first cell that its format changes.


def read(source: TableFile, table: Table) -> Iterator[NumberedRow]:
    workbook = source.read()
    sheet = _choose_sheet(table, source, _load(workbook, table.name))
    place = f"{table.name}, sheet {sheet.title!r}"
    if sheet.unstored:
        fix = "Open the workbook in Excel or LibreOffice and save it, which stores the results."
        raise DataError(f"{place}, cell {sheet.unstored}: the formula has no stored result.", fix)
    records = _records(place, sheet)
    _fill_merged(sheet, records)
    if (header := choose_header(records, source.request)) is None:
        fix = "Fill it, or name another with --sheet."
        raise DataError(f"{table.name}: the sheet {sheet.title!r} is empty.", fix, "sheet")
    if len(header.cells) < (width := len(records[0].cells)):
        fault = f"{table.name} has {width} columns, and {len(header.cells)} name(s) were given."
        raise DataError(fault, "Name each one with --header.", "header")
    layout = table.layout = XlsxFile(workbook, sheet.part, header.line, len(header.cells), sheet.formulas)
    _note_merged(table, sheet, header, len(records))
    for array in sheet.arrays:
        layout.width = max(layout.width, array.max_col)
        for line in range(array.min_row, min(array.max_row, len(records)) + 1):
            layout.covered.setdefault(line, []).append(range(array.min_col - 1, array.max_col))
    layout.positions = find_columns(table, header, records)
    if len(layout.positions) > 1:
        layout.repeats = [line for line, cells in records[header.end :] if cells == header.cells]
    yield from grid_rows(table, header, records[header.line :], layout.positions)
    if failed := [what for line, what in sheet.errors if line > header.end]:
        table.add_note(f"{len(failed)} cell(s) hold a formula's error, read as text ({failed[0]}).")
    if example := sheet.formatted:
        table.add_note(f"cells are read as the sheet shows them ({example}).", "--as-is formats turns that off.")


@contextmanager
def _parsing(name: str) -> Iterator[None]:
    """openpyxl passes on whatever a damaged part makes its parsers raise. It warns of styles, and not of cells."""
    damaged = reworded(DataError, f"{name} is damaged or cut short", "Save or copy it again.", Exception)
    with damaged, warnings.catch_warnings(action="ignore"):
        yield


def _load(workbook: bytes, name: str) -> Any:
    with _parsing(name):
        archive = zipfile.ZipFile(io.BytesIO(workbook))
        if WORKBOOK not in archive.namelist():
            fix = f"Unpack it, or save the table as {supported()}."
            raise DataError(f"{name} is a zip archive but no xlsx workbook.", fix)
        check_unpacked(name, len(workbook), sum(part.file_size for part in archive.infolist()), "export it as CSV")
        for part in archive.infolist():
            if part.file_size > 4 * MAX_CELLS and "worksheets/" in part.filename and _cells(archive, part) > MAX_CELLS:
                fault = f"{name} has a sheet of over {MAX_CELLS:,} cells, which is the limit."
                raise DataError(fault, "Export it as CSV.")
        return openpyxl.load_workbook(io.BytesIO(workbook), read_only=True, keep_links=False)


def _cells(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> int:
    with archive.open(part) as file:
        blocks = iter(partial(file.read, 2**22), b"")
        return sum(block.count(tag) for block in blocks for tag in (b"<c ", b"<c>", b"<c/", b":c "))


def _choose_sheet(table: Table, source: TableFile, book: Any) -> _Sheet:
    titles = [sheet.title for sheet in book.worksheets]
    wanted = source.reading.sheet
    parse = partial(_parse, table.name, book, "formats" not in source.reading.as_is)
    if wanted is not None:
        if (title := match_column(wanted, titles)) is None:
            raise SettingError(f"{table.name} has no sheet {wanted!r}.", choices(wanted, titles))
        return parse(title)
    used = [sheet for sheet in map(parse, titles) if sheet.rows]
    used = [sheet for sheet in used if sheet.is_visible] or used
    if not used:
        raise empty_file(table.name)
    # A sheet that has only some of the columns may still be the one meant, so the others must have none.
    fitting = [sheet for sheet in used if len(used) == 1 or _has_expected_column(sheet, source.expect)]
    if len(fitting) != 1:
        names = ", ".join(repr(sheet.title) for sheet in used)
        raise DataError(f"{table.name} has several sheets: {names}.", "Name one with --sheet.", "sheet")
    if len(titles) > 1:
        table.add_note(f"read the sheet {fitting[0].title!r}.", "For another, pass --sheet.", "sheet")
    return fitting[0]


def _has_expected_column(sheet: _Sheet, expect: Sequence[str]) -> bool:
    header = find_header((GridRow(line, list(cells.values())) for line, cells in sheet.rows.items()), expect)
    return header is not None and count_expected(header, expect) > 0


class _SheetParser(WorkSheetParser):
    """openpyxl's public readers create every cell of a merged range or of the sheet's extent, which may be billions."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        return super().parse_cell(element) | {"formula": element.find(FORMULA_TAG)}


def _parse(name: str, book: Any, as_shown: bool, title: str) -> _Sheet:
    page = book[title]
    sheet = _Sheet(title, page._worksheet_path, page.sheet_state == "visible")
    format_of = cache(lambda style: ReadOnlyCell(page, 1, 1, None, style_id=style).number_format)
    with _parsing(name), page._get_source() as file:
        parser = _SheetParser(file, page._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        for cell in (cell for _, cells in parser.parse() for cell in cells):
            line = cell["row"]
            position = cell["column"] - 1
            value = cell["value"]
            if (formula := cell["formula"]) is not None:
                sheet.formulas.add((line, position))
                if formula.get("t") in ("array", "dataTable") and formula.get("ref"):
                    sheet.arrays.append(CellRange(formula.get("ref")))
                # A formula whose result is empty text has another type.
                if value is None and cell["data_type"] == "n":
                    sheet.unstored = sheet.unstored or _coordinate(line, position)
            if is_empty(value):
                if value:  # A stray space far from the table must not widen it.
                    sheet.spaces[line, position] = value
                continue
            if cell["data_type"] == "e":
                sheet.errors.append((line, f"{value} in {_coordinate(line, position)}"))
            if isinstance(value, str):
                value = _unescaped(value)
            elif type(value) is int and value >= 0 and re.fullmatch("00+", format_of(cell["style_id"])):
                value = str(value).zfill(len(format_of(cell["style_id"])))  # This is a code that shows as 007.
            elif as_shown and (value := shown(value, format_of(cell["style_id"]))) is not cell["value"]:
                sheet.formatted = sheet.formatted or f"{value} in {_coordinate(line, position)}"
            sheet.rows.setdefault(line, {})[position] = value
        sheet.merged = list(parser.merged_cells.mergeCell) if parser.merged_cells else []
    return sheet


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)


def _coordinate(line: int, position: int) -> str:
    return f"{get_column_letter(position + 1)}{line}"


def _records(place: str, sheet: _Sheet) -> list[GridRow]:
    """Returns a record for each line from the first, all of one width."""
    if not sheet.rows:
        return []
    last = max(sheet.rows)
    position, line = max((max(cells), line) for line, cells in sheet.rows.items())
    if last * (position + 1) > MAX_CELLS:
        far = " and ".join(dict.fromkeys([_coordinate(line, position), _coordinate(last, max(sheet.rows[last]))]))
        fault = f"{place}: its cells reach to {far}, which spans over the limit of {MAX_CELLS:,} cells."
        raise DataError(fault, "Clear those that lie far from the table, or export it as CSV.")
    for (at, column), spaces in sheet.spaces.items():
        sheet.rows.get(at, {})[column] = _unescaped(spaces)
    blank = [None] * (position + 1)
    return [
        GridRow(line, list(map(cells.get, range(len(blank)))) if (cells := sheet.rows.pop(line, None)) else blank)
        for line in range(1, last + 1)
    ]


def _fill_merged(sheet: _Sheet, records: list[GridRow]) -> None:
    """Repeats a cell that is merged downwards in each row that it spans."""
    for merged in sheet.merged:
        lines = range(merged.min_row, min(merged.max_row, len(records)) + 1)
        if lines and (hidden := range(merged.min_col - 1, min(merged.max_col, len(records[0].cells)))):
            value = records[merged.min_row - 1].cells[hidden.start]
            for line in lines:
                cells = list(records[line - 1].cells)  # Blank lines share one list.
                cells[hidden.start : hidden.stop] = [value, *[None] * (len(hidden) - 1)]
                records[line - 1] = GridRow(line, cells)


def _note_merged(table: Table, sheet: _Sheet, header: Header, length: int) -> None:
    """Tells the writer which cells the merges hide."""
    layout, spanning = table.layout, 0
    for merged in sheet.merged:
        lines = range(merged.min_row, min(merged.max_row, length) + 1)
        if not lines or lines[-1] < header.line:
            continue
        layout.width = max(layout.width, merged.max_col)
        hidden = range(merged.min_col - 1, merged.max_col)
        if merged.min_row == header.line and merged.max_row > header.end and hidden.start < len(header.cells):
            fault = f"{table.name}, sheet {sheet.title!r}: the header is merged with rows of data ({merged.coord})."
            raise DataError(fault, "Unmerge it, and give each column its name in one row.")
        spanning += len(lines) > 1 and lines[-1] > header.end
        for line in lines:
            layout.covered.setdefault(line, []).append(hidden[1:] if line == merged.min_row else hidden)
    if spanning:
        table.add_note(f"{spanning} merged cell(s) were repeated in each row that they span.")

"""One sheet of an Excel workbook. It is written as the user's own workbook with more cells, or as a new one."""

import datetime
import decimal
import io
import math
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any
from xml.dom import minidom

import openpyxl
from openpyxl.reader.workbook import WorkbookParser
from openpyxl.utils import coordinate_to_tuple, get_column_letter

from graftlm.core.messages import GraftError, choices, first_line
from graftlm.data.formats.base import Format, Output, as_text, plain, register, supported
from graftlm.data.grid import Record, count_expected, find_columns, find_header, grid_rows
from graftlm.data.table import EMPTY, NumberedRow, Table, match_column
from graftlm.data.table_file import TableFile

MAX_CHARACTERS, MAX_ROWS, MAX_COLUMNS = 32_767, 1_048_576, 16_384
MAX_DIGITS = 15  # Excel shows zeros for the rest.
_OTHER_FORMAT = "Write a .csv, .jsonl or .parquet file"
_WORKBOOK = "xl/workbook.xml"
# A workbook escapes what XML cannot hold or would alter, and the underscore of text that looks like an escape.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f]|005[Ff]|FFF[EF])_")  # openpyxl leaves these as they are.


@dataclass
class Layout:
    """The workbook and the table's place in it. Lines count from 1, and positions in a line from 0."""

    workbook: bytes = field(repr=False)
    sheet: str
    header_line: int
    width: int  # The positions from here on are free.
    positions: dict[str, int] = field(default_factory=dict)
    covered: set[tuple[int, int]] = field(default_factory=set)  # The line and position of each cell under a merge.


def sniff(source: TableFile) -> bool:
    return source.start.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def read(source: TableFile, table: Table) -> Iterator[NumberedRow]:
    workbook = source.read()
    sheet = _choose_sheet(table, _load(workbook, table.name, data_only=True), source.reading.sheet, source.expect)
    _check_formulas(table.name, workbook, sheet)
    records = _records(sheet)
    if (header := find_header(records, source.expect)) is None:
        raise GraftError(f"{table.name}: the sheet {sheet.title!r} is empty. Fill it, or name another with --sheet.")
    table.layout = Layout(workbook, sheet.title, header.line, len(header.cells))
    _fill_merged(table, sheet, records)
    table.layout.positions = find_columns(table, header, records)
    yield from grid_rows(table, header, records[header.line :], table.layout.positions)
    if failed := [cell for cell in _cells(sheet) if cell.data_type == "e" and cell.row > header.line]:
        table.notes.append(
            f"{table.name}: {len(failed)} cell(s) hold a formula's error, read as text "
            f"({failed[0].value} in {failed[0].coordinate})."
        )


def _load(workbook: bytes, name: str, data_only: bool) -> Any:
    try:
        if _WORKBOOK in zipfile.ZipFile(io.BytesIO(workbook)).namelist():
            with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions, not cells.
                return openpyxl.load_workbook(io.BytesIO(workbook), data_only=data_only, keep_links=False)
    except Exception as error:  # openpyxl passes on whatever a damaged part makes its parsers raise.
        raise GraftError(f"{name} is damaged or cut short ({first_line(error)}). Save or copy it again.") from error
    raise GraftError(f"{name} is a zip archive but no xlsx workbook. Unpack it, or save the table as {supported()}.")


def _choose_sheet(table: Table, book: Any, wanted: str | None, expect: Sequence[str]) -> Any:
    titles = [sheet.title for sheet in book.worksheets]
    if wanted is not None:
        if (title := match_column(wanted, titles)) is None:
            raise GraftError(f"{table.name} has no sheet {wanted!r}. {choices(wanted, titles)}")
        return book[title]
    used = [sheet for sheet in book.worksheets if any(cell.value is not None for cell in _cells(sheet))]
    used = [sheet for sheet in used if sheet.sheet_state == "visible"] or used
    if not used:
        raise GraftError(EMPTY.format(table.name))
    # A sheet that has only some of the columns may still be the one meant, so the others must have none.
    fitting = [sheet for sheet in used if len(used) == 1 or _has_expected_column(sheet, expect)]
    if len(fitting) != 1:
        names = ", ".join(repr(sheet.title) for sheet in used)
        raise GraftError(f"{table.name} has several sheets: {names}. Name one with --sheet.")
    if len(titles) > 1:
        table.notes.append(f"{table.name}: read the sheet {fitting[0].title!r}. For another, pass --sheet.")
    return fitting[0]


def _has_expected_column(sheet: Any, expect: Sequence[str]) -> bool:
    header = find_header(_records(sheet), expect)
    return header is not None and count_expected(header, expect) > 0


def _cells(sheet: Any) -> list[Any]:
    # iter_rows would create every cell of the rectangle, which one formatted cell far away makes billions.
    return list(sheet._cells.values())


def _records(sheet: Any) -> list[Record]:
    """Returns a record for each line from the first, all of one width."""
    filled = [cell for cell in _cells(sheet) if cell.value is not None]
    width = max((cell.column for cell in filled), default=0)
    records = [Record(line + 1, [None] * width) for line in range(max((cell.row for cell in filled), default=0))]
    for cell in filled:
        records[cell.row - 1].cells[cell.column - 1] = _value(cell)
    return records


def _value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell.value)
    if type(cell.value) is int and cell.value >= 0 and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))  # This is a code that the sheet shows as 007.
    return cell.value


def _check_formulas(name: str, workbook: bytes, sheet: Any) -> None:
    # A formula whose result is empty text has the type "str", so only these cells can lack a stored result.
    if suspects := [cell.coordinate for cell in _cells(sheet) if cell.value is None and cell.data_type == "n"]:
        formulas = _load(workbook, name, data_only=False)[sheet.title]
        if place := next((place for place in suspects if formulas[place].data_type == "f"), None):
            raise GraftError(
                f"{name}, sheet {sheet.title!r}, cell {place}: the formula has no stored result. "
                "Open the workbook in Excel or LibreOffice and save it, which stores the results."
            )


def _fill_merged(table: Table, sheet: Any, records: list[Record]) -> None:
    """Repeats a cell that is merged downwards in each row that it spans."""
    layout, spanning = table.layout, 0
    for merged in sheet.merged_cells.ranges:
        lines = range(merged.min_row, min(merged.max_row, len(records)) + 1)
        if not lines or lines[-1] < layout.header_line:
            continue
        layout.width = max(layout.width, merged.max_col)
        if merged.min_row == layout.header_line and merged.max_row > merged.min_row:
            raise GraftError(
                f"{table.name}, sheet {sheet.title!r}: the header is merged over several rows ({merged.coord}). "
                "Unmerge it, and give each column its name in one row."
            )
        first = merged.min_col - 1
        hidden = {(line, position) for line in lines for position in range(first, merged.max_col)}
        layout.covered |= hidden - {(merged.min_row, first)}
        if len(lines) > 1 and first < len(records[0].cells):
            spanning += 1
            for line in lines:
                records[line - 1].cells[first] = records[merged.min_row - 1].cells[first]
    if spanning:
        table.notes.append(f"{table.name}: {spanning} merged cell(s) were repeated in each row that they span.")


def write(output: Output, file: IO[bytes]) -> None:
    layout = output.table.layout
    width = layout.width + len(output.added) if isinstance(layout, Layout) else len(output.columns)
    if output.table.length >= MAX_ROWS or width > MAX_COLUMNS:
        raise GraftError(f"A sheet holds at most {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. {_OTHER_FORMAT}.")
    book = _extended_book(output, layout) if isinstance(layout, Layout) else _new_book(output)
    book.save(buffer := io.BytesIO())
    file.write(buffer.getvalue())


def _extended_book(output: Output, layout: Layout) -> "_SheetEditor":
    editor = _SheetEditor(layout.workbook, layout.sheet, layout.width + len(output.added))
    positions = layout.positions | {column: layout.width + offset for offset, column in enumerate(output.added)}
    for column in output.added:
        editor.put(layout.header_line, positions[column], *_stored(column), style_of=max(layout.positions.values()))
    for row in output:
        line = row.chunk.line(row.position)
        for column in row.new:
            if (line, positions[column]) in layout.covered or editor.has_formula(line, positions[column]):
                raise GraftError(
                    f"{row.chunk.where(row.position, column)}: the cell is merged or holds a formula, so it is not "
                    "overwritten. Clear it, or write the text to a new column."
                )
            editor.put(line, positions[column], *row.convert(column, _stored))
    return editor


def _new_book(output: Output) -> Any:
    book = openpyxl.Workbook()
    for position, column in enumerate(output.columns, 1):
        _assign(book.active.cell(1, position), column)
    for line, row in enumerate(output, 2):
        for position, column in enumerate(output.columns, 1):
            row.convert(column, partial(_assign, book.active.cell(line, position)))
    return book


def _assign(place: Any, cell: Any) -> None:
    # A sheet knows no time zones and no dates before March 1900, so those are written as text.
    if isinstance(cell, datetime.date) and getattr(cell, "tzinfo", None) is None and cell.year > 1900:
        place.value = cell
    elif (stored := _stored(cell))[1]:
        # The public setter would take "=1" for a formula, round to 16 digits, and cut escaped text short.
        place.data_type, place._value = stored


def _stored(cell: Any) -> tuple[str, str]:
    """Returns a cell's type in a sheet ("s" for text, "n" for a number, "b" for true or false) and its text there."""
    cell = plain(cell)
    if isinstance(cell, bool):
        return "b", str(int(cell))
    if isinstance(cell, int | float | decimal.Decimal) and _fits_a_number(cell):
        return "n", str(cell)
    text = as_text(cell)
    if (length := len(text.encode("utf-16-le")) // 2) > MAX_CHARACTERS:
        raise ValueError(f"the cell has {length:,} characters, but xlsx holds {MAX_CHARACTERS:,}. {_OTHER_FORMAT}")
    return "s", _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _fits_a_number(number: int | float | decimal.Decimal) -> bool:
    if isinstance(number, int):
        return abs(number) < 10**MAX_DIGITS
    return math.isfinite(number) and decimal.Decimal(str(number)) == decimal.Decimal(repr(float(number)))


class _SheetEditor:
    """Sets cells in one sheet's XML, and copies the workbook's other parts byte for byte.

    Saving with openpyxl would drop the stored results of formulas, shapes, and whatever else it does not model.
    minidom is used because ElementTree renames namespace prefixes, which Excel refers to by name.
    """

    def __init__(self, workbook: bytes, title: str, width: int) -> None:
        self.archive, self.width = zipfile.ZipFile(io.BytesIO(workbook)), width
        parser = WorkbookParser(self.archive, _WORKBOOK, keep_links=False)
        parser.parse()
        self.part = next(link.target for sheet, link in parser.find_sheets() if sheet.name == title)
        self.document = minidom.parseString(self.archive.read(self.part))
        self.data = _children(self.document.documentElement, "sheetData")[0]
        self.rows: dict[int, Any] = {}
        line = 0
        for row in _children(self.data, "row"):
            line = int(row.getAttribute("r") or line + 1)
            row.setAttribute("r", str(line))
            self.rows[line] = row

    def has_formula(self, line: int, position: int) -> bool:
        cell = self._cells(line).get(position)
        return cell is not None and bool(_children(cell, "f"))

    def put(self, line: int, position: int, kind: str, text: str, style_of: int = -1) -> None:
        """Keeps the cell's format. A cell that has none takes that of the position `style_of` in its line."""
        cells, row = self._cells(line), self.rows[line]
        cell = self._element("c", r=f"{get_column_letter(position + 1)}{line}", t="inlineStr" if kind == "s" else kind)
        model = cells.get(position) or cells.get(style_of)
        if model and model.hasAttribute("s"):
            cell.setAttribute("s", model.getAttribute("s"))
        if kind == "s":
            holder = cell.appendChild(self._element("is")).appendChild(self._element("t"))
            holder.setAttribute("xml:space", "preserve")
        else:
            holder = cell.appendChild(self._element("v"))
        holder.appendChild(self.document.createTextNode(text))
        if position in cells:
            row.replaceChild(cell, cells[position])
        else:
            row.insertBefore(cell, next((cells[other] for other in cells if other > position), None))
        if row.hasAttribute("spans"):
            row.removeAttribute("spans")  # This hint about the row's extent would be out of date.

    def save(self, file: IO[bytes]) -> None:
        # Streaming readers, pandas among them, trust this range and would not see cells outside it.
        for dimension in _children(self.document.documentElement, "dimension"):
            dimension.setAttribute("ref", f"A1:{get_column_letter(self.width)}{max(self.rows)}")
        book = minidom.parseString(self.archive.read(_WORKBOOK))
        for calculation in _children(book.documentElement, "calcPr"):
            calculation.setAttribute("fullCalcOnLoad", "1")  # Formulas may refer to the cells that changed.
        changed = {self.part: self.document.toxml("utf-8"), _WORKBOOK: book.toxml("utf-8")}
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in self.archive.namelist():
                archive.writestr(name, changed.get(name) or self.archive.read(name))

    def _cells(self, line: int) -> dict[int, Any]:
        """Returns a line's cells by position. A line that the XML lacks is added."""
        if line not in self.rows:
            later = min((other for other in self.rows if other > line), default=0)
            self.rows[line] = self.data.insertBefore(self._element("row", r=str(line)), self.rows.get(later))
        cells, position = {}, -1
        for cell in _children(self.rows[line], "c"):
            position = coordinate_to_tuple(cell.getAttribute("r"))[1] - 1 if cell.getAttribute("r") else position + 1
            cells[position] = cell
        return cells

    def _element(self, name: str, **attributes: str) -> Any:
        prefix = f"{self.data.prefix}:" if self.data.prefix else ""
        element = self.document.createElementNS(self.data.namespaceURI, prefix + name)
        for key, value in attributes.items():
            element.setAttribute(key, value)
        return element


def _children(node: Any, name: str) -> list[Any]:
    return [child for child in node.childNodes if child.localName == name]


register(Format("xlsx", (".xlsx",), read, write, sniff, binary=True, streams=False))

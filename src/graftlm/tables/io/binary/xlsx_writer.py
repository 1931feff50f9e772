"""Writes a table as the user's own workbook with more cells, or as a new one."""

import datetime
import decimal
import io
import math
import re
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import column_index_from_string, get_column_letter

from graftlm.core.errors import OutputError
from graftlm.tables.io.formats.base import OutputTable
from graftlm.tables.table import MAX_COLUMNS
from graftlm.tables.values.plain import as_text, plain

MAX_CHARACTERS, MAX_ROWS = 32_767, 1_048_576
MAX_DIGITS = 15  # Excel shows zeros for the rest.
WORKBOOK = "xl/workbook.xml"
_OTHER_FORMAT = "Write a .csv, .jsonl or .parquet file."
# A workbook escapes what XML cannot hold or would alter, and the underscore of text that looks like an escape.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")

Stored = tuple[str, str]  # A cell's type in a sheet ("s" for text, "n" for a number, "b" for a truth) and its text.
Changes = dict[int, dict[int, Stored]]  # By line and position.


@dataclass
class XlsxFile:
    """The workbook and the table's place in it. Lines count from 1, and positions in a line from 0."""

    workbook: bytes = field(repr=False)
    part: str  # The sheet's file in the archive.
    header_line: int  # It is 0 if there is no header.
    width: int  # The positions from here on are free.
    formulas: set[tuple[int, int]]  # The line and position of each.
    positions: dict[str, int] = field(default_factory=dict)
    repeats: list[int] = field(default_factory=list)  # The lines that repeat the header.
    covered: dict[int, list[range]] = field(default_factory=dict)  # By line, what merges and array formulas span.

    def protects(self, line: int, column: str) -> bool:
        position = self.positions.get(column, -1)  # A new column lies beyond all that is protected.
        return (line, position) in self.formulas or any(position in part for part in self.covered.get(line, ()))


def protected(output: OutputTable) -> list[int]:
    if not isinstance(layout := output.table.layout, XlsxFile):
        return []
    return [index for index, row in enumerate(output) if any(layout.protects(row.line, name) for name in row.new)]


def check(output: OutputTable) -> int:
    if isinstance(layout := _checked_layout(output), XlsxFile):
        _changes(output, layout)
        return len(layout.workbook)
    size = sum(len(row.convert(column, _stored)[1]) for row in output for column in output.columns)
    return size // 10  # Text is seldom packed to less.


def write(output: OutputTable, file: IO[bytes]) -> None:
    if isinstance(layout := _checked_layout(output), XlsxFile):
        return _write_extended(layout, _changes(output, layout), layout.width + len(output.added), file)
    book = openpyxl.Workbook(write_only=True)
    new_cell = partial(_new_cell, sheet := book.create_sheet())
    try:
        sheet.append(list(map(new_cell, output.columns)))
        for row in output:
            sheet.append([row.convert(column, new_cell) for column in output.columns])
    finally:
        book.save(buffer := io.BytesIO())  # This also removes the sheet's temporary file.
    file.write(buffer.getvalue())


def _checked_layout(output: OutputTable) -> Any:
    layout = output.table.layout
    width = layout.width + len(output.added) if isinstance(layout, XlsxFile) else len(output.columns)
    if output.table.length >= MAX_ROWS or width > MAX_COLUMNS:
        raise OutputError(f"A sheet holds at most {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns.", _OTHER_FORMAT)
    return layout


def _new_cell(sheet: Any, cell: Any) -> Any:
    value = plain(cell)
    place = WriteOnlyCell(sheet)
    # A sheet knows no time zones and no dates before March 1900, so those are written as text.
    if isinstance(value, datetime.date) and getattr(value, "tzinfo", None) is None and value.year > 1900:
        place.value = value
    elif (stored := _stored(value))[1]:
        # The public setter would take "=1" for a formula, round to 16 digits, and cut escaped text short.
        place.data_type, place._value = stored
    return place


def _stored(cell: Any) -> Stored:
    cell = plain(cell)
    if isinstance(cell, bool):
        return "b", str(int(cell))
    if isinstance(cell, int | float | decimal.Decimal) and _fits_a_number(cell):
        return "n", str(cell)
    text = as_text(cell)
    if (length := len(text.encode("utf-16-le")) // 2) > MAX_CHARACTERS:
        raise OutputError(f"the cell has {length:,} characters, but xlsx holds {MAX_CHARACTERS:,}.", _OTHER_FORMAT)
    return "s", _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _fits_a_number(number: int | float | decimal.Decimal) -> bool:
    if isinstance(number, int):
        return abs(number) < 10**MAX_DIGITS
    return math.isfinite(number) and decimal.Decimal(str(number)) == decimal.Decimal(repr(float(number)))


def _changes(output: OutputTable, layout: XlsxFile) -> Changes:
    positions = layout.positions | {column: layout.width + offset for offset, column in enumerate(output.added)}
    names = {positions[column]: _stored(column) for column in output.added}
    changes = {line: dict(names) for line in (layout.header_line, *layout.repeats)}
    for row in output:
        for column in row.new:
            if layout.protects(row.line, column):
                place = row.chunk.where(row.position, column)
                fix = "Clear it, or write the text to a new column."
                fault = f"{place}: the cell is merged or holds a formula, so it is not overwritten."
                raise OutputError(fault, fix, "protected_cell")
            # Only a cell that held a date has the style that shows one.
            dates = new, _ = row.cells.get(column), row.chunk.rows[row.position].get(column)
            is_date = all(isinstance(each, datetime.date | datetime.time) for each in dates)
            stored = ("d", new.isoformat()) if new and is_date else row.convert(column, _stored)
            changes.setdefault(row.line, {})[positions[column]] = stored
    return {line: cells for line, cells in changes.items() if line and cells}


def _write_extended(layout: XlsxFile, changes: Changes, width: int, file: IO[bytes]) -> None:
    """Copies the other parts byte for byte. openpyxl would drop formulas' results, shapes and more."""
    old = zipfile.ZipFile(io.BytesIO(layout.workbook))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for part in old.infolist():
            with old.open(part) as source, new.open(part.filename, "w", force_zip64=part.file_size > 2**30) as copy:
                if part.filename == layout.part:
                    copy.writelines(_SheetEditor(layout, changes, width).edit(source))
                elif part.filename == WORKBOOK:  # Formulas may refer to the cells that changed.
                    xml = re.sub(rb"""\sfullCalcOnLoad=["']\w*["']""", b"", source.read())
                    copy.write(re.sub(rb"<(\w+:)?calcPr\b", rb'\g<0> fullCalcOnLoad="1"', xml))
                else:
                    shutil.copyfileobj(source, copy)
    file.write(buffer.getvalue())


class _SheetEditor:
    """Passes a sheet's XML through, with some cells set. Namespace prefixes stay, since Excel refers to them."""

    def __init__(self, layout: XlsxFile, changes: Changes, width: int) -> None:
        self.layout = layout
        self.changes = changes
        self.width = width
        self.lines = sorted(changes, reverse=True)  # The lines that are still to change.
        self.cells: dict[int, Stored] = {}  # The cells that are still to be set in this line.
        self.line, self.position, self.style, self.prefix = 0, -1, "", ""
        self.path: list[str] = []
        self.is_replaced = False  # Whether the parser is within a cell that has been replaced.
        self.pieces = ['<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n']

    def edit(self, source: IO[bytes]) -> Iterator[bytes]:
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = lambda text: self._put(escape(text, {"\r": "&#13;"}))
        while block := source.read(2**16):
            parser.Parse(block)
            yield "".join(self.pieces).encode()
            self.pieces.clear()
        parser.Parse(b"", True)
        yield "".join(self.pieces).encode()

    def _put(self, xml: str) -> None:
        if not self.is_replaced:
            self.pieces.append(xml)

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self.path.append(local := name.rpartition(":")[2])
        if self.path[1:] == ["sheetData"]:
            self.prefix = name.removesuffix(local)
        elif self.path[1:] == ["dimension"]:  # Streaming readers, pandas among them, see no cells outside this range.
            last = max([*self.lines[:1], *map(int, re.findall(r"\d+", attributes.get("ref", "1")))], default=1)
            attributes["ref"] = f"A1:{get_column_letter(self.width)}{last}"
        elif self.path[1:] == ["sheetData", "row"]:
            line = int(float(attributes.get("r", self.line + 1)))
            self._add_rows_before(line)
            self._begin_row(line)
            attributes = {key: value for key, value in attributes.items() if key != "spans"} | {"r": str(line)}
        elif self.cells and self.path[1:] == ["sheetData", "row", "c"]:
            letters = attributes.get("r", "").rstrip("0123456789")
            self.position = column_index_from_string(letters) - 1 if letters else self.position + 1
            self._add_cells_before(self.position)
            if self.line == self.layout.header_line and self.position == max(self.layout.positions.values()):
                self.style = attributes.get("s", "")  # New headers look like the last one.
            if self.position in self.cells:
                self._add_cell(self.position, attributes.get("s", self.style))
                self.is_replaced = True
        self._put(f"<{name}{''.join(f' {key}={quoteattr(value)}' for key, value in attributes.items())}>")

    def _end(self, name: str) -> None:
        if self.path[1:] == ["sheetData"]:
            self._add_rows_before(math.inf)
        elif self.path[1:] == ["sheetData", "row"]:
            self._add_cells_before(math.inf)
        self._put(f"</{name}>")
        self.is_replaced &= len(self.path) > 4
        self.path.pop()

    def _begin_row(self, line: int) -> None:
        self.line = line
        self.position = -1
        self.style = ""
        self.cells = dict(self.changes[self.lines.pop()]) if self.lines[-1:] == [line] else {}

    def _add_rows_before(self, line: float) -> None:
        """Adds the changed lines that the XML lacks."""
        while self.lines and self.lines[-1] < line:
            self._begin_row(self.lines[-1])
            self._put(f'<{self.prefix}row r="{self.line}">')
            self._add_cells_before(math.inf)
            self._put(f"</{self.prefix}row>")

    def _add_cells_before(self, end: float) -> None:
        for position in sorted(position for position in self.cells if position < end):
            self._add_cell(position, self.style)

    def _add_cell(self, position: int, style: str) -> None:
        kind, text = self.cells.pop(position)
        p = self.prefix
        inner = f"<{p}v>{text}</{p}v>"
        if kind == "s":
            kind = "inlineStr"
            inner = f'<{p}is><{p}t xml:space="preserve">{escape(text)}</{p}t></{p}is>'
        styled = f" s={quoteattr(style)}" if style else ""
        self._put(f'<{p}c r="{get_column_letter(position + 1)}{self.line}" t="{kind}"{styled}>{inner}</{p}c>')

"""Writes an Excel workbook: the user's own with more cells, or a new one."""

import datetime
import decimal
import io
import math
import re
from typing import Any

from graftlm.core.errors import GraftError
from graftlm.data.readers.xlsx import SheetTable
from graftlm.data.writers.cells import Output, UnfitCell, as_text, plain
from graftlm.data.writers.sheet_xml import Cell, Sheet

MAX_CHARACTERS = 32_767
MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_DIGITS = 15  # Excel shows zeros for the rest
_OTHER_FORMAT = "Write a .csv, .jsonl or .parquet file"

# What XML cannot hold or would alter, and the underscore of text that looks like an escape already.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def xlsx_bytes(output: Output) -> bytes:
    table = output.table
    width = table.width + len(output.added) if isinstance(table, SheetTable) else len(output.columns)
    if len(output.rows) >= MAX_ROWS or width > MAX_COLUMNS:
        raise GraftError(f"A sheet holds at most {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. {_OTHER_FORMAT}.")
    return _extended(output, table) if isinstance(table, SheetTable) else _new(output)


def _extended(output: Output, table: SheetTable) -> bytes:
    assert table.lines is not None
    sheet = Sheet(table.workbook, table.sheet)
    positions = table.positions | {column: table.width + offset for offset, column in enumerate(output.added)}
    for column in output.added:
        sheet.put(table.header_line, positions[column], _stored(column), style_of=max(table.positions.values()))
    for index, line in enumerate(table.lines):
        for column in output.given:
            if not output.is_new(index, column):
                continue
            if (line, positions[column]) in table.covered or sheet.has_formula(line, positions[column]):
                raise GraftError(
                    f"{table.where(index, column)}: the cell is merged or holds a formula, so it is not "
                    "overwritten. Clear it, or write the text to a new column."
                )
            sheet.put(line, positions[column], output.convert(index, column, _stored))
    return sheet.save()


def _new(output: Output) -> bytes:
    import openpyxl

    book = openpyxl.Workbook()
    page = book.active
    for position, column in enumerate(output.columns):
        _assign(page.cell(1, position + 1), column)
        for index in range(len(output.rows)):
            place = page.cell(index + 2, position + 1)
            output.convert(index, column, lambda cell, place=place: _assign(place, cell))  # type: ignore[misc]
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def _assign(place: Any, cell: Any) -> None:
    # A sheet knows no time zones and no dates before March 1900, so those are written as text.
    if isinstance(cell, datetime.date) and getattr(cell, "tzinfo", None) is None and cell.year > 1900:
        place.value = cell
    elif (stored := _stored(cell)).text:
        # The public setter would take "=1" for a formula, round to 16 digits, and cut escaped text short.
        place._value, place.data_type = stored.text, stored.type


def _stored(cell: Any) -> Cell:
    cell = plain(cell)
    if isinstance(cell, bool):
        return Cell("b", str(int(cell)))
    if isinstance(cell, int | float | decimal.Decimal) and _fits_a_number(cell):
        return Cell("n", str(cell))
    text = as_text(cell)
    if (length := len(text.encode("utf-16-le")) // 2) > MAX_CHARACTERS:
        raise UnfitCell(f"the cell has {length:,} characters, but xlsx holds {MAX_CHARACTERS:,}. {_OTHER_FORMAT}")
    return Cell("s", _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text))


def _fits_a_number(number: int | float | decimal.Decimal) -> bool:
    if isinstance(number, int):
        return abs(number) < 10**MAX_DIGITS
    return math.isfinite(number) and decimal.Decimal(str(number)) == decimal.Decimal(repr(float(number)))

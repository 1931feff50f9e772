"""Reads CSV and TSV. Cells stay text, as typed."""

import csv
import io
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from graftlm.core.errors import GraftError
from graftlm.data.readers.grid import Record, count_expected, fill_table, find_header
from graftlm.data.readers.text import Text
from graftlm.data.table import Table

# In a tie the earlier wins: a header holds a comma by accident far more often than a tab or a semicolon.
SEPARATORS = "\t;,|"
_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
DECLARED = re.compile(r'(?i)"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])')  # Excel's way to name the separator
GUESSED = "{}: read with the separator {!r}. If that is wrong, pass --separator."
LITERAL = "{}: its quotes do not enclose cells, so they were read as text."
_SAMPLE_RECORDS = 200
_limit_lock = threading.Lock()


@dataclass
class DelimitedTable(Table):
    """Remembers how the file was laid out, so that it can be written back alike."""

    headers: dict[str, str] = field(default_factory=dict)  # each column's header as typed
    newline: str = "\n"
    plain_utf8: bool = True
    flat = True


def read_delimited(text: Text, name: str, expect: Sequence[str], separator: str | None, usual: str) -> DelimitedTable:
    content, separator = text.content, named_separator(separator)
    if declared := DECLARED.match(content):
        separator = separator or declared[1]
        content = content[declared.end() :]  # its line end stays, so that line numbers hold

    table = DelimitedTable(name, [], [], plain_utf8=text.plain_utf8)
    table.newline = "\r\n" if re.match(r"[^\n]*\r\n", content) else "\n"
    table.delimiter = separator or guess_separator(content, expect, usual)
    if separator is None and table.delimiter != usual:
        table.notes.append(GUESSED.format(name, table.delimiter))

    records, start = _read_records(table, content, expect)
    if len(records[start].cells) == 1 and separator is None:
        records = _whole_lines(table, content, records, start)
    check_widths(table, records[start], records[start + 1 :])
    positions = fill_table(table, records, start)
    table.headers = {column: records[start].cells[position] for column, position in positions.items()}
    return table


def named_separator(given: str | None) -> str | None:
    separator = given and _NAMES.get(given.lower(), given)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise GraftError(f"--separator {separator!r} is not usable. Give one character, such as ';', or 'tab'.")
    return separator


def is_typed(content: str, separator: str) -> bool:
    """In `a, "b, c"`, as people type it, the quote only counts once the space is skipped."""
    spaced = re.match(rf"\s*[^\n{re.escape(separator)}]*{re.escape(separator)} ", content)
    return bool(spaced) and f'{separator} "' in content


def open_quote(name: str, line: int) -> GraftError:
    return GraftError(
        f"{name}, line {line}: a quote opens a cell but does not close at the cell's end. "
        'Put the whole cell in quotes, and double each quote inside it ("").'
    )


@contextmanager
def field_limit(characters: int) -> Iterator[None]:
    with _limit_lock:  # the limit belongs to the whole process
        previous = csv.field_size_limit(characters)
        try:
            yield
        finally:
            csv.field_size_limit(previous)


def _parse(content: str, separator: str, limit: int | None = None, **dialect: Any) -> tuple[list[Record], int | None]:
    """The records, and the line of the one whose quotes stopped the parse, if any."""
    reader = csv.reader(io.StringIO(content, newline=""), delimiter=separator, **dialect)
    records, line = [], 1
    with field_limit(2**31 - 1):
        try:
            for cells in islice(reader, limit):
                records.append(Record(line, cells))
                line = reader.line_num + 1
        except csv.Error:
            return records, line
    return records, None


def guess_separator(content: str, expect: Sequence[str], usual: str) -> str:
    def score(separator: str) -> tuple[float, ...]:
        records, _ = _parse(content, separator, _SAMPLE_RECORDS)
        if (start := find_header(records, expect)) is None:
            return (0, 1) if separator in content else (0, 0)
        header = records[start]
        matches = count_expected(header, expect)
        if len(header.cells) == 1:
            return (matches, 0, separator == usual)
        widths = [len(record.cells) for record in records[start + 1 :] if not record.blank]
        fitting = widths.count(len(header.cells)) / len(widths) if widths else 0
        titles = sum(not record.blank for record in records[:start])
        return (matches, 1, fitting > 0.5, -titles, fitting)

    return max(SEPARATORS, key=score)


def _read_records(table: Table, content: str, expect: Sequence[str]) -> tuple[list[Record], int]:
    """All records, and the header's index."""
    separator = table.delimiter or ","
    records, broken = _parse(content, separator, strict=True, skipinitialspace=is_typed(content, separator))
    if separator == "\t" and (broken or any("\t" in cell for record in records for cell in record.cells)):
        # Many programs write TSV without any quoting. Rows of one width show that this is such a file.
        literal, _ = _parse(content, separator, quoting=csv.QUOTE_NONE)
        if len({len(record.cells) for record in literal if record.cells}) == 1 and (
            broken or len(literal) > len(records)
        ):
            records, broken = literal, None
            table.notes.append(LITERAL.format(table.name))
    if broken:
        raise open_quote(table.name, broken)
    if (start := find_header(records, expect)) is None:
        raise GraftError(f"{table.name} is empty. Give a table with a header and a row for each example.")
    return records, start


def _whole_lines(table: Table, content: str, records: list[Record], start: int) -> list[Record]:
    """Under a header with no separator, commas are text: lists are typed so, and Excel saves them so in Europe."""
    split = [record for record in records[start + 1 :] if len(record.cells) > 1]
    if not split:
        return records
    lines = io.StringIO(content, newline="").readlines()
    if any(lines[record.line - 1].startswith('"') or "\n" in "".join(record.cells) for record in split):
        return records  # a quoted cell beside another one is an extra field
    table.notes.append(
        f"{table.name}: the header names one column, so {table.delimiter!r} was read as part of the cell in "
        f"{len(split)} row(s), from line {split[0].line}."
    )
    whole = {record.line: Record(record.line, [lines[record.line - 1].rstrip("\r\n")]) for record in split}
    return [whole.get(record.line, record) for record in records]


def check_widths(table: Table, header: Record, records: Sequence[Record]) -> None:
    body = [record for record in records if not record.blank]
    least, most = header.filled[-1] + 1, len(header.cells)
    # A separator at the end of every row is a habit. At the end of only some, it may be a row that shifted.
    if len({len(record.cells) for record in body}) == 1 and all(record.filled[-1] < most for record in body):
        most = max(most, len(body[0].cells))
    for record in body:
        if not least <= len(record.cells) <= most:
            fix = (
                f"Put quotes around a cell that holds {table.delimiter!r}"
                if len(record.cells) > most
                else f"Add {table.delimiter!r} for each empty cell, and put quotes around a cell with a line break"
            )
            raise GraftError(
                f"{table.name}, line {record.line}: the row has {len(record.cells)} field(s), but the header "
                f"(line {header.line}) has {len(header.cells)}. {fix}, or name another separator with --separator."
            )

"""CSV and TSV. Cells stay text as typed, whereas pandas and datasets would retype labels such as NA and 007."""

import csv
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import IO, Any

from graftlm.core.messages import GraftError, warn
from graftlm.data.formats.base import Format, Output, as_text, register
from graftlm.data.grid import Record, count_expected, find_columns, find_header, grid_rows
from graftlm.data.table import EMPTY, NumberedRow, Table
from graftlm.data.table_file import TableFile, suffix_of

# In a tie the earlier wins: a header holds a comma by accident far more often than a tab or a semicolon.
SEPARATORS = "\t;,|"
MAX_LINE = 2**28  # In characters. An unclosed quote or a lack of line ends must not pull a whole file into memory.
_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_DECLARED = re.compile(r'(?i)\A"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])')  # This is Excel's way to name the separator.
_FORMULA = re.compile(r"\s*[=+\-@]\s*\S")
_NUMBER = re.compile(r"\s*[-+]\d+([.,]\d+)?([eE][-+]?\d+)?%?\s*")
_limit_lock = threading.Lock()


@dataclass
class Layout:
    headers: dict[str, str] = field(default_factory=dict)  # Each column's header as it was typed.
    newline: str = "\n"
    plain_utf8: bool = True


class _OpenQuote(GraftError):
    """A cell's quotes do not fit the dialect that was tried."""


def read(source: TableFile, table: Table) -> Iterator[NumberedRow]:
    """What only the whole file can show is settled by a pass of its own, before the first row is yielded."""
    usual, declared = "\t" if source.suffix == ".tsv" else ",", _DECLARED.match(source.text.head)
    named = _named_separator(source.reading.separator) or (declared[1] if declared else None)
    separator = table.delimiter = named or max(SEPARATORS, key=partial(_separator_score, source, usual))
    if not named and separator != usual:
        table.notes.append(f"{table.name}: read with the separator {separator!r}. If that is wrong, pass --separator.")

    records = partial(_parse, source, separator, strict=True, skipinitialspace=_has_spaced_quotes(source, separator))
    if separator == "\t" and _quotes_are_text(source, records()):
        records = partial(_parse, source, separator, quoting=csv.QUOTE_NONE)
        table.notes.append(f"{table.name}: its quotes do not enclose cells, so they were read as text.")
    if (header := find_header(records(), source.expect)) is None:
        raise GraftError(EMPTY.format(table.name))
    as_lines = len(header.cells) == 1 and not named and _separators_are_text(table, header, records())

    def body() -> Iterator[Record]:
        for record in records():
            if record.line > header.line:
                is_split = as_lines and len(record.cells) > 1
                yield Record(record.line, [record.text.rstrip("\r\n")]) if is_split else record

    positions = find_columns(table, header, records())
    newline = "\r\n" if re.match(r"[^\n]*\r\n", source.text.head) else "\n"
    table.layout = Layout({name: header.cells[at] for name, at in positions.items()}, newline, source.text.plain_utf8)
    yield from grid_rows(table, header, _with_checked_widths(table, header, body), positions)


def _named_separator(option: str | None) -> str | None:
    separator = option and _NAMES.get(option.lower(), option)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise GraftError(f"--separator {separator!r} is not usable. Give one character, such as ';', or 'tab'.")
    return separator


def _parse(source: TableFile, separator: str, **dialect: Any) -> Iterator[Record]:
    lines = source.text.lines(MAX_LINE)
    lines, typed = tee(_DECLARED.sub("", line) if index == 0 else line for index, line in enumerate(lines))
    reader, line = csv.reader(lines, delimiter=separator, **dialect), 1
    while True:
        with _limit_lock:  # The limit on a cell's length belongs to the whole process.
            previous = csv.field_size_limit(MAX_LINE)
            try:
                cells = next(reader, None)
            except csv.Error:
                raise _OpenQuote(
                    f"{source.name}, line {line}: a quote opens a cell but does not close at the cell's end. "
                    'Put the whole cell in quotes, and double each quote inside it ("").'
                ) from None
            finally:
                csv.field_size_limit(previous)
        if cells is None:
            return
        yield Record(line, cells, "".join(islice(typed, reader.line_num + 1 - line)))
        line = reader.line_num + 1


def _separator_score(source: TableFile, usual: str, separator: str) -> tuple[float, ...]:
    records = list[Record]()
    with suppress(_OpenQuote):
        records.extend(islice(_parse(source, separator), 200))
    if (header := find_header(records, source.expect)) is None:
        return (0, separator in source.text.head)
    matches = count_expected(header, source.expect)
    if len(header.cells) == 1:
        return (matches, 0, separator == usual)
    widths = [len(record.cells) for record in records if record.line > header.line and not record.blank]
    fitting = widths.count(len(header.cells)) / len(widths) if widths else 0
    titles = sum(record.line < header.line and not record.blank for record in records)
    return (matches, 1, fitting > 0.5, -titles, fitting)


def _has_spaced_quotes(source: TableFile, separator: str) -> bool:
    """In `a, "b, c"`, as people type it, the quote only counts once the space is skipped."""
    head, escaped = _DECLARED.sub("", source.text.head), re.escape(separator)
    spaced_header = re.match(rf"\s*[^\n{escaped}]*{escaped} ", head)
    return bool(spaced_header) and any(f'{separator} "' in line for line in source.text.lines(MAX_LINE))


def _quotes_are_text(source: TableFile, quoted: Iterable[Record]) -> bool:
    """Many programs write TSV without quoting. Its lines then have one width, and a stray quote swallows rows."""
    widths = Counter(len(record.cells) for record in _parse(source, "\t", quoting=csv.QUOTE_NONE))
    if len(widths.keys() - {0}) != 1:
        return False
    try:
        has_tab = Counter("\t" in "".join(record.cells) for record in quoted)
    except _OpenQuote:
        return True
    return has_tab[True] > 0 and has_tab.total() < widths.total()


def _separators_are_text(table: Table, header: Record, records: Iterable[Record]) -> bool:
    """Under a header with no separator, commas are text: lists are typed so, and Excel saves them so in Europe."""
    count = first = 0
    for record in records:
        if record.line > header.line and len(record.cells) > 1:
            if record.text.startswith('"') or "\n" in "".join(record.cells):
                return False  # A quoted cell beside another one is an extra field.
            count, first = count + 1, first or record.line
    if count:
        table.notes.append(
            f"{table.name}: the header names one column, so {table.delimiter!r} was read as part of the cell in "
            f"{count} row(s), from line {first}."
        )
    return count > 0


def _with_checked_widths(table: Table, header: Record, body: Callable[[], Iterator[Record]]) -> Iterator[Record]:
    least, most = header.filled[-1] + 1, len(header.cells)
    # A separator at the end of every row is a habit. At the end of only some, it may be a row that shifted.
    width = next((len(record.cells) for record in body() if not record.blank), 0)
    if width > most and all(row.blank or (len(row.cells) == width and row.filled[-1] < most) for row in body()):
        most = width
    for record in body():
        if not least <= len(record.cells) <= most and not record.blank:
            fix = (
                f"Put quotes around a cell that holds {table.delimiter!r}"
                if len(record.cells) > most
                else f"Add {table.delimiter!r} for each empty cell, and put quotes around a cell with a line break"
            )
            raise GraftError(
                f"{table.name}, line {record.line}: the row has {len(record.cells)} field(s), but the header "
                f"(line {header.line}) has {len(header.cells)}. {fix}, or name another separator with --separator."
            )
        yield record


def write(output: Output, file: IO[bytes], separator: str | None = None) -> None:
    table, guarded = output.table, 0
    separator = separator or ("," if suffix_of(Path(table.name)) == ".tsv" else table.delimiter or ",")
    layout = table.layout if isinstance(table.layout, Layout) else Layout()
    # Any separator in a header is quoted, so that no reader has to guess which one is meant.
    header = separator.join(_quote(layout.headers.get(name, name), SEPARATORS + separator) for name in output.columns)
    # A file that was not plain UTF-8 probably came from Excel, which needs the mark to recognise UTF-8.
    file.write((header + layout.newline).encode("utf-8" if layout.plain_utf8 else "utf-8-sig"))
    for row in output:
        cells = []
        for column in output.columns:
            text = row.convert(column, as_text)
            is_new_text = column in row.new and isinstance(row.cells[column], str)
            if is_new_text and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
                text = f"'{text}"
                guarded += 1
            cells.append(_quote(text, separator))
        line = separator.join(cells) or '""'  # Readers would skip an empty line.
        file.write((line + layout.newline).encode())
    if guarded:
        warn(
            f"{guarded} new cell(s) start with =, +, - or @, and got a leading apostrophe so that a spreadsheet does "
            "not run them as formulas. For the exact text, write an .xlsx, .jsonl or .parquet file."
        )


def _quote(text: str, separators: str) -> str:
    if any(character in text for character in f'{separators}"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text


register(Format("CSV", (".csv",), read, write))
register(Format("TSV", (".tsv",), read, partial(write, separator="\t")))

"""CSV and TSV. Cells stay text as typed, whereas pandas and datasets would retype labels such as NA and 007."""

import csv
import io
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, dropwhile, islice
from typing import Any

from graftlm.core.errors import DataError, SettingError
from graftlm.tables.io.formats.base import Format, register
from graftlm.tables.io.formats.csv_writer import SEPARATORS, CsvFile, write
from graftlm.tables.io.grid import Record, choose_header, count_expected, find_columns, grid_rows
from graftlm.tables.io.table_file import START_BYTES, TableFile, empty_file
from graftlm.tables.table import MAX_COLUMNS, NumberedRow, Table, check_width

MAX_LINE = 50_000_000  # In characters. An unclosed quote or a lack of line ends must not pull a whole file into memory.
WIDE_LINE = 1_000_000  # In cells.
_QUOTED = re.compile(r'"[^"]*(?:"|\Z)')
_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_DECLARED = re.compile(r'(?i)\A"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])')  # This is Excel's way to name the separator.
_limit_lock = threading.Lock()


class _OpenQuote(DataError):
    """A cell's quotes do not fit the dialect that was tried."""


def read(source: TableFile, table: Table) -> Iterator[NumberedRow]:
    """What only the whole file can show is settled by a pass of its own, before the first row is yielded."""
    usual, declared = "\t" if source.suffix == ".tsv" else ",", _DECLARED.match(source.text.head)
    named = _named_separator(source.reading.separator) or (declared[1] if declared else None)
    separator = table.delimiter = named or _best_separator(source, usual)
    if not named and separator != usual:
        table.add_note(f"read with the separator {separator!r}.", "If that is wrong, pass --separator.", "separator")

    is_spaced = _has_spaced_quotes(source, separator)
    records = partial(_parse, source, separator, strict=True, skipinitialspace=is_spaced)
    may_be_unquoted = separator in "\t|" and "quotes" not in source.reading.as_is
    if is_unquoted := may_be_unquoted and _quotes_are_text(source, separator, records()):
        records = partial(_parse, source, separator, quoting=csv.QUOTE_NONE)
        table.add_note("its quotes do not enclose cells, so they were read as text.", "--as-is quotes turns that off.")
    if (header := choose_header(records(), source.request)) is None:
        raise empty_file(table.name)

    def body() -> Iterator[Record]:
        return dropwhile(lambda record: record.line <= header.line, records())

    def lines() -> Iterator[Record]:
        return (Record(at.line, [text]) if len(at.cells) > 1 else at for at, text in _with_first_lines(source, body()))

    as_lines = len(header.cells) == 1 and not named and _separators_are_text(table, _with_first_lines(source, body()))
    positions = find_columns(table, header, records())
    table.layout = CsvFile(source.text, separator, records, header, positions, is_spaced, is_unquoted, as_lines)
    yield from grid_rows(table, header, _with_checked_widths(table, header, lines if as_lines else body), positions)


def _named_separator(option: str | None) -> str | None:
    separator = option and _NAMES.get(option.lower(), option)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        fix = "Give --separator one character, such as ';', or 'tab'."
        raise SettingError(f"The separator {separator!r} is not usable.", fix, "separator")
    return separator


def _parse(source: TableFile, separator: str, only_head: bool = False, **dialect: Any) -> Iterator[Record]:
    lines = io.StringIO(source.text.head, newline="") if only_head else _of_sound_width(source, separator)
    reader = csv.reader(chain([_DECLARED.sub("", next(lines, ""))], lines), delimiter=separator, **dialect)
    return chain.from_iterable(_batches(source, reader))


def _batches(source: TableFile, reader: Any) -> Iterator[list[Record]]:
    line = 1
    while True:
        records, fault = [], ""
        with _limit_lock:  # The limit on a cell's length belongs to the whole process.
            previous = csv.field_size_limit(MAX_LINE)
            try:
                for cells in islice(reader, 32):
                    records.append(tuple.__new__(Record, (line, cells)))  # Its constructor is slow.
                    line = reader.line_num + 1
            except csv.Error as error:
                fault = str(error)
            finally:
                csv.field_size_limit(previous)
        yield records
        place = f"{source.name}, line {line}"
        if "limit" in fault:  # The csv module has one class for all its errors.
            fix = "Shorten it, or close the quote that opens it."
            raise DataError(f"{place}: a cell has over {MAX_LINE:,} characters, which is the limit.", fix)
        if fault:
            fix = 'Put the whole cell in quotes, and double each quote inside it ("").'
            raise _OpenQuote(f"{place}: a quote opens a cell but does not close at the cell's end.", fix)
        if not records:
            return


def _of_sound_width(source: TableFile, separator: str) -> Iterator[str]:
    """Refuses a line of millions of cells before it is split, which would take gigabytes."""
    for line in source.text.lines(MAX_LINE):
        if len(line) > WIDE_LINE and (cells := _QUOTED.sub("", line).count(separator)) > WIDE_LINE:
            check_width(cells, source.name)
        yield line


def _with_first_lines(source: TableFile, records: Iterable[Record]) -> Iterator[tuple[Record, str]]:
    """Yields each record with its first line, as that was typed."""
    lines = enumerate(source.text.lines(MAX_LINE), 1)
    for record in records:
        yield record, next((text for number, text in lines if number == record.line), "").rstrip("\r\n")


def _best_separator(source: TableFile, usual: str) -> str:
    present = [separator for separator in SEPARATORS if separator == usual or separator in source.text.head]
    scores = {separator: _separator_score(source, usual, separator) for separator in present} if present[1:] else {}
    best = max(scores, key=scores.__getitem__, default=usual)
    has_names = bool(scores and scores[best][0])  # Without a header, commas in the text could pass for separators.
    return best if has_names else source.request.recipe.separator or best


def _separator_score(source: TableFile, usual: str, separator: str) -> tuple[float, ...]:
    start = islice(_parse(source, separator, only_head=True), 200)
    records = [Record(line, cells[: MAX_COLUMNS + 1]) for line, cells in start]
    if len(source.start) == START_BYTES and 2 < len(records) < 200:
        records.pop()  # The start of a longer file ends within a record.
    if (header := choose_header(records, source.request)) is None:
        return (0, separator in source.text.head)
    matches = count_expected(header, source.expect) if header.line else 0
    if len(header.cells) == 1:
        return (matches, 0, separator == usual)
    widths = [len(record.cells) for record in records if record.line > header.line and not record.blank]
    fitting = widths.count(len(header.cells)) / len(widths) if widths else 0
    titles = sum(record.line < header.line and not record.blank for record in records)
    in_prose = not matches and any(cell.startswith(" ") for record in records[:1] for cell in record.cells[1:])
    return (matches, 1, fitting > 0.5, -titles, fitting, not in_prose)


def _has_spaced_quotes(source: TableFile, separator: str) -> bool:
    """In `a, "b, c"`, as people type it, the quote only counts once the space is skipped."""
    head, escaped = _DECLARED.sub("", source.text.head), re.escape(separator)
    spaced_header = re.match(rf"\s*[^\n{escaped}]*{escaped} ", head)
    return bool(spaced_header) and any(f'{separator} "' in line for line in source.text.lines(MAX_LINE))


def _quotes_are_text(source: TableFile, separator: str, quoted: Iterable[Record]) -> bool:
    """Many programs write tabs or bars without quoting. The lines then have one width, and a quote swallows rows."""
    widths, cells = Counter[int](), Counter[str]()
    for _, row in _parse(source, separator, quoting=csv.QUOTE_NONE):
        widths[len(row)] += 1
        if '"' in "".join(row):
            cells.update(_use_of_quotes(cell) for cell in row if '"' in cell)
    if len(widths.keys() - {0}) != 1 or not cells.keys() - {"inside"}:
        return False
    try:
        has_separator = Counter(separator in "".join(record.cells) for record in quoted)
    except _OpenQuote:
        return True
    if has_separator.total() < widths.total():
        return has_separator[True] > 0
    # A program that quotes would have doubled a quote inside a cell. Nor would it quote just a few cells for no reason,
    # though spreadsheets do that for a comma in a TSV file.
    is_rare = separator == "|" and cells["around"] < widths.total() / 2
    return not cells["doubled"] and (cells["inside"] > 0 or is_rare)


def _use_of_quotes(cell: str) -> str:
    if not cell.lstrip().startswith('"'):
        return "inside"
    return "doubled" if '""' in cell else "around"


def _separators_are_text(table: Table, records: Iterable[tuple[Record, str]]) -> bool:
    """Under a header with no separator, commas are text: lists are typed so, and Excel saves them so in Europe."""
    count = first = 0
    for record, text in records:
        if len(record.cells) > 1:
            if text.startswith('"') or "\n" in "".join(record.cells):
                return False  # A quoted cell beside another one is an extra field.
            count, first = count + 1, first or record.line
    if count:
        where = f"in {count} row(s), from line {first}"
        table.add_note(f"the header names one column, so {table.delimiter!r} was read as part of the cell {where}.")
    return count > 0


def _with_checked_widths(table: Table, header: Record, body: Callable[[], Iterator[Record]]) -> Iterator[Record]:
    least, most = header.filled[-1] + 1, len(header.cells)
    # A separator at the end of every row is a habit. At the end of only some, it may be a row that shifted.
    width = next((len(record.cells) for record in body() if not record.blank), 0)
    if width > most and all(row.blank or (len(row.cells) == width and row.filled[-1] < most) for row in body()):
        most = width
    for record in body():
        if not least <= len(record.cells) <= most and not record.blank:
            names = f"the header (line {header.line}) has" if header.line else "the given header has"
            fault = f"line {record.line}: the row has {len(record.cells)} field(s), but {names} {len(header.cells)}."
            fix = f"Put quotes around a cell that holds {table.delimiter!r}."
            if len(record.cells) < least:
                fix = f"Add {table.delimiter!r} for each empty cell, and put quotes around a cell with a line break."
            fix += f" Or name another separator with --separator. {table.no_header}"
            raise DataError(f"{table.name}, {fault}", fix.rstrip(), "separator")
        yield record


register(Format("CSV", (".csv",), read, write))
register(Format("TSV", (".tsv",), read, partial(write, separator="\t")))

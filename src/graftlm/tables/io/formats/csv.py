"""CSV and TSV. A file that is filled keeps all its other bytes.

Cells stay text as typed, whereas pandas and datasets would retype labels such as NA and 007.
"""

import csv
import io
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from typing import IO, Any

from graftlm.core.cells import Formatted
from graftlm.core.errors import DataError, OutputError, Remark, SettingError
from graftlm.core.messages import warn
from graftlm.tables.io.formats.base import Format, OutputRow, OutputTable, register
from graftlm.tables.io.grid import GridRow, choose_header, count_expected, find_columns, grid_rows
from graftlm.tables.io.splicing import Splice, write_spliced
from graftlm.tables.io.table_file import START_BYTES, TableFile, Text, empty_file, suffix_of
from graftlm.tables.table import MAX_COLUMNS, NumberedRow, Table, check_width
from graftlm.tables.values.plain import as_text

MAX_LINE = 50_000_000  # In characters. An unclosed quote or a lack of line ends must not pull a whole file into memory.
WIDE_LINE = 1_000_000  # In cells.
_QUOTED = re.compile(r'"[^"]*(?:"|\Z)')
_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_DECLARED = re.compile(r'(?i)\A"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])')  # This is Excel's way to name the separator.
_limit_lock = threading.Lock()
# In a tie the earlier wins: a header holds a comma by accident far more often than a tab or a semicolon.
SEPARATORS = "\t;,|"
_FORMULA = re.compile(r"\s*[=+\-@]\s*\S")
_NUMBER = re.compile(r"\s*[-+]\d+([.,]\d+)?([eE][-+]?\d+)?%?\s*")


class _OpenQuote(DataError):
    """A cell's quotes do not fit the dialect that was tried."""


class CsvFile:
    """A file's dialect and header, which its writer needs too. What only the whole file can show takes a pass."""

    def __init__(self, source: TableFile, table: Table) -> None:
        self.text = source.text
        usual = "\t" if source.suffix == ".tsv" else ","
        declared = _DECLARED.match(source.text.head)
        named = _named_separator(source.reading.separator) or (declared[1] if declared else None)
        self.separator = table.delimiter = separator = named or _best_separator(source, usual)
        if not named and separator != usual:
            fix = "If that is wrong, pass --separator."
            table.add_note(f"read with the separator {separator!r}.", fix, "separator")
        self.has_spaced_quotes = _has_spaced_quotes(source, separator)
        self.records = partial(_parse, source, separator, strict=True, skipinitialspace=self.has_spaced_quotes)
        may_be_unquoted = separator in "\t|" and "quotes" not in source.reading.as_is
        self.quotes_are_text = may_be_unquoted and _quotes_are_text(source, separator, self.records())
        if self.quotes_are_text:
            self.records = partial(_parse, source, separator, quoting=csv.QUOTE_NONE)
            fix = "--as-is quotes turns that off."
            table.add_note("its quotes do not enclose cells, so they were read as text.", fix)
        if (header := choose_header(self.records(), source.request)) is None:
            raise empty_file(table.name)
        self.header = header
        self.separators_are_text = len(header.cells) == 1 and not named and _separators_are_text(table, self._typed())
        self.positions = find_columns(table, header, self.records())  # Each column's place among a line's cells.

    def body(self) -> Iterator[GridRow]:
        if self.separators_are_text:
            return (GridRow(at.line, [text]) if len(at.cells) > 1 else at for at, text in self._typed())
        return self._below_header()

    def _below_header(self) -> Iterator[GridRow]:
        return dropwhile(lambda record: record.line <= self.header.line, self.records())

    def _typed(self) -> Iterator[tuple[GridRow, str]]:
        """Yields each record below the header with its first line, as that was typed."""
        lines = enumerate(self.text.lines(MAX_LINE), 1)
        for record in self._below_header():
            yield record, next((text for number, text in lines if number == record.line), "").rstrip("\r\n")


def read(source: TableFile, table: Table) -> Iterator[NumberedRow]:
    file = table.layout = CsvFile(source, table)
    yield from grid_rows(table, file.header, _with_checked_widths(table, file.header, file.body), file.positions)


def _named_separator(option: str | None) -> str | None:
    separator = option and _NAMES.get(option.lower(), option)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        fix = "Give --separator one character, such as ';', or 'tab'."
        raise SettingError(f"The separator {separator!r} is not usable.", fix, "separator")
    return separator


def _parse(source: TableFile, separator: str, only_head: bool = False, **dialect: Any) -> Iterator[GridRow]:
    lines = io.StringIO(source.text.head, newline="") if only_head else _of_sound_width(source, separator)
    reader = csv.reader(chain([_DECLARED.sub("", next(lines, ""))], lines), delimiter=separator, **dialect)
    return chain.from_iterable(_batches(source, reader))


def _batches(source: TableFile, reader: Any) -> Iterator[list[GridRow]]:
    line = 1
    while True:
        records, fault = [], ""
        with _limit_lock:  # The limit on a cell's length belongs to the whole process.
            previous = csv.field_size_limit(MAX_LINE)
            try:
                for cells in islice(reader, 32):
                    records.append(tuple.__new__(GridRow, (line, cells)))  # Its constructor is slow.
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


def _best_separator(source: TableFile, usual: str) -> str:
    present = [separator for separator in SEPARATORS if separator == usual or separator in source.text.head]
    scores = {separator: _separator_score(source, usual, separator) for separator in present} if present[1:] else {}
    best = max(scores, key=scores.__getitem__, default=usual)
    has_names = bool(scores and scores[best][0])  # Without a header, commas in the text could pass for separators.
    return best if has_names else source.request.recipe.separator or best


def _separator_score(source: TableFile, usual: str, separator: str) -> tuple[float, ...]:
    start = islice(_parse(source, separator, only_head=True), 200)
    records = [GridRow(line, cells[: MAX_COLUMNS + 1]) for line, cells in start]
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
    head = _DECLARED.sub("", source.text.head)
    escaped = re.escape(separator)
    spaced_header = re.match(rf"\s*[^\n{escaped}]*{escaped} ", head)
    return bool(spaced_header) and any(f'{separator} "' in line for line in source.text.lines(MAX_LINE))


def _quotes_are_text(source: TableFile, separator: str, quoted: Iterable[GridRow]) -> bool:
    """Many programs write tabs or bars without quoting. The lines then have one width, and a quote swallows rows."""
    widths = Counter[int]()
    cells = Counter[str]()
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


def _separators_are_text(table: Table, records: Iterable[tuple[GridRow, str]]) -> bool:
    """Under a header with no separator, commas are text: lists are typed so, and Excel saves them so in Europe."""
    count = first = 0
    for record, text in records:
        if len(record.cells) > 1:
            if text.startswith('"') or "\n" in "".join(record.cells):
                return False  # A quoted cell beside another one is an extra field.
            count += 1
            first = first or record.line
    if count:
        where = f"in {count} row(s), from line {first}"
        table.add_note(f"the header names one column, so {table.delimiter!r} was read as part of the cell {where}.")
    return count > 0


def _with_checked_widths(table: Table, header: GridRow, body: Callable[[], Iterator[GridRow]]) -> Iterator[GridRow]:
    least = header.filled[-1] + 1
    most = len(header.cells)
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


def write(output: OutputTable, file: IO[bytes], separator: str | None = None) -> None:
    table, layout = output.table, output.table.layout
    if output.in_place or not (separator or suffix_of(Path(table.name)) == ".tsv"):
        separator = table.delimiter
    separator = separator or ","
    guarded = 0
    characters = set[str]()
    for text, is_guarded in (_new_text(row, column) for row in output for column in row.new):
        guarded += is_guarded
        characters.update(text)
    if isinstance(layout, CsvFile) and layout.separator == separator:
        # A file without quoting cannot hold such a text, so its own quotes are then escaped too.
        starts_quoting = layout.quotes_are_text and not characters.isdisjoint(f"{separator}\r\n")
        to_utf8 = _needs_utf8(layout.text, "".join([*sorted(characters), *output.added]), bool(output.in_place))
        write_spliced(layout.text, _splices(output, layout, starts_quoting), file, to_utf8)
    else:
        _write_anew(output, file, separator)
    if guarded:
        finding = f"{guarded} new cell(s) start with =, +, - or @, and got a leading apostrophe so that a spreadsheet"
        fix = "For the exact text, write an .xlsx, .jsonl or .parquet file."
        warn(Remark(f"{finding} does not run them as formulas.", fix, "formula_guard"))


def _write_anew(output: OutputTable, file: IO[bytes], separator: str) -> None:
    layout = output.table.layout
    # Excel, which makes the files in other encodings, needs the mark to recognise UTF-8.
    mark = "\ufeff" if isinstance(layout, CsvFile) and layout.text.encoding not in ("ascii", "utf-8") else ""
    file.write(f"{mark}{separator.join(_names(output.columns, separator))}\n".encode())
    for row in output:
        texts = (_new_text(row, name)[0] if name in row.new else row.convert(name, as_text) for name in output.columns)
        line = separator.join(_quote(text, separator) for text in texts) or '""'  # Readers would skip an empty line.
        file.write(f"{line}\n".encode())


def _needs_utf8(text: Text, new: str, in_place: bool) -> bool:
    """A file that is all ASCII needs it too for any other character, or Excel would read that in its own code page."""
    try:
        new.encode(text.encoding)
    except UnicodeEncodeError as error:
        lack = f"A new text has the character {new[error.start]!r}, which {text.encoding} lacks"
        if text.is_guessed and in_place:  # After a wrong guess, this would garble the only copy of the other cells.
            raise OutputError(
                f"{lack}, and that seems to be the encoding of {text.source.name}.",
                f"If it is, pass --encoding {text.encoding} to have the file saved as UTF-8, with --resume if it "
                "applies. Or write another file.",
                "output_encoding",
            ) from None
        if text.encoding != "ascii":
            warn(f"{lack}, so the table was written in UTF-8.")
        return True
    return False


def _splices(output: OutputTable, layout: CsvFile, starts_quoting: bool) -> Iterator[Splice]:
    separator = layout.separator
    header = layout.header
    added = output.added
    width = len(header.cells)
    rows = iter(output)
    row = next(rows, None)
    lacks_header = bool(added) and not header.line
    positions = layout.positions | {name: width + offset for offset, name in enumerate(added)}
    for record, start, cells in _typed_records(layout):
        typed = separator.join(cells)
        new = {}
        if row and row.line == record.line:
            new = {positions[name]: _new_text(row, name)[0] for name in row.new}
            row = next(rows, None)
        if starts_quoting or (layout.separators_are_text and added and len(record.cells) > 1):
            cells = [_quote(cell, separator) for cell in cells]
        if new or (added and record.cells and record.line >= header.line):
            cells += [""] * (width - len(cells))
            is_header = record.line == header.line or (width > 1 and record.cells == header.cells)
            cells[width:width] = _names(added, separator) if is_header else [""] * len(added)
            for position, text in new.items():
                cells[position] = text if layout.quotes_are_text and not starts_quoting else _quote(text, separator)
        line = separator.join(cells) or ('""' if new else "")
        if lacks_header and (new or record.cells):
            end = "\r\n" if "\r\n" in layout.text.head else "\n"
            line, lacks_header = separator.join(_names([*header.cells, *added], separator)) + end + line, False
        if line != typed:
            yield Splice(start, start + len(typed), line)


def _typed_records(layout: CsvFile) -> Iterator[tuple[GridRow, int, list[str]]]:
    """Yields each record with its offset in the text, and with its cells as they were typed."""
    plain = rf"[^{re.escape(layout.separator)}\r\n]*"
    spaces = " *" if layout.has_spaced_quotes else ""
    cell = re.compile(plain if layout.quotes_are_text else rf'{spaces}"[^"]*+(?:""[^"]*+)*+"|{plain}')
    lines = layout.text.lines()
    start = 0
    for record, following in pairwise(chain(layout.records(), [None])):
        assert record
        text = "".join(islice(lines, following and following.line - record.line))
        cells = list[str]()
        end = -1
        while len(cells) < len(record.cells) and (found := cell.match(text, end + 1)):
            cells.append(found[0])
            end = found.end()
        yield record, start, [text[:end]] if layout.separators_are_text and cells else cells
        start += len(text)


def _new_text(row: OutputRow, column: str) -> tuple[str, bool]:
    """Returns a new cell's text, and whether it got an apostrophe so that a spreadsheet does not run it."""
    if isinstance(new := row.cells[column], Formatted):  # A number keeps its digits, unless only a format showed them.
        return row.convert(column, as_text) if new.number_format else new, False
    text = row.convert(column, as_text)
    is_formula = isinstance(new, str) and bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text, is_formula


def _names(columns: Sequence[str], separator: str) -> list[str]:
    """Any separator in a header is quoted, so that no reader has to guess which one is meant."""
    return [_quote(name, SEPARATORS + separator) for name in columns]


def _quote(text: str, separators: str) -> str:
    if any(character in text for character in f'{separators}"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text


register(Format("CSV", (".csv",), read, write))
register(Format("TSV", (".tsv",), read, partial(write, separator="\t")))

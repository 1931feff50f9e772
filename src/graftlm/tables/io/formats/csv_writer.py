"""Writes a table as the user's own CSV file with some cells set, or as a new one."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO

from graftlm.core.cells import Formatted
from graftlm.core.errors import OutputError, Remark
from graftlm.core.messages import warn
from graftlm.tables.io.formats.base import OutputRow, OutputTable
from graftlm.tables.io.grid import Record
from graftlm.tables.io.splicing import Splice, write_spliced
from graftlm.tables.io.table_file import Text, suffix_of
from graftlm.tables.values.plain import as_text

# In a tie the earlier wins: a header holds a comma by accident far more often than a tab or a semicolon.
SEPARATORS = "\t;,|"
_FORMULA = re.compile(r"\s*[=+\-@]\s*\S")
_NUMBER = re.compile(r"\s*[-+]\d+([.,]\d+)?([eE][-+]?\d+)?%?\s*")


@dataclass
class CsvFile:
    """How the file was read."""

    text: Text
    separator: str
    records: Callable[[], Iterator[Record]]
    header: Record
    positions: dict[str, int]  # Each column's place among the cells of a line.
    has_spaced_quotes: bool
    quotes_are_text: bool
    separators_are_text: bool


def write(output: OutputTable, file: IO[bytes], separator: str | None = None) -> None:
    table, layout = output.table, output.table.layout
    if output.in_place or not (separator or suffix_of(Path(table.name)) == ".tsv"):
        separator = table.delimiter
    separator = separator or ","
    guarded, characters = 0, set[str]()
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
    separator, header, added = layout.separator, layout.header, output.added
    width, rows = len(header.cells), iter(output)
    row, lacks_header = next(rows, None), bool(added) and not header.line
    positions = layout.positions | {name: width + offset for offset, name in enumerate(added)}
    for record, start, cells in _typed_records(layout):
        typed, new = separator.join(cells), {}
        if row and row.line == record.line:
            new, row = {positions[name]: _new_text(row, name)[0] for name in row.new}, next(rows, None)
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


def _typed_records(layout: CsvFile) -> Iterator[tuple[Record, int, list[str]]]:
    """Yields each record with its offset in the text, and with its cells as they were typed."""
    plain = rf"[^{re.escape(layout.separator)}\r\n]*"
    spaces = " *" if layout.has_spaced_quotes else ""
    cell = re.compile(plain if layout.quotes_are_text else rf'{spaces}"[^"]*+(?:""[^"]*+)*+"|{plain}')
    lines, start = layout.text.lines(), 0
    for record, following in pairwise(chain(layout.records(), [None])):
        assert record
        text, cells, end = "".join(islice(lines, following and following.line - record.line)), list[str](), -1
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

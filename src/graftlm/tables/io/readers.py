"""Reads a table through the row iterator of its source. Its rows and cells are those of the file."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from graftlm.config.settings import Reading
from graftlm.core.errors import DataError, Remark
from graftlm.core.messages import shorten
from graftlm.tables.io.first_pass import first_pass
from graftlm.tables.io.sources.file import binary_format
from graftlm.tables.io.sources.find import find_source, local_paths
from graftlm.tables.io.table_file import ReadRequest, TableFile
from graftlm.tables.table import NumberedRow, PlacedRow, Table, check_distinct, check_width, column_name, fold


def read_table(
    data: Any, reading: Reading | None = None, expect: Sequence[str] = (), whole: bool = True, **wanted: Any
) -> Table:
    """Reads a path or several, an address, a DataFrame, a Hugging Face Dataset, an Arrow table or a list of dicts.

    `expect` names columns that the caller will look for, the target first, and `wanted` holds the other fields of a
    `ReadRequest`. Unless the table is wanted `whole`, a large one stays where it is, and `Table.chunks` reads it again.
    """
    if isinstance(data, Table):
        return data
    request = ReadRequest(reading or Reading(), expect, **wanted)
    source = find_source(data, request)
    notes = [source.split_note, *source.notes] if source.split_note else source.notes
    table = Table(source.name, folder=source.folder, notes=notes, splits=source.splits, file=source.file)

    def read(into: Table) -> Iterator[PlacedRow]:
        return _with_clean_keys(into, source.read(into), request.reading.header)

    if whole or not source.streams:
        table = table.with_placed(list(read(table)))
    else:  # Later passes leave their notes in a table of their own, since the first has already given them.
        table = first_pass(table, read(table), lambda: read(Table(source.name)), expect)
    if table.is_large:
        finding = f"{table.name} has {table.length:,} rows, so it is read in pieces and kept on the disk."
        table.notes.append(Remark(finding, code="large_table"))
    if not table.length:
        detail = " below its header" if table.columns else ""
        raise DataError(f"{table.name} has no rows{detail}.", "Give a table with a row for each example.")
    return table


def read_row(row: Mapping[Any, Any]) -> Table:
    table = Table("The input")
    return table.with_placed(list(_with_clean_keys(table, [(0, dict(row))])))


def read_lines(path: Path, column: str, reading: Reading) -> Table:
    """Reads a file with no header and a text on each line, as a table of one column."""
    source = TableFile(path if len(found := local_paths(str(path))) > 1 else found[0], ReadRequest(reading))
    if binary := binary_format(source):
        raise DataError(f"{path} is a {binary.name} file, not plain text.", "Give it its own extension.")
    lines = "".join(source.text.lines()).removesuffix("\n").split("\n")
    table = Table(str(path), [column], notes=source.text.notes)
    return table.with_placed([(number, number, {column: line}) for number, line in enumerate(lines, 1)])


def _with_clean_keys(table: Table, rows: Iterable[NumberedRow], header: Sequence[str] = ()) -> Iterator[PlacedRow]:
    """Yields rows whose keys are column names, and adds those to `table.columns` as they appear."""
    names: dict[Any, str] = {}
    first_by_fold: dict[str, str] = {}
    # Keys that differ only in case, and never share a row, would be read as two half-empty columns.
    never_together: dict[tuple[str, str], str] = {}
    pandas = sys.modules.get("pandas")
    clean = set[str]()
    columns = set[str]()
    for number, (line, row) in enumerate(rows, 1):
        if line and type(row) is dict and not never_together and clean.issuperset(row):
            yield number, line, row  # It is from a file, and has no new key.
            continue
        if isinstance(row, list | tuple) and len(row) == len(header):
            row = dict(zip(header, row, strict=True))
        if not isinstance(row, Mapping):
            fault = f"{table.place(number, line)}: {shorten(repr(row), 40)} is not a row."
            fix = 'Write each row with its column names: {"column": "value"}.'
            if isinstance(row, list | tuple):
                raise DataError(fault, f"{fix} Or give a name for each of its cells with --header.", "header")
            raise DataError(fault, fix)
        if new := [key for key in row if key not in names]:
            check_width(len(names) + len(new), table.name)
            columns.update(table.columns[len(columns) :])
        for key in new:
            try:
                name = names[key] = column_name(key) or f"Unnamed: {len(names)}"
            except ValueError as error:
                raise DataError(f"{table.place(number, line)}, the key {shorten(repr(key))}: {error}.") from None
            clean |= {name} if name == key else set()
            if name not in columns:
                table.columns.append(name)
                columns.add(name)
                if (earlier := first_by_fold.setdefault(fold(name), name)) != name:
                    never_together[name, earlier] = table.place(number, line)
        cells = {
            names[key]: None if pandas and (cell is pandas.NA or cell is pandas.NaT) else cell
            for key, cell in row.items()
        }
        if len(cells) < len(row):
            check_distinct([names[key] for key in row], table.place(number, line))
        never_together = {pair: place for pair, place in never_together.items() if not set(pair) <= cells.keys()}
        yield number, line, cells
    for (name, earlier), place in never_together.items():
        raise DataError(f"{place} has the key {name!r}, and earlier rows {earlier!r}.", "Use one of them.")

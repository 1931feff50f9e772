"""Reads a table through the row iterator of its source. Its rows and cells are those of the file."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from graftlm.config.settings import Reading
from graftlm.core.errors import GraftError
from graftlm.core.messages import shorten
from graftlm.tables.io.first_pass import profile
from graftlm.tables.io.sources.file import binary_format
from graftlm.tables.io.sources.find import find_source, local_paths
from graftlm.tables.io.table_file import Request, TableFile
from graftlm.tables.table import NumberedRow, PlacedRow, Table, check_distinct, check_width, column_name, fold


def read_table(
    data: Any, reading: Reading | None = None, expect: Sequence[str] = (), whole: bool = True, **wanted: Any
) -> Table:
    """Reads a path or several, an address, a DataFrame, a Hugging Face Dataset, an Arrow table or a list of dicts.

    `expect` names columns that the caller will look for, the target first, and `wanted` holds the other fields of a
    `Request`. Unless the table is wanted `whole`, a large one stays where it is, and is read again by `Table.chunks`.
    """
    if isinstance(data, Table):
        return data
    request = Request(reading or Reading(), expect, **wanted)
    source = find_source(data, request)
    table = Table(source.name, folder=source.folder, notes=source.notes, splits=source.splits, file=source.file)

    def read_again() -> Iterator[PlacedRow]:
        scratch = Table(table.name)  # It takes the notes, which the first pass has already given.
        return _with_clean_keys(scratch, source.read(scratch), request.reading.header)

    rows = _with_clean_keys(table, source.read(table), request.reading.header)
    table = profile(table, rows, read_again, expect) if source.streams and not whole else table.with_placed(list(rows))
    if table.is_large:
        table.notes.append(f"{table.name} has {table.length:,} rows, so it is read in pieces and kept on the disk.")
    if not table.length:
        detail = " below its header" if table.columns else ""
        raise GraftError(f"{table.name} has no rows{detail}. Give a table with a row for each example.")
    return table


def read_row(row: Mapping[Any, Any]) -> Table:
    table = Table("The input")
    return table.with_placed(list(_with_clean_keys(table, [(0, dict(row))])))


def read_lines(path: Path, column: str, reading: Reading) -> Table:
    """Reads a file with no header and a text on each line, as a table of one column."""
    source = TableFile(path if len(found := local_paths(str(path))) > 1 else found[0], Request(reading))
    if binary := binary_format(source):
        raise GraftError(f"{path} is a {binary.name} file, not plain text. Give it its own extension.")
    lines = "".join(source.text.lines()).removesuffix("\n").split("\n")
    table = Table(str(path), [column], notes=source.text.notes)
    return table.with_rows([(number, {column: line}) for number, line in enumerate(lines, 1)])


def _with_clean_keys(table: Table, rows: Iterable[NumberedRow], header: Sequence[str] = ()) -> Iterator[PlacedRow]:
    """Yields rows whose keys are column names, and adds those to `table.columns` as they appear."""
    names: dict[Any, str] = {}
    first_by_fold: dict[str, str] = {}
    # Keys that differ only in case, and never share a row, would be read as two half-empty columns.
    never_together: dict[tuple[str, str], str] = {}
    pandas, clean, columns = sys.modules.get("pandas"), set[str](), set[str]()
    for number, (line, row) in enumerate(rows, 1):
        if line and type(row) is dict and not never_together and clean.issuperset(row):
            yield number, line, row  # It is from a file, and has no new key.
            continue
        if isinstance(row, list | tuple) and len(row) == len(header):
            row = dict(zip(header, row, strict=True))
        if not isinstance(row, Mapping):
            raise GraftError(
                f"{table.place(number, line)}: {shorten(repr(row), 40)} is not a row. "
                'Write each row with its column names: {"column": "value"}.'
                + " Or give a name for each of its cells with --header."
                * isinstance(row, list | tuple)
            )
        if new := [key for key in row if key not in names]:
            check_width(len(names) + len(new), table.name)
            columns.update(table.columns[len(columns) :])
        for key in new:
            try:
                name = names[key] = column_name(key) or f"Unnamed: {len(names)}"
            except ValueError as error:
                raise GraftError(f"{table.place(number, line)}, the key {shorten(repr(key))}: {error}.") from None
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
        raise GraftError(f"{place} has the key {name!r}, and earlier rows {earlier!r}. Use one of them.")

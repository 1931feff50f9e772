"""Reads a table from a file, a folder or a Python object, through the row iterator of its format."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from graftlm.config.settings import Reading
from graftlm.core.messages import GraftError, choices, shorten
from graftlm.core.paths import user_path
from graftlm.data.formats.base import FORMATS, Format, named_format, supported
from graftlm.data.formats.objects import is_instance, read_object
from graftlm.data.profile import profile
from graftlm.data.table import EMPTY, NumberedRow, Table, check_distinct, column_name, fold
from graftlm.data.table_file import TableFile, unreadable

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_NOT_TABLES = {
    rb"\xd0\xcf\x11\xe0": "an old Excel file (.xls) or a workbook with a password",
    rb"%PDF-": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a picture",
    rb"RIFF....WAVE|fLaC|OggS": "a recording",
    rb"BZh\d1AY": "compressed with bzip2",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"ARROW1": "an Arrow file",
    rb"SQLite format 3": "an SQLite database",
    rb"\x93NUMPY": "a NumPy array",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "a web page or an XML document",
    rb"version https://git-lfs": "a Git LFS pointer, whose file was not fetched",
}


def read_table(data: Any, reading: Reading | None = None, expect: Sequence[str] = (), whole: bool = True) -> Table:
    """Reads a path, a DataFrame, a Hugging Face Dataset, an Arrow table or a list of dicts.

    `expect` names columns that the caller will look for, the target first. Unless the table is wanted `whole`, a large
    one stays where it is, and is read again by `Table.chunks`.
    """
    if isinstance(data, Table):
        return data
    read: Callable[[Table], Iterable[NumberedRow]]
    if isinstance(data, str | os.PathLike):
        source = TableFile(find_table(Path(data)), reading or Reading(), expect)
        table = Table(source.name, folder=source.path.parent)
        format = _detect_format(source, table.notes)
        read, streams = partial(format.read, source), format.streams
    else:
        table, read, streams = Table("the data"), partial(read_object, data), is_instance(data, "datasets.Dataset")

    def read_again() -> Iterator[NumberedRow]:
        scratch = Table(table.name)  # It takes the notes, which the first pass has already given.
        return _with_clean_keys(scratch, read(scratch))

    rows = _with_clean_keys(table, read(table))
    table = profile(table, rows, read_again, expect) if streams and not whole else table.with_rows(list(rows))
    if not table.length:
        detail = " below its header" if table.columns else ""
        raise GraftError(f"{table.name} has no rows{detail}. Give a table with a row for each example.")
    return table


def read_row(row: Mapping[Any, Any]) -> Table:
    table = Table("The input")
    return table.with_rows(list(_with_clean_keys(table, [(0, dict(row))])))


def read_lines(path: Path, column: str, reading: Reading) -> Table:
    """Reads a file with no header and a text on each line, as a table of one column."""
    source = TableFile(find_table(path), reading)
    if binary := _binary_format(source):
        raise GraftError(f"{path} is a {binary.name} file, not plain text. Give it its own extension.")
    lines = "".join(source.text.lines()).removesuffix("\n").split("\n")
    table = Table(str(path), [column], notes=source.text.notes)
    return table.with_rows([(number, {column: line}) for number, line in enumerate(lines, 1)])


def _with_clean_keys(table: Table, rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    """Yields copies of the rows whose keys are column names, and adds those to `table.columns` as they appear."""
    names: dict[Any, str] = {}
    first_by_fold: dict[str, str] = {}
    # Keys that differ only in case, and never share a row, would be read as two half-empty columns.
    never_together: dict[tuple[str, str], str] = {}
    pandas = sys.modules.get("pandas")
    for number, (line, row) in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise GraftError(
                f"{table.place(number, line)}: {shorten(repr(row), 40)} is not a row. "
                'Write each row with its column names: {"column": "value"}.'
            )
        for key in [key for key in row if key not in names]:
            try:
                name = names[key] = column_name(key) or f"Unnamed: {len(names)}"
            except ValueError as error:
                raise GraftError(f"{table.place(number, line)}, the key {shorten(repr(key))}: {error}.") from None
            if name not in table.columns:
                table.columns.append(name)
                if (earlier := first_by_fold.setdefault(fold(name), name)) != name:
                    never_together[name, earlier] = table.place(number, line)
        cells = {
            names[key]: None if pandas and (cell is pandas.NA or cell is pandas.NaT) else cell
            for key, cell in row.items()
        }
        if len(cells) < len(row):
            check_distinct([names[key] for key in row], table.place(number, line))
        never_together = {pair: place for pair, place in never_together.items() if not set(pair) <= cells.keys()}
        yield line, cells
    for (name, earlier), place in never_together.items():
        raise GraftError(f"{place} has the key {name!r}, and earlier rows {earlier!r}. Use one of them.")


def _detect_format(source: TableFile, notes: list[str]) -> Format:
    """The content overrules the suffix. Text that no format recognises or is named for is CSV."""
    named = named_format(source.path)
    if (found := _binary_format(source)) is None:
        try:
            is_empty = not any(line.strip() for line in source.text.lines())
        except GraftError as error:
            if named and named.binary and b"\0" in source.start:
                raise GraftError(
                    f"{source.name} is damaged, or is not a {named.name} file. Export it again."
                ) from error
            raise
        if is_empty:
            raise GraftError(EMPTY.format(source.name))
        notes += source.text.notes
        sniffed = (format for format in (named, *FORMATS.values()) if format and format.sniff and format.sniff(source))
        found = next(sniffed, named if named and not named.sniff else FORMATS["CSV"])
    if named and found is not named:
        notes.insert(0, f"{source.name}: read as {found.name}, which is what it holds despite its extension.")
    return found


def _binary_format(source: TableFile) -> Format | None:
    for format in FORMATS.values():
        if format.binary and (format.sniff(source) if format.sniff else source.suffix in format.suffixes):
            return format
    for pattern, what in _NOT_TABLES.items():
        if re.match(pattern, source.start[:64], re.DOTALL):
            raise GraftError(f"{source.name} is {what}. Give a table saved as {supported()}.")
    return None


def find_table(path: Path) -> Path:
    """Returns the file itself, or a folder's metadata file."""
    path = user_path(path)
    try:
        path.stat()
        return _metadata_file(path) if path.is_dir() else path
    except FileNotFoundError as error:
        raise GraftError(f"{path} does not exist. {_missing_hint(path)}") from error
    except OSError as error:
        raise unreadable(path, error) from error


def _metadata_file(folder: Path) -> Path:
    present = [folder / name for name in METADATA_FILES if (folder / name).is_file()]
    if len(present) == 1:
        return present[0]
    if present:
        raise GraftError(f"{folder} holds {' and '.join(path.name for path in present)}. Name the file to read.")
    if splits := sorted({str(path.parent) for name in METADATA_FILES for path in folder.glob(f"*/{name}")}):
        raise GraftError(f"{folder} has no metadata.csv or metadata.jsonl. Name one of these: {', '.join(splits)}.")
    raise GraftError(
        f"{folder} is a folder without metadata.csv or metadata.jsonl. Add one with a file_name column that "
        f"lists its files, or name a table: {supported()}."
    )


def _missing_hint(path: Path) -> str:
    if path.parts[0] in ("http:", "https:"):
        return "A table is not fetched from a URL: download it first."
    tables = sorted(other.name for other in path.parent.glob("*") if named_format(other))
    return choices(path.name, tables) if tables else "Check the path."

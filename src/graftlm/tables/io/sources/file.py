"""A file in the format that its content or its suffix names, or several with the same columns in turn."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from graftlm.core.errors import DataError, GraftError
from graftlm.core.messages import shorten
from graftlm.tables.io.formats.base import FORMATS, Format, named_format, supported
from graftlm.tables.io.sources.base import RowSource
from graftlm.tables.io.table_file import ReadRequest, TableFile, changed_in_use, empty_file
from graftlm.tables.table import NumberedRow, Shard, Table, fold

_NOT_TABLES = {
    rb"\xd0\xcf\x11\xe0": "an old Excel file (.xls) or a workbook with a password",
    rb"%PDF-": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a picture",
    rb"RIFF....WAVE|fLaC|OggS": "a recording",
    rb"BZh\d1AY": "compressed with bzip2",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"SQLite format 3": "an SQLite database",
    rb"\x93NUMPY": "a NumPy array",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "a web page or an XML document",
    rb"version https://git-lfs": "a Git LFS pointer, whose file was not fetched",
}


def file_source(path: Path, request: ReadRequest, name: str = "") -> RowSource:
    file = TableFile(path, request, name)
    notes = list[str]()
    format = detect_format(file, notes)
    return RowSource(file.name, path.parent, partial(format.read, file), format.streams, notes, file=file)


def shards_source(paths: Sequence[Path], request: ReadRequest, name: str) -> RowSource:
    if len(paths) == 1:
        return file_source(paths[0], request)
    stamps: dict[Path, tuple[int, int]] = {}

    def read(table: Table) -> Iterator[NumberedRow]:
        rows = 0
        first = None
        said = set[str]()
        for path in paths:
            file = TableFile(path, request)
            shard = Table(str(path))
            if stamps.setdefault(path, file.stamp) != file.stamp:
                raise changed_in_use(path)
            table.shards.append(Shard(rows, shard.name, path.parent))
            for row in detect_format(file, shard.notes).read(file, shard):
                rows += 1
                yield row
            _check_columns(first := first or shard, shard)
            table.notes += [note for note in shard.notes if note.removeprefix(shard.name) not in said]
            said.update(note.removeprefix(shard.name) for note in shard.notes)
            table.delimiter = first.delimiter
            table.lists_are_text = first.lists_are_text
            table.no_header = first.no_header

    folder = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    note = f"{name}: read {len(paths)} files as one table, from {paths[0].name} to {paths[-1].name}."
    return RowSource(name, folder, read, notes=[note])


def _check_columns(first: Table, shard: Table) -> None:
    """JSON declares no columns, and its rows may differ in any case."""
    theirs, own = (set(map(fold, table.columns)) for table in (first, shard))
    if theirs and own and theirs != own:
        odd = next(name for name in (*first.columns, *shard.columns) if fold(name) in theirs ^ own)
        fault = f"{shard.name} and {first.name} differ: only one has the column {shorten(odd)!r}."
        raise shard.header_error(fault, "Give only files that have the same columns.")


def detect_format(source: TableFile, notes: list[str]) -> Format:
    """The content overrules the suffix. Text that no format recognises or is named for is CSV."""
    named = named_format(source.path)
    if (found := binary_format(source)) is None:
        try:
            is_empty = not source.text.head.strip() and not any(line.strip() for line in source.text.lines())
        except GraftError as error:
            if named and named.binary and b"\0" in source.start:
                fault = f"{source.name} is damaged, or is not a {named.name} file."
                raise DataError(fault, "Export it again.") from error
            raise
        if is_empty:
            raise empty_file(source.name)
        notes += source.text.notes
        sniffed = (format for format in (named, *FORMATS.values()) if format and format.sniff and format.sniff(source))
        found = next(sniffed, named if named and not named.sniff else FORMATS["CSV"])
    if named and found is not named:
        notes.insert(0, f"{source.name}: read as {found.name}, which is what it holds despite its extension.")
    return found


def binary_format(source: TableFile) -> Format | None:
    for format in FORMATS.values():
        if format.binary and (format.sniff(source) if format.sniff else source.suffix in format.suffixes):
            return format
    for pattern, what in _NOT_TABLES.items():
        if re.match(pattern, source.start[:64], re.DOTALL):
            raise DataError(f"{source.name} is {what}.", f"Give a table saved as {supported()}.")
    return None

"""One file, in the format that its content or its suffix names."""

import re
from functools import partial
from pathlib import Path

from graftlm.core.errors import GraftError
from graftlm.tables.io.formats.base import FORMATS, Format, named_format, supported
from graftlm.tables.io.sources.base import Source
from graftlm.tables.io.table_file import Request, TableFile
from graftlm.tables.table import EMPTY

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


def file_source(path: Path, request: Request, name: str = "") -> Source:
    file, notes = TableFile(path, request, name), list[str]()
    format = detect_format(file, notes)
    return Source(file.name, path.parent, partial(format.read, file), format.streams, notes, file=file)


def detect_format(source: TableFile, notes: list[str]) -> Format:
    """The content overrules the suffix. Text that no format recognises or is named for is CSV."""
    named = named_format(source.path)
    if (found := binary_format(source)) is None:
        try:
            is_empty = not source.text.head.strip() and not any(line.strip() for line in source.text.lines())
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


def binary_format(source: TableFile) -> Format | None:
    for format in FORMATS.values():
        if format.binary and (format.sniff(source) if format.sniff else source.suffix in format.suffixes):
            return format
    for pattern, what in _NOT_TABLES.items():
        if re.match(pattern, source.start[:64], re.DOTALL):
            raise GraftError(f"{source.name} is {what}. Give a table saved as {supported()}.")
    return None

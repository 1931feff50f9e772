"""What a format provides, and the list of formats."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from graftlm.data.output import Output
from graftlm.data.source import COMPRESSIONS, Source, suffix_of
from graftlm.data.table import Row, Table


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]  # Messages list the first.
    # The row iterator. It is given an empty table, in which it may set `columns` and `layout` and add to `notes`.
    # The keys of the rows become columns in any case. It runs once for each pass over a large table.
    read: Callable[[Source, Table], Iterator[Row]]
    write: Callable[[Output, IO[bytes]], None] | None = None
    # Whether the content is of this format, whatever the suffix says. Without it, the suffix decides.
    sniff: Callable[[Source], bool] | None = None
    binary: bool = False  # A binary format is sniffed before any text is decoded, and is not written compressed.
    streams: bool = True  # If `read` must load the whole file, even a large table is read once and held in memory.


FORMATS: dict[str, Format] = {}


def register(format: Format) -> None:
    FORMATS[format.name] = format


def named_format(path: Path) -> Format | None:
    return next((format for format in FORMATS.values() if suffix_of(path) in format.suffixes), None)


def supported(writing: bool = False) -> str:
    """Lists the suffixes, for messages."""
    formats = [format for format in FORMATS.values() if format.suffixes and (format.write or not writing)]
    text = ", ".join(format.suffixes[0] for format in formats if not format.binary)
    binary = " or ".join(format.suffixes[0] for format in formats if format.binary)
    return f"{text} (each also with {' or '.join(COMPRESSIONS)}), {binary}"

"""Reads a large table a piece at a time. Each piece is a `Table` whose rows keep their numbers and lines."""

import csv
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from graftlm.config.training import Reading
from graftlm.core.errors import GraftError, first_line
from graftlm.data.readers import delimited
from graftlm.data.readers.delimited import DelimitedTable
from graftlm.data.readers.files import find_table
from graftlm.data.readers.formats import GZIP, XZ, binary_format, is_json, named_format
from graftlm.data.readers.grid import Record, find_header, name_columns, note_odd_rows, title_note
from graftlm.data.readers.json_rows import read_json
from graftlm.data.readers.parquet import cut_short, fill_from_arrow, stored_features
from graftlm.data.readers.text import marked_encoding
from graftlm.data.table import Table

T = TypeVar("T")
Pieces = Callable[[], Iterator[Table]]  # can be called again

SMALL_BYTES = 2**20  # a file up to this size is simply read whole
PIECE_ROWS, PIECE_BYTES = 2000, 4 * 2**20
HEAD_CHARACTERS = 2**20
MAX_LINE = 2**28  # characters; a file without line ends must not be taken in whole


def ways_to_stream(data: Any, reading: Reading, expect: Sequence[str]) -> list[Pieces]:
    """The first that gets through without an error is right. There is none for a small table, or for a format that
    is only read whole."""
    if (datasets := sys.modules.get("datasets")) and isinstance(data, datasets.Dataset):
        return [partial(_numbered, partial(_dataset, data), Path())] if data.data.nbytes > SMALL_BYTES else []
    if not isinstance(data, str | os.PathLike):
        return []
    path = find_table(Path(data))
    if not path.is_file() or path.stat().st_size <= SMALL_BYTES:
        return []
    with _errors(path):
        return [partial(_numbered, own, path.absolute().parent) for own in _ways(path, reading, expect)]


def _ways(path: Path, reading: Reading, expect: Sequence[str]) -> list[Pieces]:
    with _bytes(path) as file:
        start = file.read(4096)
    if found := binary_format(start, str(path)):
        compressed = isinstance(file, gzip.GzipFile | lzma.LZMAFile)
        return [partial(_parquet, path)] if found == "Parquet" and not compressed else []
    encoding, named = reading.encoding or marked_encoding(start) or "utf-8", named_format(path)
    with _text(path, encoding) as file:
        head = file.read(HEAD_CHARACTERS).lstrip("\ufeff")
    if is_json(head, named):
        rows_by_line = named == "JSON Lines" or re.match(r"\s*\{.*\}\s*\n\s*\{", head)
        return [partial(_json_lines, path, encoding)] if rows_by_line and head.lstrip().startswith("{") else []
    if re.match(r"[^\r\n]*(\0|\r\r\n)|\s*```", head) or delimited.DECLARED.match(head):
        raise GraftError(f"{path} does not start with a plain header and line end.")
    usual = "\t" if named == "TSV" else ","
    separator = delimited.named_separator(reading.separator) or delimited.guess_separator(head, expect, usual)
    quoted = {"strict": True, "skipinitialspace": delimited.is_typed(head, separator)}
    rows = partial(_delimited, path, encoding, expect, separator, guessed=not reading.separator and separator != usual)
    if separator != "\t":
        return [partial(rows, quoted)]
    # Many programs write TSV without any quoting. Then a quote may seem to open a cell that runs over several.
    return [partial(rows, quoted, tabs=False), partial(rows, {"quoting": csv.QUOTE_NONE}), partial(rows, quoted)]


def _numbered(pieces: Pieces, folder: Path) -> Iterator[Table]:
    before = 0
    for piece in pieces():
        piece.folder, piece.numbers = folder, list(range(before + 1, before + len(piece.rows) + 1))
        before += len(piece.rows)
        if piece.flat and len(piece.columns) > 1:
            note_odd_rows(piece)
        yield piece


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except GraftError:
        raise
    except (UnicodeError, LookupError) as error:
        raise GraftError(
            f"{path} cannot be decoded ({first_line(error)}). Save it as UTF-8, or name its encoding with --encoding."
        ) from error
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise GraftError(f"{path} cannot be read ({first_line(error)}). Export or copy it again.") from error


def _bytes(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(len(XZ))
    return gzip.open(path) if start.startswith(GZIP) else lzma.open(path) if start == XZ else path.open("rb")


def _text(path: Path, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(_bytes(path), encoding, newline="")


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with _errors(path), _text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise GraftError(f"{path}, line {number} has over {MAX_LINE:,} characters. Put each row on a line.")
            yield (line.lstrip("\ufeff") if number == 1 else line).removesuffix("\x1a")


def _groups(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    group, total = [], 0
    for item in items:
        group.append(item)
        if (total := total + size(item)) >= PIECE_BYTES or len(group) >= PIECE_ROWS:
            yield group
            group, total = [], 0
    yield from [group] if group else []


def _json_lines(path: Path, encoding: str) -> Iterator[Table]:
    line = 1
    for group in _groups(_lines(path, encoding), len):
        if (text := "".join(group)).strip():
            yield read_json(text, str(path), one_per_line=True, first_line_number=line)
        line += len(group)


def _records(path: Path, encoding: str, separator: str, dialect: dict[str, Any], tabs: bool) -> Iterator[Record]:
    reader, line = csv.reader(_lines(path, encoding), delimiter=separator, **dialect), 1
    while True:
        try:
            with delimited.field_limit(MAX_LINE):
                cells = next(reader, None)
            if not tabs and any("\t" in cell for cell in cells or ()):
                raise csv.Error
        except csv.Error:
            raise delimited.open_quote(str(path), line) from None
        if cells is None:
            return
        yield Record(line, cells)
        line = reader.line_num + 1


def _delimited(
    path: Path,
    encoding: str,
    expect: Sequence[str],
    separator: str,
    dialect: dict[str, Any],
    guessed: bool,
    tabs: bool = True,
) -> Iterator[Table]:
    groups = _groups(_records(path, encoding, separator, dialect, tabs), lambda record: sum(map(len, record.cells)))
    top = next(groups, [])
    if (start := find_header(top, expect)) is None:
        raise GraftError(f"{path} starts with no header. Give a table with a header and a row for each example.")
    header = top[start]
    notes = [delimited.GUESSED.format(path, separator)] * guessed + title_note(str(path), top, start)
    notes += [delimited.LITERAL.format(path)] * ("quoting" in dialect)
    for group in chain([top[start + 1 :]], groups):
        body = [record for record in group if record.cells != header.cells]
        notes += [f"{path}: skipped repeats of the header."] * (len(body) < len(group))
        piece = DelimitedTable(str(path), [], [], [own.line for own in body], delimiter=separator, notes=notes)
        if any(len(record.cells) != len(header.cells) for record in body):
            delimited.check_widths(piece, header, body)
        places = name_columns(piece, header, body)
        piece.columns, notes = list(places), []
        piece.rows = [
            {} if own.blank else {name: own.cells[at] for name, at in places.items() if at < len(own.cells)}
            for own in body
        ]
        yield piece


def _parquet(path: Path) -> Iterator[Table]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with _errors(path), pq.ParquetFile(path, buffer_size=PIECE_BYTES, pre_buffer=False) as file:
            facts = file.metadata
            size = sum(facts.row_group(index).total_byte_size for index in range(facts.num_row_groups))
            for batch in file.iter_batches(_rows_in_a_piece(facts.num_rows, size), use_threads=False):
                yield _from_arrow(str(path), batch, stored_features(batch))
    except pa.ArrowException as error:
        raise cut_short(str(path), error) from error


def _dataset(data: Any) -> Iterator[Table]:
    for batch in data.with_format("arrow").iter(_rows_in_a_piece(data.data.num_rows, data.data.nbytes)):
        yield _from_arrow("the data", batch, data.features.to_dict())


def _rows_in_a_piece(rows: int, size: int) -> int:
    return max(1, min(PIECE_ROWS, PIECE_BYTES * rows // max(1, size)))


def _from_arrow(name: str, batch: Any, features: Any) -> Table:
    fill_from_arrow(piece := Table(name, [], []), batch, features)
    return piece

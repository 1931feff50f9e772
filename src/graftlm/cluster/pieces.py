"""Divides Parquet shards into pieces, and keeps the finished ones until the job is whole.

Shards are on a disk or in an object store, through pyarrow's file systems, which Ray Data uses too.
"""

import fnmatch
import os
import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from glob import has_magic
from itertools import accumulate
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from graftlm.core.cells import fingerprint
from graftlm.core.errors import DataError, OutputError, SettingError, reworded
from graftlm.core.paths import user_path
from graftlm.tables.io.sources.base import natural_order
from graftlm.tables.io.sources.remote import is_remote, public_name

PIECES, LEAST_ROWS, MOST_ROWS = 32, 32, 4096  # A table is divided into about this many, within these sizes.
UNFINISHED = "_unfinished"  # Readers of Parquet pass over a name that starts so.
THREADS = 16


@dataclass(frozen=True)
class Place:
    """A file or a folder."""

    system: Any
    path: str
    scheme: str = ""

    @classmethod
    def of(cls, name: str | os.PathLike[str]) -> Self:
        if not is_remote(name := os.fspath(name)):
            return cls(fs.LocalFileSystem(), user_path(name).absolute().as_posix())
        with using(public_name(name)):
            system, path = fs.FileSystem.from_uri(name)
        return cls(system, path.rstrip("/"), f"{name.partition('://')[0]}://")

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    def inside(self, recursive: bool = False) -> list[Any]:
        return self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))


def using(place: object) -> AbstractContextManager[None]:
    fix = "Check the address and the credentials, and that every machine can reach it."
    return reworded(DataError, f"{place} cannot be used", fix, OSError, pa.ArrowException)


@dataclass(frozen=True)
class Piece:
    shard: Place
    start: int  # The index of its first row in the shard.
    rows: int
    first_row: int  # The same in the whole table.
    stamp: tuple[Any, ...]  # Its shard's name, size and date, and its rows' places.

    def read(self) -> pa.Table:
        with using(self.shard), self.shard.system.open_input_file(self.shard.path) as file:
            parquet, end = pq.ParquetFile(file), self.start + self.rows
            sizes = (parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups))
            starts = [0, *accumulate(sizes)]
            groups = range(bisect_right(starts, self.start) - 1, bisect_left(starts, end))
            batches, at = [], starts[groups[0]]  # A row group may be huge, so it is read in batches.
            for batch in parquet.iter_batches(self.rows, list(groups)):
                if at + len(batch) > self.start:
                    batches.append(batch[max(0, self.start - at) : end - at])
                if (at := at + len(batch)) >= end:
                    break
            table = pa.Table.from_batches(batches, parquet.schema_arrow)
        # A partitioned table keeps a column in the names of its folders, as in country=DE.
        for name, value in re.findall(r"/([^/=]+)=([^/]*)(?=/)", self.shard.path):
            if (name := unquote(name)) not in table.column_names:
                cell = pa.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value), pa.string())
                table = table.append_column(name, pa.repeat(cell, len(table)))
        return table


def _shards(place: Place) -> list[tuple[Place, Any]]:
    """Returns the files of a folder, a pattern or a name, each with its size and date."""
    with using(place):
        if (found := place.system.get_file_info(place.path)).type == fs.FileType.File:
            return [(place, found)]
        root, pattern = place, "*.parquet"
        if found.type == fs.FileType.NotFound and has_magic(place.path):
            root, pattern = replace(place, path=re.split(r"[*?\[]", place.path)[0].rpartition("/")[0]), place.path
        files = {file.path: file for file in root.inside(recursive=True) if file.type == fs.FileType.File}
    shown = (path for path in files if not re.search(r"/[_.]", path.removeprefix(root.path)))
    if not (paths := sorted((path for path in shown if fnmatch.fnmatchcase(path, pattern)), key=natural_order)):
        raise DataError(f"There is no Parquet file at {place}.", "Give a folder of them, a pattern or a file.")
    return [(replace(place, path=path), files[path]) for path in paths]


def divide(data: Any) -> list[Piece]:
    """The pieces do not depend on the workers, so a job may resume with more or fewer."""

    def describe(shard: Place) -> tuple[int, list[str]]:
        with using(shard), shard.system.open_input_file(shard.path) as file:
            try:
                return (parquet := pq.ParquetFile(file)).metadata.num_rows, parquet.schema_arrow.names
            except pa.ArrowInvalid:
                raise DataError(f"{shard} is no whole Parquet file, and workers read no other format.") from None

    names = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise SettingError("Workers read their rows themselves.", "Save the table as Parquet, and give its path.")
    shards = [shard for name in names for shard in _shards(Place.of(name))]
    with ThreadPoolExecutor(THREADS) as pool:
        counts, columns = zip(*pool.map(describe, (shard for shard, _ in shards)), strict=True)
    size, pieces, first = min(max(sum(counts) // PIECES, LEAST_ROWS), MOST_ROWS), [], 0
    for (shard, file), count, own in zip(shards, counts, columns, strict=True):
        if odd := min(set(own) ^ set(columns[0]), default=None):
            raise DataError(f"{shard} and {shards[0][0]} differ: only one has the column {odd!r}.", "Give one table.")
        for start in range(0, count, size):
            stamp = str(shard), file.size, file.mtime_ns, first + start, start, size
            pieces.append(Piece(shard, start, min(size, count - start), first + start, stamp))
        first += count
    if not pieces:
        raise DataError(f"{shards[0][0]} has no rows.", "Give a table with a row for each example.")
    return pieces


@dataclass(frozen=True)
class PieceStore:
    """The output's folder. A piece has one name whoever writes it, so one that is done twice is still there once."""

    folder: Place
    job: str = ""  # A digest of the model and the settings.

    @property
    def unfinished(self) -> Place:
        return self.folder / UNFINISHED

    def path(self, piece: Piece) -> str:
        return (self.unfinished / fingerprint([self.job, *piece.stamp])).path

    def begin(self, resume: bool) -> set[str]:
        """Returns the paths of the pieces that are done."""
        with using(self.folder):
            names = {file.base_name for file in self.folder.inside()}
            if UNFINISHED in names and not resume:
                fix = "Go on with --resume, or choose another --out."
                raise OutputError(f"{self.folder} holds an unfinished job.", fix)
            if names and UNFINISHED not in names:
                raise OutputError(f"{self.folder} is not empty.", "Give --out a new folder.")
            self.folder.system.create_dir(self.unfinished.path)
            return self._done()

    def _done(self) -> set[str]:
        """Also removes the files that are half written, and the counts of retries."""
        files = self.unfinished.inside()
        for file in (file for file in files if "." in file.base_name):
            self.folder.system.delete_file(file.path)
        return {(self.unfinished / file.base_name).path for file in files if "." not in file.base_name}

    def count_retry(self, piece: Piece) -> int:
        with using(self.folder):
            mark = f"{self.path(piece)}.retry"
            self.folder.system.open_output_stream(f"{mark}-{secrets.token_hex(4)}").close()
            return sum(file.base_name.startswith(mark.rpartition("/")[2]) for file in self.unfinished.inside())

    def write(self, piece: Piece, table: pa.Table) -> None:
        with using(self.folder):
            if (system := self.folder.system).get_file_info(self.unfinished.path).type != fs.FileType.Directory:
                raise FileNotFoundError("a worker does not see the job's folder")
            pq.write_table(table, partial := f"{self.path(piece)}.{secrets.token_hex(4)}", filesystem=system)
            system.move(partial, self.path(piece))

    def finish(self, pieces: Sequence[Piece]) -> None:
        digits = max(5, len(str(len(pieces))))
        targets = [(self.folder / f"part-{number:0{digits}}.parquet").path for number in range(len(pieces))]
        with using(self.folder), ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(self.folder.system.move, map(self.path, pieces), targets))
            self.folder.system.delete_dir(self.unfinished.path)

    def abandon(self) -> bool:
        """Removes the job's folder if no piece is done, and returns whether any is."""
        with using(self.folder):
            if self._done():
                return True
            self.folder.system.delete_dir(self.unfinished.path)
            if not self.folder.scheme and not self.folder.inside():
                self.folder.system.delete_dir(self.folder.path)
            return False

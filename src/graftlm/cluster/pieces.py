"""Divides Parquet shards into pieces, and keeps the finished ones until the job is whole.

Shards are on a disk or in an object store, through pyarrow's file systems, which Ray Data uses too.
"""

import fnmatch
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from graftlm.core.cells import fingerprint
from graftlm.core.errors import GraftError, first_line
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

    def at(self, path: str) -> Self:
        return type(self)(self.system, path, self.scheme)

    def __truediv__(self, name: str) -> Self:
        return self.at(f"{self.path}/{name}")

    def inside(self, recursive: bool = False) -> list[Any]:
        return self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))


@contextmanager
def using(place: object) -> Iterator[None]:
    try:
        yield
    except GraftError:
        raise
    except (OSError, pa.ArrowException) as error:
        advice = "Check the address and the credentials, and that every machine can reach it."
        raise GraftError(f"{place} cannot be used: {first_line(error).rstrip('.')}. {advice}") from error


@dataclass(frozen=True)
class Piece:
    shard: Place
    start: int  # The index of its first row in the shard.
    rows: int
    first_row: int  # The same in the whole table.
    key: str  # A digest of the job, of its shard's size and date, and of its rows' places.

    def read(self) -> pa.Table:
        with using(self.shard), self.shard.system.open_input_file(self.shard.path) as file:
            parquet, groups, at, skipped = pq.ParquetFile(file), [], 0, 0
            for group in range(parquet.num_row_groups):
                end = at + parquet.metadata.row_group(group).num_rows
                groups += [group] * (end > self.start and at < self.start + self.rows)
                skipped, at = end if end <= self.start else skipped, end
            batches, at = [], skipped - self.start  # Where the next batch starts in the piece.
            for batch in parquet.iter_batches(self.rows, groups):
                batches += [batch.slice(max(0, -at), self.rows - max(0, at))] * (at + len(batch) > 0)
                if (at := at + len(batch)) >= self.rows:
                    break
            table = pa.Table.from_batches(batches, parquet.schema_arrow)
        # A partitioned table keeps a column in the names of its folders, as in country=DE.
        for name, value in re.findall(r"/([^/=]+)=([^/]*)(?=/)", self.shard.path):
            if (name := unquote(name)) not in table.column_names:
                cell = pa.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value), pa.string())
                table = table.append_column(name, pa.repeat(cell, len(table)))
        return table


def find_shards(data: Any) -> list[tuple[Place, Any]]:
    """Returns the files of folders, patterns or names, each with its size and date."""
    names = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise GraftError("Workers read their rows themselves. Save the table as Parquet, and give its path.")
    found = []
    for place in map(Place.of, names):
        with using(place):
            files = [place.system.get_file_info(place.path)]
            if files[0].type != fs.FileType.File:
                is_pattern = files[0].type == fs.FileType.NotFound and has_magic(place.path)
                root = place.at(re.split(r"[*?\[]", place.path)[0].rpartition("/")[0]) if is_pattern else place
                files = [
                    file
                    for file in root.inside(recursive=True)
                    if file.type == fs.FileType.File
                    and fnmatch.fnmatchcase(file.path, place.path if is_pattern else "*.parquet")
                    and not re.search(r"/[_.]", file.path.removeprefix(root.path))
                ]
        if not files:
            raise GraftError(f"There is no Parquet file at {place}. Give a folder of them, a pattern or a file.")
        found += [(place.at(file.path), file) for file in sorted(files, key=lambda file: natural_order(file.path))]
    return found


def divide(shards: Sequence[tuple[Place, Any]], job: str) -> list[Piece]:
    """The pieces do not depend on the workers, so a job may resume with more or fewer."""

    def describe(shard: Place) -> tuple[int, list[str]]:
        with using(shard), shard.system.open_input_file(shard.path) as file:
            try:
                return (parquet := pq.ParquetFile(file)).metadata.num_rows, parquet.schema_arrow.names
            except pa.ArrowInvalid:
                raise GraftError(f"{shard} is no whole Parquet file, and workers read no other format.") from None

    with ThreadPoolExecutor(THREADS) as pool:
        counts, columns = zip(*pool.map(describe, (shard for shard, _ in shards)), strict=True)
    size, pieces, first = min(max(sum(counts) // PIECES, LEAST_ROWS), MOST_ROWS), [], 0
    for (shard, file), count, names in zip(shards, counts, columns, strict=True):
        if odd := sorted(set(names) ^ set(columns[0])):
            raise GraftError(f"{shard} and {shards[0][0]} differ: only one has the column {odd[0]!r}. Give one table.")
        for start in range(0, count, size):
            key = fingerprint([job, str(shard), file.size, file.mtime_ns, first + start, start, size])
            pieces.append(Piece(shard, start, min(size, count - start), first + start, key))
        first += count
    if not pieces:
        raise GraftError(f"{shards[0][0]} has no rows. Give a table with a row for each example.")
    return pieces


@dataclass(frozen=True)
class Output:
    """A piece has one name whoever writes it, so a piece that is done twice is still there once."""

    folder: Place

    def begin(self, resume: bool) -> set[str]:
        """Returns the keys of the pieces that are done."""
        with using(self.folder):
            names = {file.base_name for file in self.folder.inside()}
            if UNFINISHED in names and not resume:
                raise GraftError(
                    f"{self.folder} holds an unfinished job. Go on with --resume, or choose another --out."
                )
            if names and UNFINISHED not in names:
                raise GraftError(f"{self.folder} is not empty. Give --out a new folder.")
            self.folder.system.create_dir((self.folder / UNFINISHED).path)
            return self._done()

    def _done(self) -> set[str]:
        """Also removes the files that are half written, and the counts of retries."""
        files = (self.folder / UNFINISHED).inside()
        for file in (file for file in files if "." in file.base_name):
            self.folder.system.delete_file(file.path)
        return {file.base_name for file in files if "." not in file.base_name}

    def count_retry(self, piece: Piece) -> int:
        with using(self.folder):
            mark = self.folder / UNFINISHED / f"{piece.key}.retry-{secrets.token_hex(4)}"
            self.folder.system.open_output_stream(mark.path).close()
            return sum(file.base_name.startswith(f"{piece.key}.retry") for file in (self.folder / UNFINISHED).inside())

    def write(self, piece: Piece, table: pa.Table) -> None:
        final, system = self.folder / UNFINISHED / piece.key, self.folder.system
        with using(self.folder):
            if system.get_file_info((self.folder / UNFINISHED).path).type != fs.FileType.Directory:
                raise FileNotFoundError("a worker does not see the job's folder")
            pq.write_table(table, partial := f"{final.path}.{secrets.token_hex(4)}", filesystem=system)
            system.move(partial, final.path)

    def finish(self, pieces: Sequence[Piece]) -> None:
        digits, system = max(5, len(str(len(pieces)))), self.folder.system
        sources = [(self.folder / UNFINISHED / piece.key).path for piece in pieces]
        targets = [(self.folder / f"part-{number:0{digits}}.parquet").path for number in range(len(pieces))]
        with using(self.folder), ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(system.move, sources, targets))
            system.delete_dir((self.folder / UNFINISHED).path)

    def abandon(self) -> bool:
        """Removes the job's folder if no piece is done, and returns whether any is."""
        with using(self.folder):
            if kept := bool(self._done()):
                return kept
            self.folder.system.delete_dir((self.folder / UNFINISHED).path)
            if not self.folder.scheme and not self.folder.inside():
                self.folder.system.delete_dir(self.folder.path)
            return kept


def folder_of(shard: Place) -> Path:
    """Returns what the paths in its cells are relative to."""
    return Path() if shard.scheme else Path(PurePosixPath(shard.path).parent)

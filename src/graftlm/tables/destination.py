"""The file that a job's table goes to. Writing it loses nothing that the file or the job holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from graftlm.core.cells import digest_of
from graftlm.core.errors import GraftError
from graftlm.core.messages import note, warn
from graftlm.core.paths import file_digest
from graftlm.core.views import DiskList, View
from graftlm.media.cache import read_entry, write_entry
from graftlm.tables.io.formats.base import named_format
from graftlm.tables.io.merging import find_rows
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.table_file import stamp_of
from graftlm.tables.io.writers import cannot_write, check_writable, try_writing, write_table
from graftlm.tables.shaping import as_in_file
from graftlm.tables.table import Table

Columns = Mapping[str, Sequence[Any]]
ATTEMPTS = 5


class Destination:
    """It is made before the slow work, and written after it. Its columns have a value or None for each row of the file.

    An existing file is replaced only if it is the table's own, or an output of graftlm that no one has changed since.
    """

    def __init__(self, table: Table, path: Path, overwrite: bool = False, is_plain_text: bool = False) -> None:
        check_writable(path)
        self.path, self.table = path, table.source or table
        self.as_in_file: Callable[[Columns], Columns] = partial(as_in_file, table, is_plain_text=is_plain_text)
        nested = self.table.unrolled_from
        if nested and (file := nested[0].file) and named_format(file.path) is named_format(path):
            self.table, self.as_in_file = nested
        self.in_place = bool(self.table.file and self.table.file.is_at(path))
        self.stamp = self._stamp()
        self.is_output = not (self.stamp and self.stamp[0]) or self._is_as_written()
        if not (self.in_place or self.is_output or overwrite):
            raise GraftError(
                f"{path} exists, and is neither the table that is read nor an unchanged output of graftlm. "
                "Choose another name, or pass --overwrite to replace it."
            )
        # Once its file has changed, a large table can no longer say what its rows were.
        is_at_risk = self.in_place and self.table.is_large
        self.rows = DiskList(row for _, _, row in self.table.placed_rows()) if is_at_risk else self.table.rows

    def try_out(self, columns: Columns, spare_bytes: int = 0) -> None:
        """A cell that the format cannot hold, or a full disk, must show before the slow work."""
        try_writing(self.table, self.path, self.as_in_file(columns), spare_bytes)

    def write(self, columns: Columns) -> Path:
        """Returns the file that was written, which is another one if someone else has made or changed `path`."""
        columns, file = self.as_in_file(columns), self.table.file
        with self._lock():
            if not self.in_place and self._stamp() not in (None, self.stamp):
                taken, self.path = self.path, _free_path(self.path, "new")
                warn(f"{taken} was written by someone else during this job, so it stays. The table is in {self.path}.")
            if file and (self.in_place or not (file.is_held or self.table.is_large)):
                self._write_current(columns)
            else:
                write_table(self.table, self.path, columns)
            if self.is_output or not self.in_place:
                write_entry("outputs", self._key(), file_digest(self.path).encode())
        return self.path

    def _write_current(self, columns: Columns) -> None:
        """Sets the cells in the file as it is now."""
        table, moved, lost = self.table, columns, list[int]()
        for _ in range(ATTEMPTS):
            file = table.file
            assert file
            try:
                if write_table(table, self.path, moved, unless=file.has_changed):
                    break
            except GraftError:
                if not file.has_changed():
                    raise
            try:
                table = read_table(file.path, whole=False, **vars(file.request))
                moved, lost = self._moved(columns, table)
            except GraftError as error:
                raise GraftError(f"{error} It changed during this job. {self._set_aside(columns)}") from None
        else:
            raise GraftError(f"{self.table.name} keeps changing, so it was left alone. {self._set_aside(columns)}")
        if table is not self.table:
            note(f"{self.table.name} changed during this job, and the changes were kept.")
        if lost:
            changed = f"{len(lost)} row(s) were changed, filled or removed during this job, and were left alone."
            warn(f"{changed} {self._set_aside(columns, lost)}")

    def _moved(self, columns: Columns, table: Table) -> tuple[Columns, list[int]]:
        """Returns the columns for the rows of `table`, and the old rows whose cells have no place there."""
        found = find_rows(self.rows, table, partial(_written, columns))
        lost = sorted(set(range(len(self.rows))).difference(found))
        return _picked(columns, found), [index for index in lost if _written(columns, index)]

    def _set_aside(self, columns: Columns, indices: Sequence[int] | None = None) -> str:
        """Writes rows as they were, with their new cells, to a file of their own."""
        indices = indices or [index for index in range(len(self.rows)) if _written(columns, index)]
        rows = Table(self.table.name, self.table.columns, [self.rows[index] for index in indices])
        rows.delimiter = self.table.delimiter
        write_table(rows, path := _free_path(self.path, "unplaced"), _picked(columns, indices))
        return f"What was written for {len(indices)} row(s) is in {path}."

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Two jobs on one file take turns to write it."""
        path = self.path.resolve().with_name(f".graftlm-{self._key()}.lock")
        try:
            with FileLock(path):
                try:
                    yield
                finally:
                    with suppress(OSError):  # filelock notices if the file that it waited for is gone.
                        path.unlink()
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def _stamp(self) -> tuple[int, int] | None:
        return stamp_of(self.path) if self.path.exists() else None

    def _key(self) -> str:
        return digest_of(bytes(self.path.resolve()))

    def _is_as_written(self) -> bool:
        """A file that graftlm never wrote need not be read to know that."""
        written = read_entry("outputs", self._key())
        return written is not None and written == file_digest(self.path).encode()


def _written(columns: Columns, index: int) -> list[str]:
    return [name for name, cells in columns.items() if cells[index] is not None]


def _picked(columns: Columns, indices: Sequence[int]) -> Columns:
    def cell(cells: Sequence[Any], place: int) -> Any:
        return cells[indices[place]] if indices[place] >= 0 else None

    return {name: View(len(indices), partial(cell, cells)) for name, cells in columns.items()}


def _free_path(path: Path, word: str) -> Path:
    paths = (path.with_name(f"{word}{f'-{number}' * (number > 1)}-{path.name}") for number in count(1))
    return next(other for other in paths if not other.exists())

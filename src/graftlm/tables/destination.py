"""The file that a job's table goes to. Writing it loses nothing that the file or the job holds."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from filelock import FileLock

from graftlm.core.cells import digest_of, is_empty
from graftlm.core.errors import GraftError, OutputError, Remark
from graftlm.core.messages import note, warn
from graftlm.core.paths import file_digest, stamp_of
from graftlm.core.views import DiskList, View
from graftlm.media.cache import read_entry, write_entry
from graftlm.tables.io.formats.base import named_format
from graftlm.tables.io.readers import read_table
from graftlm.tables.io.writers import cannot_write, check_writable, protected_rows, try_writing, write_table
from graftlm.tables.shaping import as_in_file
from graftlm.tables.table import Table, TableRow

ColumnValues = Mapping[str, Sequence[Any]]
ATTEMPTS = 5
NAMED_ROWS = 20


class Destination:
    """It is made before the slow work, and written after it. Its columns have a value or None for each row of the file.

    An existing file is replaced only if it is the table's own, or an output of graftlm that no one has changed since.
    """

    def __init__(self, table: Table, path: Path, overwrite: bool = False, is_plain_text: bool = False) -> None:
        check_writable(path)
        self.path = path
        self.table = table.source or table
        self.as_in_file: Callable[..., ColumnValues] = partial(as_in_file, table, is_plain_text=is_plain_text)
        nested = self.table.unrolled_from
        if nested and (file := nested[0].file) and named_format(file.path) is named_format(path):
            self.table, self.as_in_file = nested
        self.in_place = bool(self.table.file and self.table.file.is_at(path))
        self.stamp = stamp_of(path)
        self.is_output = not (self.stamp and self.stamp[0]) or self._is_as_written()
        if not (self.in_place or self.is_output or overwrite):
            fault = f"{path} exists, and is neither the table that is read nor an unchanged output of graftlm."
            raise OutputError(fault, "Choose another name, or pass --overwrite to replace it.")
        # Once its file has changed, a large table can no longer say what its rows were.
        is_at_risk = self.in_place and self.table.is_large
        self.rows = DiskList(row for _, _, row in self.table.placed_rows()) if is_at_risk else self.table.rows
        self.left = list[int]()  # After `write`: the file's rows, from 1, that did not get their new cells.

    def try_out(self, columns: ColumnValues, spare_bytes: int = 0) -> None:
        """A cell that the format cannot hold, or a full disk, must show before the slow work.

        Protected cells are a fault only if no row could be written.
        """
        columns = self.as_in_file(columns)
        if protected := protected_rows(self.table, self.path, columns):
            rest = _without(columns, protected)
            columns = rest if any(_written(rest, index) for index in range(len(self.rows))) else columns
        try_writing(self.table, self.path, columns, spare_bytes)

    def write(self, columns: ColumnValues, is_only_copy: bool = True) -> Path:
        """Returns the file that was written, which is another one if someone else has made or changed `path`.

        A row stays as it was if a new cell would replace a formula or part of a merge. Its new cells then go to a
        file of their own, unless the caller keeps them and says so with `is_only_copy=False`.
        """
        columns = self.as_in_file(columns)
        with self._lock():
            if not self.in_place and stamp_of(self.path) not in (None, self.stamp):
                taken = self.path
                self.path = _free_path(self.path, "new")
                warn(f"{taken} was written by someone else during this job, so it stays. The table is in {self.path}.")
            self._write_current(columns, is_only_copy)
            if self.is_output or not self.in_place:
                write_entry("outputs", self._key(), file_digest(self.path).encode())
        return self.path

    def _write_current(self, columns: ColumnValues, is_only_copy: bool) -> None:
        """Sets the cells in the file as it is now, or in the table as it was read if that needs no file."""
        table = self.table
        moved = columns
        found: Sequence[int] = range(len(self.rows))  # For each row of `table`, the old row that it is.
        for _ in range(ATTEMPTS):
            file = table.file
            follows = file and (self.in_place or not (file.is_held or table.is_large))
            has_changed = file.has_changed if file and follows else lambda: False
            try:
                protected = protected_rows(table, self.path, moved)
                if write_table(table, self.path, _without(moved, protected), unless=has_changed):
                    break
            except GraftError:
                if not has_changed():
                    raise
            assert file
            try:
                table = read_table(file.path, whole=False, **vars(file.request))
                found = _find_rows(self.rows, table, columns)
                moved = _picked(columns, found)
            except GraftError as error:
                fault = f"{error.fault} It changed during this job. {self._set_aside(columns)}"
                raise OutputError(fault, error.fix, error.code) from None
        else:
            raise OutputError(f"{self.table.name} keeps changing, so it was left alone.", self._set_aside(columns))
        lost = list[int]()
        if table is not self.table:
            note(f"{self.table.name} changed during this job, and the changes were kept.")
            lost = [index for index in sorted(set(range(len(self.rows))).difference(found)) if _written(columns, index)]
        kept = [found[index] for index in protected]
        self.left = sorted(index + 1 for index in (*lost, *kept))
        if lost:
            changed = f"{len(lost)} row(s) were changed, filled or removed during this job, and were left alone."
            warn(f"{changed} {self._set_aside(columns, lost)}")
        if kept:
            rows = ", ".join(f"row {index + 1} (line {table.line(index)})" for index in protected[:NAMED_ROWS])
            rows += f" and {len(kept) - NAMED_ROWS} more" if len(kept) > NAMED_ROWS else ""
            finding = f"{len(kept)} row(s) were left as they were, since a cell is merged or holds a formula: {rows}."
            fix = self._set_aside(columns, kept) if is_only_copy else "Write their texts to a new column."
            warn(Remark(finding, fix, "protected_cell"))

    def _set_aside(self, columns: ColumnValues, indices: Sequence[int] | None = None) -> str:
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

    def _key(self) -> str:
        return digest_of(bytes(self.path.resolve()))

    def _is_as_written(self) -> bool:
        """A file that graftlm never wrote need not be read to know that."""
        written = read_entry("outputs", self._key())
        return written is not None and written == file_digest(self.path).encode()


def check_out(table: Table, path: Path, overwrite: bool) -> None:
    """Raises what making a `Destination` would, but spares the copy of a large table that is written in place."""
    if not ((file := (table.source or table).file) and file.is_at(path)):
        Destination(table, path, overwrite)


def _find_rows(old: Sequence[TableRow], table: Table, new_columns: ColumnValues) -> list[int]:
    """Returns for each row of `table` the index of the old row that it still is, or -1.

    A row stays itself if it moves or if its blanks are filled, except those that it gets in `new_columns`.
    """
    equal = defaultdict[int, deque[int]](deque)
    for index, row in enumerate(old):
        equal[_row_key(row, row)].append(index)
    found = [same.popleft() if (same := equal.get(_row_key(row, row))) else -1 for _, _, row in table.placed_rows()]
    by_columns = defaultdict[frozenset[str], dict[int, deque[int]]](dict)
    for index in sorted(index for rest in equal.values() for index in rest):
        filled = [name for name, cell in old[index].items() if not is_empty(cell)]
        if filled and (written := _written(new_columns, index)):
            columns = frozenset([*filled, *written])
            by_columns[columns].setdefault(_row_key(old[index], columns), deque()).append(index)
    fullest_first = sorted(by_columns, key=len, reverse=True)
    for place, (_, _, row) in enumerate(table.placed_rows() if by_columns else ()):
        if found[place] < 0:
            alike = (by_columns[columns].get(_row_key(row, columns)) for columns in fullest_first)
            found[place] = next((same.popleft() for same in alike if same), -1)
    return found


def _row_key(row: TableRow, columns: Iterable[str]) -> int:
    return hash(frozenset((name, repr(row[name])) for name in columns if not is_empty(row.get(name))))


def _written(columns: ColumnValues, index: int) -> list[str]:
    return [name for name, cells in columns.items() if cells[index] is not None]


def _picked(columns: ColumnValues, indices: Sequence[int]) -> ColumnValues:
    def cell(cells: Sequence[Any], place: int) -> Any:
        return cells[indices[place]] if indices[place] >= 0 else None

    return {name: View(len(indices), partial(cell, cells)) for name, cells in columns.items()}


def _without(columns: ColumnValues, indices: Sequence[int]) -> ColumnValues:
    if not (skipped := set(indices)):
        return columns
    return _picked(columns, [-1 if index in skipped else index for index in range(max(map(len, columns.values())))])


def _free_path(path: Path, word: str) -> Path:
    words = chain([word], (f"{word}-{number}" for number in count(2)))
    paths = (path.with_name(f"{each}-{path.name}") for each in words)
    return next(other for other in paths if not other.exists())

"""Writes a table in the format of the file's suffix. A file appears whole or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fsspec.compression import compr

from graftlm.core.errors import GraftError
from graftlm.core.messages import quiet
from graftlm.tables.io.formats.base import Format, OutputTable, named_format, supported
from graftlm.tables.io.sources.file import detect_format
from graftlm.tables.io.table_file import COMPRESSIONS
from graftlm.tables.table import Table


def check_writable(path: Path) -> Format:
    """Returns the format of `path`. Calling it early raises what would otherwise be found only after the slow work."""
    if path.is_dir():
        raise GraftError(f"{path} is a folder. Name a file, such as {path / 'results.csv'}.")
    format = named_format(path)
    if format is None or format.write is None or (format.binary and path.suffix.lower() in COMPRESSIONS):
        raise GraftError(f"{path}: its extension names no table format. End the name with {supported(writing=True)}.")
    check_place(path)
    return format


def check_place(path: Path) -> None:
    """Checks that a file of any kind can be written at `path`."""
    if not path.parent.is_dir():
        raise GraftError(f"{path} cannot be written: there is no folder {path.parent}. Create it first.")
    if path.exists() and not os.access(path, os.W_OK):
        raise GraftError(f"{path} is read-only. Choose another name.")
    try:
        # Permission bits say nothing of read-only disks and access lists; trying does.
        probe = _temporary(path.resolve())
        probe.touch()
        probe.unlink()
        if path.is_file():
            path.open("ab").close()  # Excel locks the files that it shows.
    except OSError as error:
        raise cannot_write(path, error) from error


def write_table(
    table: Table, path: Path, columns: Mapping[str, Sequence[Any]], unless: Callable[[], bool] = lambda: False
) -> bool:
    """Writes `table` with `columns`, each of which has a value for every row. A user's file needs a `Destination`.

    A column whose exact name the table has is replaced, except in the rows where its value is None. `unless` is asked
    at the last moment, and the result says whether the file was written.
    """
    output = OutputTable(table, columns, path)
    format = _format_of(output, path)
    with _temporary_for(path) as (file, commit):
        _write(format, output, path, file)
        return commit(unless)


def try_writing(table: Table, path: Path, columns: Mapping[str, Sequence[Any]], spare_bytes: int = 0) -> None:
    """Raises what `write_table` would, also for want of room for `spare_bytes` more, and leaves nothing behind."""
    output = OutputTable(table, columns, path)
    format = _format_of(output, path)
    with quiet(warnings_too=True), _temporary_for(path) as (file, commit):  # Warnings are for the real write.
        size = spare_bytes + (format.check(output) if format.check else 0)
        for start in range(0, size, 2**20):
            file.write(os.urandom(min(2**20, size - start)))  # Some disks would compress zeros away.
        if not format.check:
            _write(format, output, path, file)
        commit(lambda: True)


def _format_of(output: OutputTable, path: Path) -> Format:
    """A file that is filled in place stays what it is, whatever its extension says."""
    named, file = check_writable(path), output.table.file
    own = detect_format(file, []) if file and output.in_place else named
    if own.write is None:
        raise GraftError(f"{path} is in the format {own.name}, which cannot be written. Choose another name.")
    return own


def _write(format: Format, output: OutputTable, path: Path, file: IO[bytes]) -> None:
    assert format.write
    own = output.table.file
    suffix = own.compressed_as if own and output.in_place else path.suffix.lower()
    compression, _, options = COMPRESSIONS.get(suffix, (None, b"", {}))
    with compr[compression](file, mode="wb", **options) as compressed:
        format.write(output, compressed)


def replace_file(path: Path, content: bytes) -> None:
    with _temporary_for(path) as (file, commit):
        file.write(content)
        commit(lambda: False)


@contextmanager
def _temporary_for(path: Path) -> Iterator[tuple[IO[bytes], Callable[[Callable[[], bool]], bool]]]:
    """Yields a temporary file, and a function that puts it in the place of `path` in one step, unless told not to."""
    final = path.resolve()  # A link stays a link.
    temporary = _temporary(final)

    def commit(unless: Callable[[], bool]) -> bool:
        borrowed.close()
        os.fsync(file.fileno())
        file.close()
        if is_wanted := not unless():
            temporary.replace(final)
        return is_wanted

    try:
        # A writer may close the borrowed one.
        with temporary.open("xb") as file, os.fdopen(file.fileno(), "wb", closefd=False) as borrowed:
            if final.exists():
                shutil.copymode(final, temporary)
            yield borrowed, commit
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        temporary.unlink(missing_ok=True)


def _temporary(path: Path) -> Path:
    return path.with_name(f".graftlm-{uuid.uuid4().hex}.tmp")


def cannot_write(path: Path, error: OSError) -> GraftError:
    is_full = error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", 0))
    fix = "Free some space on its disk" if is_full else "Close it if another program has it open"
    return GraftError(f"{path} cannot be written: {error.strerror}. {fix}, or choose another place.")

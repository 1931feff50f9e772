"""Writes a table in the format of the file's suffix. A file appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fsspec.compression import compr

from graftlm.core.messages import GraftError, quiet
from graftlm.data.formats.base import Output, named_format, supported
from graftlm.data.table import Table
from graftlm.data.table_file import COMPRESSIONS


def check_writable(path: Path) -> Callable[[Output, IO[bytes]], None]:
    """Returns the writer for `path`. Calling it early raises what would otherwise be found only after the slow work."""
    if path.is_dir():
        raise GraftError(f"{path} is a folder. Name a file, such as {path / 'results.csv'}.")
    format = named_format(path)
    if format is None or format.write is None or (format.binary and path.suffix.lower() in COMPRESSIONS):
        raise GraftError(f"{path}: its extension names no table format. End the name with {supported(writing=True)}.")
    check_place(path)
    return format.write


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
        raise _cannot_write(path, error) from error


def write_table(table: Table, path: Path, columns: Mapping[str, Sequence[Any]], trial: bool = False) -> None:
    """Writes `table` with `columns`, each of which has a value for every row.

    A column whose exact name the table has is replaced, except in the rows where its value is None.
    A `trial` raises what writing would, and writes nothing.
    """
    write = check_writable(path)
    if trial:
        with quiet(warnings_too=True), Path(os.devnull).open("wb") as null:  # Warnings are for the real write.
            return write(Output(table, columns), null)
    compression, _, options = COMPRESSIONS.get(path.suffix.lower(), (None, b"", {}))
    with _replacing(path) as file, compr[compression](file, mode="wb", **options) as compressed:
        write(Output(table, columns), compressed)


def replace_file(path: Path, content: bytes) -> None:
    with _replacing(path) as file:
        file.write(content)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a temporary file, which takes the place of `path` in one step if the block succeeds."""
    final = path.resolve()  # A link stays a link.
    temporary = _temporary(final)
    try:
        with temporary.open("xb") as file:
            if final.exists():
                shutil.copymode(final, temporary)
            with os.fdopen(file.fileno(), "wb", closefd=False) as borrowed:  # The block may close this one.
                yield borrowed
            os.fsync(file.fileno())
        temporary.replace(final)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        temporary.unlink(missing_ok=True)


def _temporary(path: Path) -> Path:
    return path.with_name(f".graftlm-{uuid.uuid4().hex}.tmp")


def _cannot_write(path: Path, error: OSError) -> GraftError:
    return GraftError(
        f"{path} cannot be written: {error.strerror}. Close it if another program has it open, or choose another place."
    )

"""Writes a table in the format of the file's suffix. A file appears whole or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from fsspec.compression import compr

from graftlm.core.errors import OutputError
from graftlm.core.messages import quiet
from graftlm.tables.io.formats.base import Format, OutputTable, named_format, supported
from graftlm.tables.io.sources.file import detect_format
from graftlm.tables.io.table_file import COMPRESSIONS
from graftlm.tables.table import Table


def check_writable(path: Path) -> Format:
    """Returns the format of `path`. Calling it early raises what would otherwise be found only after the slow work."""
    if path.is_dir():
        raise OutputError(f"{path} is a folder.", f"Name a file, such as {path / 'results.csv'}.")
    format = named_format(path)
    if format is None or format.write is None or (format.binary and path.suffix.lower() in COMPRESSIONS):
        fix = f"End the name with {supported(writing=True)}."
        raise OutputError(f"{path}: its extension names no table format.", fix)
    check_place(path)
    return format


def check_page(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"The report is a web page, and {path} is not named like one.", "End its name in .html.")
    check_place(path)
    if path.exists() and (page := path.read_bytes()) and b"graftlm" not in page:
        raise OutputError(f"{path} exists, and is no report of graftlm.", "Choose another name, or delete it.")


def check_place(path: Path) -> None:
    """Checks that a file of any kind can be written at `path`."""
    if not path.parent.is_dir():
        raise OutputError(f"{path} cannot be written: there is no folder {path.parent}.", "Create it first.")
    if path.exists() and not os.access(path, os.W_OK):
        raise OutputError(f"{path} is read-only.", "Choose another name.")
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
    return _replace(path, partial(_write, _format_of(output, path), output, path), unless)


def try_writing(table: Table, path: Path, columns: Mapping[str, Sequence[Any]], spare_bytes: int = 0) -> None:
    """Raises what `write_table` would, also for want of room for `spare_bytes` more, and leaves nothing behind."""
    output = OutputTable(table, columns, path)
    format = _format_of(output, path)

    def write(file: IO[bytes]) -> None:
        size = spare_bytes + (format.check(output) if format.check else 0)
        for start in range(0, size, 2**20):
            file.write(os.urandom(min(2**20, size - start)))  # Some disks would compress zeros away.
        if not format.check:
            _write(format, output, path, file)

    with quiet(warnings_too=True):  # Warnings are for the real write.
        _replace(path, write, unless=lambda: True)


def protected_rows(table: Table, path: Path, columns: Mapping[str, Sequence[Any]]) -> list[int]:
    """Returns the indices of the rows for which `write_table` would refuse, since they hold a formula or the like."""
    output = OutputTable(table, columns, path)
    format = _format_of(output, path)
    return format.protected(output) if format.protected else []


def _format_of(output: OutputTable, path: Path) -> Format:
    """A file that is filled in place stays what it is, whatever its extension says."""
    named = check_writable(path)
    own = detect_format(output.in_place, []) if output.in_place else named
    if own.write is None:
        raise OutputError(f"{path} is in the format {own.name}, which cannot be written.", "Choose another name.")
    return own


def _write(format: Format, output: OutputTable, path: Path, file: IO[bytes]) -> None:
    assert format.write
    suffix = output.in_place.compressed_as if output.in_place else path.suffix.lower()
    compression, _, options = COMPRESSIONS.get(suffix, (None, b"", {}))
    with compr[compression](file, mode="wb", **options) as compressed:
        format.write(output, compressed)


def replace_file(path: Path, content: bytes) -> None:
    _replace(path, lambda file: file.write(content), unless=lambda: False)


def _replace(path: Path, write: Callable[[IO[bytes]], Any], unless: Callable[[], bool]) -> bool:
    """Writes a temporary file, and puts it in the place of `path` in one step, unless it is told not to."""
    final = path.resolve()  # A link stays a link.
    temporary = _temporary(final)
    try:
        with temporary.open("xb") as file:
            if final.exists():
                shutil.copymode(final, temporary)
            with os.fdopen(file.fileno(), "wb", closefd=False) as borrowed:  # A writer may close what it is given.
                write(borrowed)
            os.fsync(file.fileno())
        if is_wanted := not unless():
            temporary.replace(final)
        return is_wanted
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        temporary.unlink(missing_ok=True)


def _temporary(path: Path) -> Path:
    return path.with_name(f".graftlm-{uuid.uuid4().hex}.tmp")


def cannot_write(path: Path, error: OSError) -> OutputError:
    is_full = error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", 0))
    fix = "Free some space on its disk" if is_full else "Close it if another program has it open"
    return OutputError(f"{path} cannot be written: {error.strerror}.", f"{fix}, or choose another place.")

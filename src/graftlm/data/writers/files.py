"""Checks the path, picks the format, and puts the file in place whole or not at all."""

import gzip
import io
import lzma
import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stderr
from pathlib import Path
from typing import Any

from graftlm.core.errors import GraftError
from graftlm.data.readers.formats import COMPRESSIONS, SUPPORTED, named_format
from graftlm.data.table import Table
from graftlm.data.writers.cells import Output
from graftlm.data.writers.delimited import csv_bytes, tsv_bytes
from graftlm.data.writers.json_rows import json_bytes, json_lines_bytes
from graftlm.data.writers.parquet import parquet_bytes
from graftlm.data.writers.xlsx import xlsx_bytes

_ENCODERS = {
    "CSV": csv_bytes,
    "TSV": tsv_bytes,
    "JSON": json_bytes,
    "JSON Lines": json_lines_bytes,
    "Parquet": parquet_bytes,
    "xlsx": xlsx_bytes,
}


def check_writable(path: Path) -> None:
    """Raises now what would otherwise be found only after the slow work."""
    if path.is_dir():
        raise GraftError(f"{path} is a folder. Name a file, such as {path / 'results.csv'}.")
    named = named_format(path)
    if named is None or (named in ("Parquet", "xlsx") and path.suffix.lower() in COMPRESSIONS):
        raise GraftError(f"{path}: its extension names no table format. End the name with {SUPPORTED}.")
    check_place(path)


def check_place(path: Path) -> None:
    """The same for a file of any format."""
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
            path.open("ab").close()  # Excel locks the files that it shows
    except OSError as error:
        raise _cannot_write(path, error) from error


def write_table(table: Table, path: Path, columns: Mapping[str, Sequence[Any]], trial: bool = False) -> None:
    """Writes `table` with `columns`, each of which has a value for every row.

    A column whose exact name the table has is replaced, except in the rows where its value is None.
    A `trial` raises what writing would, and writes nothing.
    """
    check_writable(path)
    with redirect_stderr(io.StringIO()) if trial else nullcontext():  # warnings are for the real write
        content = _ENCODERS[named_format(path) or ""](Output(table, columns))
    if trial:
        return
    if path.suffix.lower() == ".gz":
        content = gzip.compress(content, mtime=0)
    elif path.suffix.lower() == ".xz":
        content = lzma.compress(content)
    replace_file(path, content)


def replace_file(path: Path, content: bytes) -> None:
    """In one step: the file is the whole old one or the whole new one."""
    final = path.resolve()  # so that a link stays a link
    temporary = _temporary(final)
    try:
        with temporary.open("xb") as file:
            if final.exists():
                shutil.copymode(final, temporary)
            file.write(content)
            file.flush()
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

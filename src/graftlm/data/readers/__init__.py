"""Reads a table from a file, a folder or a Python object."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graftlm.core.errors import GraftError
from graftlm.data.readers.files import read_path
from graftlm.data.readers.objects import read_object
from graftlm.data.table import Table

__all__ = ["read_table"]


def read_table(
    data: Any,
    *,
    sheet: str | None = None,
    expect: Sequence[str] = (),
    encoding: str | None = None,
    separator: str | None = None,
) -> Table:
    """The table in `data`: a path, a DataFrame, a Hugging Face Dataset or a list of dicts.

    `expect` names columns that the caller will look for. They help to find the header, the separator and the
    sheet, and need not exist. An option that the format has no use for is ignored, so that one set of options
    serves several files. Whatever was skipped or guessed is in the table's notes.
    """
    if isinstance(data, Table):
        table = data
    elif isinstance(data, str | os.PathLike):
        table = read_path(Path(data), sheet=sheet, expect=expect, encoding=encoding, separator=separator)
    else:
        table = read_object(data)
    if not table.rows:
        detail = " below its header" if table.columns else ""
        raise GraftError(f"{table.name} has no rows{detail}. Give a table with a row for each example.")
    return table

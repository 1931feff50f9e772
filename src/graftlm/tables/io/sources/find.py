"""From what the user gave as DATA to the source of its rows."""

import glob
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from graftlm.core.errors import DataError, choices
from graftlm.core.paths import user_path
from graftlm.tables.io.formats.base import named_format
from graftlm.tables.io.formats.objects import is_instance, read_object
from graftlm.tables.io.sources.base import RowSource, natural_order
from graftlm.tables.io.sources.file import file_source
from graftlm.tables.io.sources.folder import files_source, folder_source
from graftlm.tables.io.sources.hub import fetch_dataset, is_hub_name
from graftlm.tables.io.sources.parallel import parallel_source, partners_of, side_of
from graftlm.tables.io.sources.remote import is_remote, mirror, public_name
from graftlm.tables.io.splits import choose_split
from graftlm.tables.io.table_file import ReadRequest, unreadable


def names_in(data: Any) -> list[str]:
    """Returns the paths or addresses that `data` is, and none if it holds rows itself."""
    items = data if isinstance(data, list | tuple) else [data]
    return list(map(os.fspath, items)) if all(isinstance(item, str | os.PathLike) for item in items) else []


def find_source(data: Any, request: ReadRequest) -> RowSource:
    if not (names := names_in(data)):
        return RowSource("the data", Path(), partial(read_object, data), is_instance(data, "datasets.Dataset"))
    if isinstance(data, str) and is_hub_name(data):
        place, splits = fetch_dataset(data, request)
        source = replace(_source_at(place, request), name=data)
        # The cache may lack the other splits, so the Hub's list of them counts.
        return source.as_split(data, choose_split(data, splits, request), splits) if splits else source
    paths = [path for name in names for path in (mirror(name) if is_remote(name) else local_paths(name))]
    name = public_name(names[0]) + (f" and {len(names) - 1} more" if names[1:] else "")
    if len(paths) == 1:
        return _source_at(paths[0], request, name if is_remote(name) else "")
    if folder := next((path for path in paths if path.is_dir()), None):
        raise DataError(f"{folder} is a folder.", "Give one folder, or several files.")
    return files_source(list(dict.fromkeys(paths)), request, name)


def _source_at(path: Path, request: ReadRequest, name: str = "") -> RowSource:
    if path.is_dir():
        return folder_source(path, request)
    partners = partners_of(path, request)
    return parallel_source(partners, request) if partners else file_source(path, request, name)


def check_exists(data: Any) -> None:
    """Refuses a local path that leads nowhere."""
    for name in names_in(data):
        if not (is_remote(name) or is_hub_name(name)):
            local_paths(name)


def local_paths(name: str) -> list[Path]:
    """Returns the path itself, the files that it matches as a pattern, or the parallel files that start with it."""
    path = user_path(name)
    try:
        path.stat()
        return [path]
    except OSError as error:
        if glob.has_magic(name) and (found := glob.glob(str(path), recursive=True)):  # noqa: PTH207
            return [Path(file) for file in sorted(found, key=natural_order)]
        if not isinstance(error, FileNotFoundError):
            raise unreadable(path, error) from error
    beside = sorted(path.parent.glob("*"))
    if len(sides := [file for file in beside if (side_of(file.name) or ("", ""))[1] == f"{path.name}.*"]) > 1:
        return sides
    tables = [file.name for file in beside if named_format(file)]
    raise DataError(f"{path} does not exist.", choices(path.name, tables) if tables else "Check the path.")

"""A data set on the Hugging Face Hub, by its name. Only the files of the wanted split are fetched."""

import glob
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from graftlm.core.errors import DataError, reworded
from graftlm.tables.io.formats.base import named_format
from graftlm.tables.io.sources.folder import METADATA_FILES, SAVED_SPLITS, check_one_table, table_files
from graftlm.tables.io.splits import by_split, choose_split
from graftlm.tables.io.table_file import ReadRequest

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?(?P<inside>(/\w[\w.-]*)*)/?", re.ASCII)


def is_hub_name(name: str) -> bool:
    """OWNER/NAME[@REVISION][/PATH] is a name unless there is a folder OWNER, or NAME is that of a table's file."""
    match = _NAME.fullmatch(name)
    return bool(match and not Path(Path(name).parts[0]).exists() and not named_format(Path(match["repository"])))


def fetch_dataset(name: str, request: ReadRequest) -> tuple[Path, list[str]]:
    """Returns the data set's place in the Hub's cache, and the names of all its splits."""
    import huggingface_hub as hub

    match = _NAME.fullmatch(name)
    assert match
    where: Any = {"repo_id": match["repository"], "repo_type": "dataset", "revision": match["revision"]}
    inside = match["inside"].lstrip("/")
    prefix = f"{inside}/" if inside else ""
    names = list[str]()
    with suppress(Exception):  # Without a connection, the download below gives what the cache has, or the error.
        names = [file.removeprefix(prefix) for file in hub.list_repo_files(**where) if file.startswith(prefix)]
    tables = table_files(names)
    unwanted = []
    splits = by_split(tables)
    if tables and not {*METADATA_FILES, SAVED_SPLITS} & set(names):
        wanted = splits[choose_split(name, splits, request)] if splits else tables
        check_one_table(name, wanted)
        unwanted = [glob.escape(prefix + file) for file in set(tables) - set(wanted)]
    fault = f"{name} does not exist, and the Hugging Face Hub gave no data set of that name"
    fix = "Check the path or the name. For a private one, run `hf auth login`."
    with reworded(DataError, fault, fix, Exception):  # The Hub client's errors share no base class.
        folder = hub.snapshot_download(**where, allow_patterns=[inside, f"{prefix}*"], ignore_patterns=unwanted)
    if not (place := Path(folder, inside)).exists():
        raise DataError(f"The data set {match['repository']} has no {inside!r}.", "Check the name.")
    return place, list(splits)

"""Opens a path and hands its content to the reader of its format."""

from collections.abc import Sequence
from pathlib import Path

from graftlm.core.errors import GraftError, choices
from graftlm.core.paths import user_path
from graftlm.data.readers.delimited import read_delimited
from graftlm.data.readers.formats import SUPPORTED, binary_format, decompress, is_json, named_format
from graftlm.data.readers.json_rows import read_json
from graftlm.data.readers.parquet import read_parquet
from graftlm.data.readers.text import decode
from graftlm.data.readers.xlsx import read_xlsx
from graftlm.data.table import Table

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def read_path(
    path: Path, *, sheet: str | None, expect: Sequence[str], encoding: str | None, separator: str | None
) -> Table:
    path = find_table(path)
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from error

    name, named = str(path), named_format(path)
    raw = decompress(raw, name)
    table: Table
    if (found := binary_format(raw, name)) == "Parquet":
        table = read_parquet(raw, name)
    elif found == "xlsx":
        table = read_xlsx(raw, name, sheet, expect)
    else:
        if named in ("Parquet", "xlsx") and b"\0" in raw[:4096] and not raw.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise GraftError(f"{name} is damaged, or is not a {named} file. Export it again.")
        text = decode(raw, name, encoding)
        if not text.content.strip():
            raise GraftError(f"{name} is empty. Give a table with a header and a row for each example.")
        if is_json(text.content, named):
            found = "JSON Lines" if named == "JSON Lines" else "JSON"
            table = read_json(text.content, name, one_per_line=named == "JSON Lines")
        else:
            found = "TSV" if named == "TSV" else "CSV"
            table = read_delimited(text, name, expect, separator, usual="\t" if named == "TSV" else ",")
        table.notes[:0] = text.notes
    if named and found != named:
        table.notes.insert(0, f"{name}: read as {found}, which is what it holds despite its extension.")
    table.folder = path.absolute().parent
    return table


def find_table(path: Path) -> Path:
    """The file that `path` stands for."""
    path = user_path(path)
    try:
        path.stat()
        return _metadata_file(path) if path.is_dir() else path
    except FileNotFoundError as error:
        raise GraftError(f"{path} does not exist. {_missing_hint(path)}") from error
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: OSError) -> GraftError:
    return GraftError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.")


def _metadata_file(folder: Path) -> Path:
    present = [folder / name for name in METADATA_FILES if (folder / name).is_file()]
    if len(present) == 1:
        return present[0]
    if present:
        raise GraftError(f"{folder} holds {' and '.join(path.name for path in present)}. Name the file to read.")
    if splits := sorted({str(path.parent) for name in METADATA_FILES for path in folder.glob(f"*/{name}")}):
        raise GraftError(f"{folder} has no metadata.csv or metadata.jsonl. Name one of these: {', '.join(splits)}.")
    raise GraftError(
        f"{folder} is a folder without metadata.csv or metadata.jsonl. Add one with a file_name column that "
        f"lists its files, or name a table: {SUPPORTED}."
    )


def _missing_hint(path: Path) -> str:
    if path.parts[0] in ("http:", "https:"):
        return "A table is not fetched from a URL: download it first."
    tables = sorted(other.name for other in path.parent.glob("*") if named_format(other))
    return choices(path.name, tables) if tables else "Check the path."

"""From a cell that names or holds a file to the file's bytes."""

import base64
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graftlm.core.cells import Origin, listed_texts
from graftlm.core.console import shorten
from graftlm.core.errors import GraftError
from graftlm.data.media.cache import digest_of, entry_path, read_entry, remembered, remove_entry, write_entry
from graftlm.data.media.download import fetch, is_url

BYTES = (bytes, bytearray, memoryview)


@dataclass(frozen=True)
class File:
    """A file's identity, and the way back to its bytes: they are held only if they are nowhere on disk."""

    digest: str
    name: str
    source: Path | bytes = field(repr=False)
    downloaded: bool = False  # then `source` is an entry of the cache

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        data = None
        with suppress(OSError):
            data = read_entry(self.source) if self.downloaded else self.source.read_bytes()
        # New content must not be encoded and then cached under the old digest.
        if data is None or digest_of(data) != self.digest:
            raise GraftError(f"{self.name} was changed or removed while it was in use. Run again.")
        return data


@contextmanager
def opened(cell: Any, origin: Origin) -> Iterator[tuple[File, bytes]]:
    """A cell's file and its bytes. A download that the block refuses is dropped, to be tried again next time."""
    file, data = _open(cell, origin)
    try:
        if not data:
            raise ValueError(f"{file.name} is empty. Replace it, or leave the cell blank")
        yield file, data
    except ValueError:
        if file.downloaded and isinstance(file.source, Path):
            remove_entry(file.source)
        raise


def measured(file: File, origin: Origin, section: str, measure: Callable[[], tuple[int, int]]) -> tuple[int, int]:
    """The result of checking a file. That of a table's file is remembered for later runs."""
    return measure() if origin.base is None else remembered(section, file.digest, measure)


def is_file_cell(cell: Any) -> bool:
    return isinstance(cell, (str, os.PathLike, Mapping, *BYTES))


def is_data_uri(text: str) -> bool:
    return text[:5].lower() == "data:"


def find_file(name: str, folder: Path) -> Path | None:
    """The file called `name`, also in a table that was written on Windows."""
    for spelling in (name, name.replace("\\", "/")):
        with suppress(OSError, RuntimeError):  # a name that is too long; "~" before an unknown user
            if (path := folder / Path(spelling).expanduser()).is_file():
                return path.absolute()
    return None


def split_names(text: str, folder: Path) -> list[str]:
    """The files that one cell lists: in brackets, or separated by ; | , or line breaks."""
    text = text.strip()
    if is_data_uri(text) or find_file(text, folder):
        return [text]
    if (names := listed_texts(text)) is None:
        # A URL may hold a separator itself, and a file's name a comma.
        urls, paths = r"(?i)[;|,\s]+(?=https?://)|[;|]$", r"[;|\n]|(?:(?<=\.\w{3})|(?<=\.\w{4})),"
        names = re.split(urls if is_url(text) else paths, text)
    return [name.strip() for name in names if name.strip()]


def unwrap(cell: Any) -> Any:
    """The bytes or the path in a Hugging Face dataset's {"bytes", "path"}. Other cells stay as they are."""
    return cell.get("bytes") or cell.get("path") or cell if isinstance(cell, Mapping) else cell


def _open(cell: Any, origin: Origin) -> tuple[File, bytes]:
    cell = unwrap(cell)
    if isinstance(cell, BYTES):
        return _held(bytes(cell), "the data in the cell")
    if not isinstance(cell, str | os.PathLike):
        raise ValueError(f"{shorten(repr(cell))} is not a file. Give a path, a URL or the file's bytes")
    name = os.fsdecode(cell).strip()
    if is_data_uri(name):
        return _held(decode_uri(name), "the data: URI")
    folder = origin.folder  # which refuses a request's URL too
    if is_url(name):
        return _download(name, origin)
    if (path := find_file(name, folder)) is None:
        raise ValueError(
            f"there is no file {shorten(name, 200)!r}. Correct the path: it is relative to {folder.absolute()}"
        )
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {name!r}: {error.strerror}. Check the file's permissions") from error
    return File(digest_of(data), repr(name), path), data


def _held(data: bytes, name: str) -> tuple[File, bytes]:
    return File(digest_of(data), name, data), data


def decode_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    data = urllib.parse.unquote_to_bytes(payload)
    try:
        return base64.b64decode(data + b"==", altchars=b"-_") if header.lower().endswith(";base64") else data
    except ValueError as error:
        raise ValueError("the data: URI is not valid base64. Encode the file again") from error


def _download(url: str, origin: Origin) -> tuple[File, bytes]:
    name = shorten(url, 200)
    if not origin.download:
        raise ValueError(f"{name} is a URL. Add --download (in Python, download=True) to fetch it")
    path = entry_path("downloads", digest_of(url.encode()))
    if (data := read_entry(path)) is None:
        data = fetch(url)
        if not write_entry(path, data):
            return _held(data, name)
    return File(digest_of(data), name, path, downloaded=True), data

"""From a cell that holds a file, or names it by path or URL, to the file's bytes."""

import base64
import json
import os
import re
import ssl
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graftlm.core.cells import Origin, digest_of, listed_texts
from graftlm.core.errors import DataError, reworded
from graftlm.core.messages import shorten
from graftlm.media.cache import read_entry, remove_entry, write_entry

BYTES = (bytes, bytearray, memoryview)
SILENCE_SECONDS = 30
TOTAL_SECONDS = 300
MAX_BYTES = 200 * 2**20


@dataclass(frozen=True)
class File:
    """A file's identity, and the way back to its bytes. They are held only if they are nowhere on the disk."""

    digest: str
    name: str
    source: Path | bytes | str = field(repr=False)  # A string is the key of a download in the cache.

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        data = None
        with suppress(OSError):
            data = read_entry("downloads", self.source) if isinstance(self.source, str) else self.source.read_bytes()
        # New content must not be encoded and then cached under the old digest.
        if data is None or digest_of(data) != self.digest:
            raise self.changed()
        return data

    def changed(self) -> DataError:
        return DataError(f"{self.name} was changed or removed while it was in use.", "Run again.")


@contextmanager
def opened(cell: Any, origin: Origin) -> Iterator[tuple[File, bytes]]:
    """Yields a cell's file and its bytes. A download that the block refuses is dropped, to be tried again next time."""
    file, data = _open(cell, origin)
    try:
        if not data:
            raise DataError(f"{file.name} is empty.", "Replace it, or leave the cell blank.")
        yield file, data
    except ValueError:
        if isinstance(file.source, str):
            remove_entry("downloads", file.source)
        raise


def measured(file: File, origin: Origin, section: str, measure: Callable[[], tuple[int, ...]]) -> tuple[int, ...]:
    """Checks a file with `measure`. For a table's file, a successful result is remembered for later runs."""
    if origin.base is None:
        return measure()
    if stored := read_entry(section, file.digest):
        return tuple(json.loads(stored))
    result = measure()
    write_entry(section, file.digest, json.dumps(result).encode())
    return result


def is_file_cell(cell: Any) -> bool:
    return isinstance(cell, (str, os.PathLike, Mapping, *BYTES))


def is_data_uri(text: str) -> bool:
    return text[:5].lower() == "data:"


def find_file(name: str, folder: Path) -> Path | None:
    """Returns the file called `name`, also for a table that was written on Windows."""
    for variant in (name, name.replace("\\", "/")):
        with suppress(OSError, RuntimeError):  # The name may be too long, or have "~" before an unknown user.
            if (path := folder / Path(variant).expanduser()).is_file():
                return path.absolute()
    return None


def split_names(text: str, folder: Path) -> list[str]:
    """Returns the files that one cell lists, in brackets, or separated by ; | , or line breaks."""
    text = text.strip()
    if is_data_uri(text) or find_file(text, folder):
        return [text]
    if (names := listed_texts(text)) is None:
        # A URL may hold a separator itself, and a file's name a comma.
        urls, paths = r"(?i)[;|,\s]+(?=https?://)|[;|]$", r"[;|\n]|(?:(?<=\.\w{3})|(?<=\.\w{4})),"
        names = re.split(urls if is_url(text) else paths, text)
    return [name.strip() for name in names if name.strip()]


def only_item(cell: Any, origin: Origin, what: str) -> Any:
    """Returns the file in a cell that lists one. Any other cell stays as it is."""
    items = split_names(cell, origin.folder) if isinstance(cell, str) else cell
    if not (isinstance(items, list | tuple) and items and is_file_cell(items[0])):
        return cell
    if len(items) > 1:
        raise DataError(f"the cell lists {len(items)} {what}.", "Join them, or give each a column of its own.")
    return items[0]


def unwrap(cell: Any) -> Any:
    """Returns the bytes or the path in a Hugging Face dataset's {"bytes", "path"}. Other cells stay as they are."""
    return cell.get("bytes") or cell.get("path") or cell if isinstance(cell, Mapping) else cell


def _open(cell: Any, origin: Origin) -> tuple[File, bytes]:
    cell = unwrap(cell)
    if isinstance(cell, BYTES):
        return _held(bytes(cell), "the data in the cell")
    if not isinstance(cell, str | os.PathLike):
        raise DataError(f"{shorten(repr(cell))} is not a file.", "Give a path, a URL or the file's bytes.")
    name = os.fsdecode(cell).strip()
    if is_data_uri(name):
        return _held(decode_uri(name), "the data: URI")
    folder = origin.folder  # In the server this raises, for a URL too.
    if is_url(name):
        return _download(name, origin)
    if (path := find_file(name, folder)) is None:
        fix = f"Correct the path, which is relative to {folder.absolute()}. Or name the files' folder with --media."
        raise DataError(f"there is no file {shorten(name, 200)!r}.", fix, code="missing_file")
    with reworded(DataError, f"cannot read {name!r}", "Check the file's permissions.", OSError):
        data = path.read_bytes()
    return File(digest_of(data), repr(name), path), data


def _held(data: bytes, name: str) -> tuple[File, bytes]:
    return File(digest_of(data), name, data), data


def decode_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    data = urllib.parse.unquote_to_bytes(payload)
    try:
        return base64.b64decode(data + b"==", altchars=b"-_") if header.lower().endswith(";base64") else data
    except ValueError as error:
        raise DataError("the data: URI is not valid base64.", "Encode the file again.") from error


def _download(url: str, origin: Origin) -> tuple[File, bytes]:
    name = shorten(url, 200)
    if not origin.download:
        raise DataError(f"{name} is a URL.", "Add --download (in Python, download=True) to fetch it.", code="url")
    key = digest_of(url.encode())
    if (data := read_entry("downloads", key)) is None:
        data = _fetch(url)
        if not write_entry("downloads", key, data):
            return _held(data, name)
    return File(digest_of(data), name, key), data


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def _fetch(url: str) -> bytes:
    import httpx

    deadline, data = time.monotonic() + TOTAL_SECONDS, bytearray()
    headers = {"User-Agent": "graftlm", "Accept-Encoding": "identity"}
    trust = ssl.create_default_context()  # These are the system's certificates, a company's own among them.
    fault, fix = f"cannot download {shorten(url, 200)}", "Check the address, or save the file and give its path."
    with (
        reworded(DataError, fault, fix, httpx.HTTPError, httpx.InvalidURL, ValueError),
        httpx.stream("GET", url, headers=headers, verify=trust, timeout=SILENCE_SECONDS, follow_redirects=True) as got,
    ):
        for chunk in got.raise_for_status().iter_bytes():
            data += chunk
            if max(int(got.headers.get("Content-Length", 0)), len(data)) > MAX_BYTES:
                raise DataError(f"{fault}: it is larger than {MAX_BYTES // 2**20} MB.", fix)
            if time.monotonic() > deadline:
                raise DataError(f"{fault}: it takes longer than {TOTAL_SECONDS} seconds.", fix)
    return bytes(data)

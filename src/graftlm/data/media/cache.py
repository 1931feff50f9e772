"""The folder where downloads, checks of files and encoders' outputs are kept between runs."""

import contextlib
import hashlib
import json
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path

from graftlm.core.console import warn
from graftlm.core.paths import cache_folder

_warned: set[Path] = set()


def digest_of(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def entry_path(section: str, key: str) -> Path:
    return cache_folder() / section / key[:2] / key


def write_entry(path: Path, data: bytes) -> bool:
    """Stores `data` after its checksum, whole or not at all. A failure gives one warning, and False."""
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(data) + data)
        partial.replace(path)
    except OSError as error:
        remove_entry(partial)
        if (folder := cache_folder()) not in _warned:
            _warned.add(folder)
            warn(
                f"Cannot write to the cache {folder} ({error.strerror}), so the next run repeats this work. "
                "Set GRAFTLM_CACHE to a folder that you can write to."
            )
        return False
    return True


def read_entry(path: Path) -> bytes | None:
    """What `write_entry` stored, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[4:]
    return data if data and stored[:4] == _checksum(data) else None


def remove_entry(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def remembered(section: str, key: str, measure: Callable[[], tuple[int, int]]) -> tuple[int, int]:
    """The result of `measure`, which runs once for each key. Its failures are not remembered."""
    path = entry_path(section, key)
    if stored := read_entry(path):
        first, second = json.loads(stored)
        return first, second
    result = measure()
    write_entry(path, json.dumps(result).encode())
    return result


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")

"""The folder where downloads, checks of files and encoders' outputs are kept between runs.

Each entry is a file that starts with its checksum. diskcache would notice no damage, could not read a read-only
folder, and would need working locks in a folder that several machines share.
"""

import os
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

from graftlm.core.messages import warn
from graftlm.core.paths import cache_folder

_warned: set[Path] = set()


def write_entry(section: str, key: str, data: bytes) -> bool:
    """Stores an entry whole or not at all, and returns whether it could. The first failure gives a warning."""
    partial = _path(section, key).with_name(f"{uuid.uuid4().hex}.partial")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(data) + data)
        partial.replace(_path(section, key))
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        if (folder := cache_folder()) not in _warned:
            _warned.add(folder)
            fault = f"Cannot write to the cache {folder} ({error.strerror}), so the next run repeats this work."
            warn(f"{fault} Set GRAFTLM_CACHE to a folder that you can write to.")
        return False
    return True


def read_entry(section: str, key: str) -> bytes | None:
    """Returns None if the entry is missing or damaged."""
    with suppress(OSError):
        stored = _path(section, key).read_bytes()
        if stored[:4] == _checksum(stored[4:]):
            return stored[4:] or None
    return None


def has_entry(section: str, key: str) -> bool:
    return os.path.isfile(_path(section, key))  # noqa: PTH113 (Path.is_file raises where access is denied.)


def remove_entry(section: str, key: str) -> None:
    with suppress(OSError):
        _path(section, key).unlink()


def _path(section: str, key: str) -> Path:
    return cache_folder() / section / key[:2] / key


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")

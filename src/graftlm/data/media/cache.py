"""The folder where downloads, checks of files and encoders' outputs are kept between runs."""

import hashlib
import shutil
import sqlite3
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import diskcache

from graftlm.core.console import warn
from graftlm.core.errors import first_line
from graftlm.core.paths import cache_folder

_FAILURES = (OSError, sqlite3.Error, diskcache.Timeout)
_warned: set[Path] = set()


def digest_of(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def write_entry(section: str, key: str, data: bytes) -> bool:
    """Returns whether it worked. The first failure gives a warning."""
    folder = cache_folder() / section
    try:
        if not _exists(folder):  # It may have been deleted since it was opened.
            _open.cache_clear()
        return _open(folder).set(key, _checksum(data) + data)
    except _FAILURES as error:
        if type(error) is sqlite3.DatabaseError:  # The database is damaged, so the section starts again.
            shutil.rmtree(folder, ignore_errors=True)
        elif cache_folder() not in _warned:
            _warned.add(cache_folder())
            reason = getattr(error, "strerror", None) or first_line(error)
            warn(
                f"Cannot write to the cache {cache_folder()} ({reason}), so the next run repeats this work. "
                "Set GRAFTLM_CACHE to a folder that you can write to."
            )
        return False


def read_entry(section: str, key: str) -> bytes | None:
    """Returns None if the entry is missing or damaged. The checksum is ours, since diskcache notices no damage."""
    with suppress(*_FAILURES):
        stored = _exists(folder := cache_folder() / section) and _open(folder).get(key)
        if isinstance(stored, bytes) and stored[:4] == _checksum(stored[4:]):
            return stored[4:] or None
    return None


def has_entry(section: str, key: str) -> bool:
    with suppress(*_FAILURES):
        return _exists(folder := cache_folder() / section) and key in _open(folder)
    return False


def remove_entry(section: str, key: str) -> None:
    with suppress(*_FAILURES):
        _open(cache_folder() / section).delete(key)


class _WithoutPickle(diskcache.Disk):
    def fetch(self, mode: int, *args: Any) -> Any:
        """Only bytes are stored. Unpickling would let whoever can write to the cache run code."""
        return None if mode == diskcache.core.MODE_PICKLE else super().fetch(mode, *args)


@lru_cache
def _open(folder: Path) -> diskcache.Cache:
    # SQLite's default here, a write-ahead log, does not work in a folder that several machines share.
    return diskcache.Cache(
        folder, disk=_WithoutPickle, eviction_policy="none", sqlite_journal_mode="truncate", sqlite_synchronous=0
    )


def _exists(folder: Path) -> bool:
    return (folder / diskcache.core.DBNAME).is_file()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")

"""Paths as users give them, the folder of our cache, and what tells whether a file has changed."""

import hashlib
import os
from pathlib import Path

from platformdirs import user_cache_path

Location = str | os.PathLike[str]  # A path, or where a function says so, an address or a name on the Hub.


def user_path(path: str | os.PathLike[str]) -> Path:
    """Reads a leading ~ as the home folder. `expanduser` would also take "~name", which may be a file."""
    path = Path(path)
    return Path.home().joinpath(*path.parts[1:]) if path.parts[:1] == ("~",) else path


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(path: Path) -> tuple[int, int] | None:
    """Returns a file's size and date, if it is there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def cache_folder() -> Path:
    if chosen := os.environ.get("GRAFTLM_CACHE"):
        return Path(chosen).expanduser().absolute()
    return user_cache_path("graftlm", appauthor=False, opinion=False)

"""Paths as users give them, and the folder of our cache."""

import os
import sys
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With a leading ~ as the home folder. `expanduser` would also take "~name", which may be a file."""
    path = Path(path)
    return Path.home().joinpath(*path.parts[1:]) if path.parts[:1] == ("~",) else path


def cache_folder() -> Path:
    if chosen := os.environ.get("GRAFTLM_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    elif sys.platform == "darwin":
        base = Path.home() / "Library" / "Caches"
    else:
        base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return base / "graftlm"

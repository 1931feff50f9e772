"""Files on another machine. fsspec copies them to the cache, since a table is read more than once."""

import filecmp
import re
import urllib.parse
from glob import has_magic
from pathlib import Path, PurePosixPath

import fsspec
from filelock import FileLock

from graftlm.core.cells import digest_of
from graftlm.core.errors import ResourceError, first_line
from graftlm.core.messages import progress
from graftlm.core.paths import cache_folder
from graftlm.media.files import is_url

_REMOTE = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")


def is_remote(name: str) -> bool:
    return bool(_REMOTE.match(name))


def public_name(url: str) -> str:
    """Returns the address without its password or signature, for messages."""
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", url.partition("?")[0] if is_url(url) else url)


def mirror(url: str) -> list[Path]:
    """Returns the local copy of a file or a folder, or those of the files that a pattern matches."""
    copy = cache_folder() / "remote" / digest_of(public_name(url).encode())
    try:
        filesystem, path = fsspec.url_to_fs(url)
        is_pattern = has_magic(path) and not is_url(url)
        is_folder = not (is_pattern or is_url(url)) and filesystem.isdir(path)
        files = filesystem.find(path) if is_folder else filesystem.glob(path) if is_pattern else [path]
        if not files:
            raise FileNotFoundError("nothing is there")
        root = path.rstrip("/") if is_folder else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        copies = {file: copy / _local_name(file, root, is_url(url)) for file in sorted(files)}
        copy.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_suffix(".lock")), progress("Fetching", len(copies)) as advance:
            for file, local in copies.items():
                _fetch(filesystem, file, local, always=is_url(url))
                advance()
            kept = {*copies.values(), *map(_stamp_of, copies.values())}
            for old in [old for old in copy.rglob("*") if old.is_file() and old not in kept]:
                old.unlink()
    except Exception as error:  # Each file system has errors of its own.
        reason = first_line(error).replace(url, public_name(url)).rstrip(".")
        reason = "it does not exist, or may not be read" if isinstance(error, FileNotFoundError) else reason
        fix = "Check the address and your credentials, or download it."
        raise ResourceError(f"{public_name(url)} cannot be fetched: {reason}.", fix) from error
    return [copy] if is_folder else list(copies.values())


def _local_name(file: str, root: str, is_address: bool) -> Path:
    """A name on the other machine must not lead out of the copy."""
    name = PurePosixPath(urllib.parse.urlsplit(file).path).name if is_address else file.removeprefix(root)
    return Path(*[part.replace(":", "_") for part in re.split(r"[/\\]", name) if part.strip(".")] or ["table"])


def _stamp_of(local: Path) -> Path:
    return local.with_name(f".{local.name}.stamp")


def _fetch(filesystem: fsspec.AbstractFileSystem, file: str, local: Path, always: bool) -> None:
    """A copy is used again while the file's size, date and checksum stay. fsspec has none of those for HTTP."""
    stamp = _stamp_of(local)
    key = "" if always else str(filesystem.ukey(file))
    if key and local.is_file() and stamp.is_file() and stamp.read_text() == key:
        return
    local.parent.mkdir(parents=True, exist_ok=True)
    filesystem.get_file(file, str(partial := local.with_name(f".{local.name}.part")))
    # An unchanged copy keeps its date, since another process may be reading it.
    if not (local.is_file() and filecmp.cmp(partial, local, shallow=False)):
        partial.replace(local)
    stamp.write_text(key)

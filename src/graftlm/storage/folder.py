"""The layout of a model folder, how one is found, and how it changes in one step. It does not import torch.

`graftlm.json` names a subfolder that holds everything else. A save fills a new subfolder and then replaces that
one file, so at every moment the folder holds the whole old model or the whole new one.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from graftlm.core.errors import GraftError, ModelError, OutputError, first_line
from graftlm.core.hub_cache import cached_snapshot, hub_answers
from graftlm.core.paths import file_digest, user_path
from graftlm.model.spec import Spec
from graftlm.storage.migrations import FORMAT_VERSION, migrate

MANIFEST = "graftlm.json"
CARD = "README.md"
CHECKPOINT = "graftlm-checkpoint"
PREPARED = "prepared"  # The part of a checkpoint that has the examples which were prepared before training.
LOCK = "graftlm.lock"
JUDGES = "judges"
STAGING = ".graftlm-export"
_PARTS = re.compile(r"graftlm-weights-[0-9a-f]{8}")  # A save deletes such folders, so no user's folder may match.
_UNFINISHED = re.compile(rf"{_PARTS.pattern}|{STAGING}-[0-9a-f]{{8}}")
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", CHECKPOINT)
NEW_FOLDER = "Give --out a new or empty folder."
_TRAINED_FOLDER = "Give the folder that `graftlm train --out` wrote."


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuses a place where saving would fail or harm something."""
    if (folder / MANIFEST).is_file():
        if not overwrite:
            fix = "Choose another --out, or replace it with --overwrite."
            raise OutputError(f"{folder} already holds a model.", fix)
    elif folder.is_dir():
        others = [path.name for path in folder.iterdir() if not (is_leftover(path) or path.name in _LITTER)]
        if others:
            raise OutputError(f"{folder} holds other files, such as {min(others)}.", NEW_FOLDER)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise OutputError(f"{existing} is a file, so the model cannot be saved there.", NEW_FOLDER)
    if not os.access(existing, os.W_OK):
        raise OutputError(f"You may not write to {existing}.", "Give --out another folder.")


def check_export_destination(folder: Path) -> None:
    with writing(folder, "export", NEW_FOLDER):
        if folder.exists() and not (folder.is_dir() and all(map(is_leftover, folder.iterdir()))):
            raise OutputError(f"{folder} is not an empty folder.", "Give --out a new one.")


def is_leftover(path: Path) -> bool:
    """Whether a save or an export that was killed may have left it."""
    return path.name == LOCK or bool(_UNFINISHED.fullmatch(path.name))


def check_run_destination(folder: Path, reuse: bool) -> None:
    """Also refuses the folder of an unfinished run, unless the user asked to `reuse` it by resuming or overwriting."""
    if checkpoint_manifests(folder) and not reuse:
        raise OutputError(f"{folder} holds an unfinished run.", "Go on with --resume, or start again with --overwrite.")
    check_destination(folder, reuse)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs and saves out of a folder, since each would delete the other's half-written files.

    The thread that holds the lock may take it again. The system releases it if the process dies.
    """
    check_destination(folder, overwrite=True)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder.resolve() / LOCK, timeout=0, is_singleton=True)
    with writing(folder):
        try:
            lock.acquire()
        except Timeout:
            fix = "Wait for it to end. Or choose another --out."
            raise OutputError(f"Another run or save is writing to {folder}.", fix) from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            # The file is removed while it is still locked. filelock notices that in a process that opened it.
            with contextlib.suppress(OSError):
                (folder / LOCK).unlink()
        lock.release()
        with contextlib.suppress(OSError):  # A folder that is not empty stays.
            for path in created:
                path.rmdir()


def is_finished(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and not checkpoint_manifests(folder) and not is_stopped(folder)


def is_stopped(folder: Path) -> bool:
    """Whether the folder's model is what a stopped run left."""
    return "stopped_at" in read_manifest(folder)["training"]


def checkpoint_manifests(folder: Path) -> list[Path]:
    """Returns those of a run that has trained. One that a killed save left inside its subfolder does not count."""
    paths = folder.glob(f"{CHECKPOINT}/**/{MANIFEST}")
    return sorted(path for path in paths if path.parent.name != PREPARED and not _PARTS.fullmatch(path.parent.name))


def commit(folder: Path, manifest: dict[str, Any], fill: Callable[[Path], None]) -> None:
    """Has `fill` write a new subfolder, and makes that the folder's model. The caller holds the lock."""
    parts = folder / f"graftlm-weights-{secrets.token_hex(4)}"
    remove_unused(folder)  # What a killed save left may take the space that this one needs.
    try:
        with writing(folder):
            parts.mkdir(parents=True)
            fill(parts)
            paths = sorted(path for path in parts.rglob("*") if path.is_file())
            files = {path.relative_to(parts).as_posix(): file_digest(path) for path in paths}
            whole = {"format_version": FORMAT_VERSION, **manifest, "parts": parts.name, "sha256": files}
            (parts / MANIFEST).write_bytes(manifest_bytes(whole))
            for path in [*paths, parts / MANIFEST]:
                with contextlib.suppress(OSError):  # safetensors makes its files private. Not every disk has modes.
                    shutil.copymode(parts / MANIFEST, path)
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            _sync({*(path.parent for path in paths), parts, folder})
    except BaseException:
        shutil.rmtree(parts, ignore_errors=True)
        raise
    with writing(folder):
        (parts / MANIFEST).replace(folder / MANIFEST)
    _sync({folder})
    remove_unused(folder)


def manifest_bytes(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=2, ensure_ascii=False).encode() + b"\n"


def remove_unused(folder: Path) -> None:
    """Removes the subfolders that the manifest does not name. If it cannot be read, all of them stay."""
    with contextlib.suppress(GraftError, OSError):
        used = read_manifest(folder).get("parts") if (folder / MANIFEST).exists() else None
        for old in folder.iterdir():
            if _UNFINISHED.fullmatch(old.name) and old.name != used:
                shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def writing(folder: Path, verb: str = "save", fix: str = "What it held is unchanged.") -> Iterator[None]:
    """Reports a failed write. safetensors and tokenizers report a full disk in their own ways."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or type(error).__name__ == "SafetensorError" or "(os error " in str(error):
            raise OutputError(f"Cannot {verb} to {folder}: {first_line(error)}.", fix) from error
        raise


def _sync(folders: set[Path]) -> None:
    """Flushes the folders' lists of files to the disk, so that a power cut cannot reorder the steps of a save."""
    for folder in folders:
        with contextlib.suppress(OSError):  # Windows and some network disks cannot sync a folder.
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def find_model(name: str | os.PathLike[str]) -> Path:
    """Returns a model's folder. OWNER/NAME[@REVISION] is fetched from the Hub, unless a folder OWNER is here."""
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if not match or Path(Path(name).parts[0]).exists():
        return user_path(name)
    from huggingface_hub import hf_hub_download, snapshot_download

    place = match["repository"], match["revision"], MANIFEST
    cached = cached_snapshot(*place)
    # A branch moves with each push, so the Hub is asked where it is now. A commit never changes.
    if cached and _has_parts(cached) and (cached.name == match["revision"] or not hub_answers(*place)):
        return cached
    try:
        if not hub_answers(*place):
            raise ConnectionError("it cannot be reached, and this machine's cache has no copy")
        folder = Path(hf_hub_download(match["repository"], MANIFEST, revision=match["revision"])).parent
        wanted = [MANIFEST, f"{read_manifest(folder)['parts']}/*"]  # Earlier uploads' weights are left out.
        # In the Hub's cache, a snapshot's folder is named after its commit.
        return Path(snapshot_download(match["repository"], revision=folder.name, allow_patterns=wanted))
    except GraftError:
        raise
    except Exception as error:  # The Hub client's errors share no base class.
        fault = f"{name} is not a folder, and the Hugging Face Hub gave no graftlm model of that name"
        raise ModelError(f"{fault} ({first_line(error).rstrip('.')}).", _TRAINED_FOLDER, "no_model") from error


def _has_parts(folder: Path) -> bool:
    manifest = read_manifest(folder)
    with reading(folder / MANIFEST):
        return all((folder / manifest["parts"] / name).is_file() for name in manifest["sha256"])


def read_spec(manifest: dict[str, Any], folder: Path) -> Spec:
    with reading(folder / MANIFEST):
        spec, parts = Spec.parse(manifest["model"]), folder.absolute() / manifest["parts"]
        roles = {name.split("/")[1] for name in manifest["sha256"] if name.startswith(f"{JUDGES}/")}
        copies = {role: str(parts / JUDGES / role) for role in roles}
        return spec.replace(judges=spec.judges.model_dump() | {"copies": copies})


def open_spec(folder: Path) -> Spec:
    """Returns what a model is, without a look at its weights."""
    return read_spec(read_manifest(folder), folder)


def column_names(folder: Path) -> tuple[list[str], list[str]]:
    """Returns a model's input columns and its training table's others, without reading its weights."""
    manifest = read_manifest(folder)
    with reading(folder / MANIFEST):
        return [column["name"] for column in manifest["model"]["columns"]], list(manifest["model"]["other_columns"])


def open_folder(folder: Path, checked: str = ".safetensors") -> tuple[dict[str, Any], Path]:
    """Returns the manifest and the subfolder, after checking that every file is there.

    Files whose names end in `checked` must match their hashes. That leaves out JSON, whose line ends git may change.
    """
    manifest = read_manifest(folder)
    with reading(folder / MANIFEST):
        parts, files = folder / manifest["parts"], dict(manifest["sha256"])
        if not _PARTS.fullmatch(manifest["parts"]) or any(".." in name or Path(name).anchor for name in files):
            raise ValueError("it names a place outside its folder")
    if pickled := next(parts.rglob("*.bin"), None):  # transformers would unpickle it.
        raise ModelError(f"{pickled} was not saved by graftlm, and such a file can hold code.", "Remove it.")
    for name, digest in files.items():
        with reading(parts / name):
            if not (parts / name).is_file():
                raise ValueError("it is missing")
            if name.endswith(checked) and file_digest(parts / name) != digest:
                raise ValueError("it was cut or altered after saving")
    return manifest, parts


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest of a model or of a checkpoint, in today's format."""
    with reading(path := folder / MANIFEST):
        if not path.is_file():
            if checkpoint_manifests(folder):
                raise ModelError(f"{folder} holds an unfinished run.", "Finish it with `graftlm train --resume`.")
            fault = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
            raise ModelError(f"{folder} {fault}.", _TRAINED_FOLDER, "no_model")
        manifest = json.loads(path.read_bytes())
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            fault = f"{folder} has format version {version}, and this graftlm reads up to {FORMAT_VERSION}."
            raise ModelError(fault, "Upgrade graftlm.")
        migrate(manifest)
    return manifest


@contextlib.contextmanager
def reading(path: Path, fault: type[Exception] = ValueError) -> Iterator[None]:
    """Reports the usual errors of a damaged file, and a library's own `fault`."""
    try:
        yield
    except ModelError:
        raise
    except PermissionError as error:
        raise ModelError(f"You may not read {path}.", "Change its permissions.") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, fault) as error:
        damage = f"The model file {path} is damaged: {first_line(error).rstrip('.')}."
        raise ModelError(damage, "Copy the model folder again, or retrain.") from error

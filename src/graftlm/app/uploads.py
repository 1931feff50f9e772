"""Takes uploaded files and zip archives into a sheet's folder, and nowhere else."""

import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from graftlm.app.workspace import LITTER, CannotSave, Record, Workspace
from graftlm.core.errors import DataError, first_line
from graftlm.core.messages import shorten
from graftlm.tables.io.formats.base import named_format
from graftlm.web.errors import HTTPError

MAX_BYTES, MAX_FILES = 4 * 10**9, 100_000  # These hold for an upload, and again for all that its archives unpack to.
# Windows would take the last kind for a device, and a colon for a drive.
_UNSAFE = re.compile(r"\.\.|.*[\x00-\x1f:].*|.*[. ]|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE | re.DOTALL)


@dataclass
class Allowance:
    """Counts files and their bytes as they are written, since a stated size may be false."""

    size: int = 0
    files: int = 0

    def take(self, size: int = 0, files: int = 0) -> None:
        self.size, self.files = self.size + size, self.files + files
        if self.size > MAX_BYTES or self.files > MAX_FILES:
            limits = f"{MAX_BYTES / 1e9:g} GB and {MAX_FILES:,} files"
            raise HTTPError(413, f"An upload may have {limits}, also when unpacked.", "Split the sheet into parts.")


class Upload:
    def __init__(self, workspace: Workspace) -> None:
        self.id = secrets.token_hex(8)
        self.folder = workspace.folder / "sheets" / self.id
        self.allowance = Allowance()

    @contextmanager
    def new_file(self, name: str) -> Iterator[IO[bytes]]:
        """Yields a file to write. It is removed if the block fails."""
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if not parts or name.startswith(("/", "\\")) or any(map(_UNSAFE.fullmatch, parts)):
            raise DataError(f"{shorten(name, 200)!r} is no safe name for a file inside the workspace.", "Rename it.")
        path, is_open = self.folder.joinpath(*parts), False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                is_open = True
                yield file
        except BaseException as error:
            if is_open:
                path.unlink(missing_ok=True)
            if isinstance(error, FileExistsError | NotADirectoryError):
                fault = f"Two files are called {shorten(name, 200)!r}."
                raise DataError(fault, "Leave one out, or rename it.") from None
            if isinstance(error, OSError):
                raise CannotSave(f"{shorten(name)}: {error.strerror}") from error
            raise

    def unpack(self, archive: Path, allowance: Allowance) -> None:
        """A link in the archive becomes a plain file, so it cannot lead out of the folder either."""
        try:
            with zipfile.ZipFile(archive) as packed:
                entries = [entry for entry in packed.infolist() if not (entry.is_dir() or is_litter(entry.filename))]
                Allowance().take(sum(entry.file_size for entry in entries), len(entries))
                for entry in entries:
                    allowance.take(files=1)
                    with packed.open(entry) as source, self.new_file(_name_of(entry)) as file:
                        while block := source.read(2**20):
                            allowance.take(len(block))
                            file.write(block)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, UnicodeError) as error:
            fault = f"{archive.name} cannot be unpacked ({first_line(error).rstrip('.')})."
            raise DataError(fault, "Make the zip again without a password, or choose the folder itself.") from None

    def unpack_archives(self) -> None:
        allowance = Allowance()
        for archive in [path for path in self.folder.glob("*") if path.suffix.lower() == ".zip" and path.is_file()]:
            self.unpack(archive, allowance)
            archive.unlink()

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def upload_folder(workspace: Workspace, sheet: Record) -> Path:
    """Returns the folder with all the files that came with a sheet."""
    return workspace.folder.joinpath(*Path(sheet["file"]).parts[:2])


def is_litter(name: str) -> bool:
    """Whether it is one of the files that a system or Excel leaves beside the user's own."""
    parts = re.split(r"[/\\]", name)
    return "__MACOSX" in parts or parts[-1].startswith(("._", "~$")) or parts[-1] in LITTER


def find_sheet(folder: Path, chosen: str | None = None) -> Path:
    """Returns the one table in `folder`, or else the `chosen` one. Those in subfolders count only if no other does."""
    found = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    names = [name for name, path in found.items() if named_format(path) and not is_litter(name)]
    names = names or [name for name in found if "/" not in name and name.lower().endswith(".txt")]
    if chosen in names:
        return found[chosen or ""]
    if not names:
        raise DataError("There is no sheet among these files.", "Add one, as an xlsx, CSV, JSON or Parquet file.")
    if len(names := [name for name in names if "/" not in name] or names) > 1:
        raise HTTPError(422, f"There are several sheets: {', '.join(names[:8])}.", "Choose one.", sheets=names[:100])
    return found[names[0]]


def remove_unfinished(workspace: Workspace) -> None:
    """Removes the uploads that never became a sheet."""
    used = {upload_folder(workspace, sheet) for sheet in workspace.all("SELECT file FROM sheets")}
    for folder in workspace.folder.glob("sheets/*"):
        if re.fullmatch(r"[0-9a-f]{16}", folder.name) and folder not in used:
            shutil.rmtree(folder, ignore_errors=True)


def _name_of(entry: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without the flag that says so, and zipfile then reads them as code page 437."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename

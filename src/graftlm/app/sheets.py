"""Brings a sheet into the workspace, opens it again as the commands would, and removes it."""

import os
import re
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

from graftlm.app import jobs
from graftlm.app.cells import shown_cells, with_ids
from graftlm.app.uploads import Allowance, Upload, find_sheet, upload_folder
from graftlm.app.wording import Notes
from graftlm.app.workspace import Record, Workspace
from graftlm.config.settings import Reading
from graftlm.core.cells import is_empty
from graftlm.core.errors import DataError, GraftError
from graftlm.core.messages import Listener, reporting_to
from graftlm.core.paths import file_digest
from graftlm.tables.io.media_finder import MediaFinder
from graftlm.tables.io.readers import read_table
from graftlm.tables.recipe import Recipe
from graftlm.tables.shaping import open_table
from graftlm.tables.table import Table
from graftlm.web.errors import HTTPError

MAX_SHEET_BYTES, MAX_ROWS = 200 * 10**6, 200_000
SENTENCE_WORDS = 6
_NAMES_A_TEXT = re.compile(r"(?i)descri|caption|summary|transcri|\b(body|text|target|output|note|sentence)\b")


def add_sheet(workspace: Workspace, file: Path, reading: dict[str, Any], media: Path | None = None) -> int:
    """Reads a file that lies in an upload's folder, and returns the new sheet's id."""
    _check_size(file)
    expect = [reading.pop("column")] if "column" in reading else []  # Later, the chosen columns find the header.
    sheet: Record = {"name": file.name, "file": workspace.stored(file), "media": media and str(media)}
    sheet |= {"reading": Reading.parse(reading).explicit(), "digest": file_digest(file)}
    with reporting_to(notes := Notes(workspace.folder)):
        table = read_table(file, Reading.parse(reading), expect, whole=False)
        if table.length > MAX_ROWS:
            raise HTTPError(413, f"{file.name} has {table.length:,} rows, and the limit is {MAX_ROWS:,}.", "Split it.")
        for message in table.notes:
            notes.note(message)
        table.media = MediaFinder(media, named=upload_folder(workspace, sheet))
        with reporting_to(Listener()):
            rows = [cells for chunk in table.chunks() for cells in shown_cells(workspace, sheet, chunk, table.columns)]
    with file.open("r+b") as copy:
        os.fsync(copy.fileno())
    sheet |= {"columns": table.columns, "likely_target": _likely_target(table), "length": table.length}
    with workspace.writing() as database:
        id = database.insert("sheets", **sheet, notes=notes.warnings + notes.notes)
        for number, cells in enumerate(rows, 1):
            database.insert("sheet_rows", sheet=id, number=number, cells=with_ids(database, cells))
    return id


def copy_sheet(workspace: Workspace, data: Path, reading: dict[str, Any]) -> int:
    """Takes a file, a folder or a zip of this machine. Its pictures stay where they are. A known sheet is reused."""
    if not data.exists():
        raise DataError(f"There is no file {data}.", "Give a sheet, a zip or a folder, or load one on the page.")
    file, upload = find_sheet(data) if data.is_dir() else data, Upload(workspace)
    is_archive = file.suffix.lower() == ".zip"
    media = Path(reading.pop("media", None) or (data if data.is_dir() else data.parent)).resolve()
    try:
        digest, reading = file_digest(file), Reading.parse(reading).explicit()
        with workspace.writing() as database:
            for known in database.all("SELECT * FROM sheets WHERE digest = ? AND reading = ?", digest, reading):
                # The same sheet in another folder has other pictures, unless that folder has only moved.
                earlier = known["media"] and Path(known["media"])
                if is_archive or (earlier and (earlier == media or not earlier.is_dir())):
                    database.update("sheets", known["id"], media=None if is_archive else str(media))
                    return int(known["id"])
        if is_archive:
            upload.unpack(file, Allowance())
            workspace.update("sheets", id := add_sheet(workspace, find_sheet(upload.folder), reading), digest=digest)
            return id
        _check_size(file)
        with file.open("rb") as source, upload.new_file(file.name.replace(":", "_")) as copy:
            shutil.copyfileobj(source, copy)
        return add_sheet(workspace, Path(copy.name), reading, media)
    except OSError as error:
        upload.discard()
        raise DataError(f"Cannot read {file}: {error.strerror}.") from None
    except GraftError as error:
        upload.discard()
        raise DataError(error.fault.replace(f"{upload.folder}{os.sep}", ""), error.fix, error.code) from None


def _check_size(file: Path) -> None:
    if file.stat().st_size > MAX_SHEET_BYTES:
        raise HTTPError(413, f"{file.name} is over {MAX_SHEET_BYTES / 1e6:g} MB, the limit for a sheet.", "Split it.")


def _likely_target(table: Table) -> str:
    """Returns the column with the most words among those named like a text, or else among those that hold sentences.

    If there is neither, the text is likely to be a new column, and the result is empty.
    """

    def words(column: str) -> list[int]:
        return [len(str(cell)[:2000].split()) for cell in table.cells(column)[:500] if not is_empty(cell)]

    prose = (name for name in table.columns if (counts := words(name)) and fmean(counts) >= SENTENCE_WORDS)
    named = [name for name in table.columns if _NAMES_A_TEXT.search(name)]
    return max(named or prose, key=lambda name: sum(words(name)), default="")


def remove_sheet(workspace: Workspace, id: int) -> None:
    """Its reviews and its files go with it. The models that were made from it stay."""
    with workspace.writing() as database:
        sheet, reviews = database.get("sheets", id), "SELECT id FROM reviews WHERE sheet = ?1"
        if jobs.is_training(database):
            raise HTTPError(409, "A model is being trained, and may need this sheet.", "Wait for it, or stop it.")
        rows, actions = (f"SELECT id FROM {table} WHERE review IN ({reviews})" for table in ("rows", "actions"))
        owned = {
            "learned": f"row IN ({rows})",
            "comparisons": f"row IN ({rows})",
            "changes": f"by_action IN ({actions})",
        }
        owned |= dict.fromkeys(("samples", "actions", "rows"), f"review IN ({reviews})")
        owned["jobs"] = f"json_extract(request, '$.sheet') = ?1 OR json_extract(request, '$.review') IN ({reviews})"
        next_newer = "SELECT newer FROM reviews AS removed WHERE removed.id = reviews.newer"
        database.run(f"UPDATE reviews SET newer = ({next_newer}) WHERE newer IN ({reviews})", id)
        for table, test in (owned | {"reviews": "sheet = ?1", "sheet_rows": "sheet = ?1", "sheets": "id = ?1"}).items():
            database.run(f"DELETE FROM {table} WHERE {test}", id)
        folder = upload_folder(workspace, sheet)
        database.run("DELETE FROM media WHERE instr(file, ?) = 1", f"{workspace.stored(folder)}/")
        if database.setting("sheet") == id:
            jobs.select(database, sheet=database.value("SELECT max(id) FROM sheets"))
    if folder.parent == workspace.folder / "sheets":
        shutil.rmtree(folder, ignore_errors=True)


def source_of(workspace: Workspace, sheet: Record) -> tuple[Path, dict[str, Any]]:
    """Returns the sheet's file, and the settings with which the library reads it."""
    file = workspace.folder / sheet["file"]
    media = sheet["media"]
    if not media and file.parent != upload_folder(workspace, sheet):  # The pictures may lie above the sheet's folder.
        media = str(upload_folder(workspace, sheet))
    return file, sheet["reading"] | ({"media": media} if media and Path(media).is_dir() else {})


def open_sheet(workspace: Workspace, sheet: Record, shape: Record, whole: bool = True) -> Table:
    """Opens a sheet as the model does whose `shape` a review stores."""
    file, reading = source_of(workspace, sheet)
    return open_table(file, Reading.parse(reading), shape["inputs"], Recipe.parse(shape["recipe"]), whole)

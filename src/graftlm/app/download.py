"""Writes the sheet in its own format, with the review's texts in it."""

import secrets
import shutil
import time
from pathlib import Path
from typing import Any

from graftlm.app.rows import APPROVED, PASS
from graftlm.app.sheets import open_sheet
from graftlm.app.wording import Notes
from graftlm.app.workspace import CannotSave, Record, Workspace
from graftlm.core.errors import OutputError
from graftlm.core.messages import Listener, reporting_to
from graftlm.tables.destination import Destination
from graftlm.tables.io.formats.base import named_format
from graftlm.tables.schema.fields import Field
from graftlm.tables.table import Table, match_column

KEPT_SECONDS = 3600


def make_download(workspace: Workspace, review_id: int, unapproved: bool, new_column: bool) -> Record:
    """With `unapproved`, every text goes in, and a new column says which are approved."""
    review = workspace.get("reviews", review_id)
    sheet = workspace.get("sheets", review["sheet"])
    query = "SELECT number, texts, original, state FROM rows WHERE review = ? AND texts NOT NULL AND (approved OR ?)"
    if not (rows := workspace.all(query, review_id, unapproved)):
        raise OutputError(f"No text is {'written' if unapproved else 'approved'} yet.", "Do that under Review first.")
    with reporting_to(Listener()):
        table = open_sheet(workspace, sheet, review["shape"], whole=False)
    file, columns = table.source or table, dict[str, list[Any]]()
    for field in map(Field.parse, review["shape"]["fields"]):
        own = match_column(field.name, table.columns)
        name = _free_name(table, f"{field.name}_generated") if own and new_column else own or field.name
        cells = columns[name] = [None] * file.length
        for row in rows:
            text = row["texts"].get(field.name, "")
            if name != own or text != row["original"].get(field.name, ""):  # An unchanged cell keeps its markup.
                cells[row["number"] - 1] = field.cell(text) if text else ""
    if unapproved:
        cells = columns[_free_name(table, f"{review['targets'][0]}_status")] = [None] * file.length
        for row in rows:
            cells[row["number"] - 1] = {APPROVED: "approved", PASS: "pass"}.get(row["state"], "review")
    path = _new_place(workspace, Path(sheet["file"]))
    with reporting_to(notes := Notes(workspace.folder)):
        Destination(table, path, is_plain_text=review["shape"]["strip_html"]).write(columns)
    return {"id": path.parent.name, "name": path.name, "texts": len(rows), "notes": notes.warnings + notes.notes}


def _free_name(table: Table, base: str) -> str:
    names = (f"{base}_{number}" if number > 1 else base for number in range(1, len(table.columns) + 2))
    return next(name for name in names if not match_column(name, table.columns))


def _new_place(workspace: Workspace, sheet: Path) -> Path:
    """Returns a path with the sheet's own name, unless that names no format that can be written."""
    try:
        for old in workspace.folder.glob("downloads/*"):
            if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                shutil.rmtree(old, ignore_errors=True)
        (folder := workspace.folder / "downloads" / secrets.token_hex(8)).mkdir(parents=True)
    except OSError as error:
        raise CannotSave(error.strerror) from error
    return folder / (sheet.name if (format := named_format(sheet)) and format.write else f"{sheet.stem}.csv")

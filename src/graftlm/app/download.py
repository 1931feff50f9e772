"""Writes the sheet in its own format, with the review's texts in it."""

import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graftlm.app.rows import APPROVED, PASS
from graftlm.app.sheets import open_sheet
from graftlm.app.wording import Notes
from graftlm.app.workspace import CannotSave, Record, Workspace
from graftlm.core.errors import OutputError
from graftlm.core.messages import Listener, reporting_to
from graftlm.core.paths import file_digest
from graftlm.tables.destination import Destination
from graftlm.tables.io.formats.base import named_format
from graftlm.tables.schema.fields import Field
from graftlm.tables.table import Table, match_column
from graftlm.web.errors import HTTPError

KEPT_SECONDS, LISTED_ROWS = 3600, 10


def make_download(workspace: Workspace, review_id: int, unapproved: bool, new_column: bool) -> Record:
    """With `unapproved`, every text goes in that takes no cell from the sheet's own, and a column says which it is."""
    review = workspace.get("reviews", review_id)
    sheet = workspace.get("sheets", review["sheet"])
    if file_digest(workspace.folder / sheet["file"]) != review["digest"]:
        raise HTTPError(409, "The review has yet to take up a corrected cell.", "Try again in a moment.")
    query = "SELECT number, texts, original, state, kinds, stale FROM rows WHERE review = ? AND texts NOT NULL"
    if not (rows := workspace.all(f"{query} AND (approved OR ?) ORDER BY number", review_id, unapproved)):
        raise OutputError(f"No text is {'written' if unapproved else 'approved'} yet.", "Do that under Review first.")
    with reporting_to(Listener()):
        table = open_sheet(workspace, sheet, review["shape"], whole=False)
    kept = set() if new_column else {row["number"] for row in rows if _would_replace_own(row)}
    file, columns = table.source or table, dict[str, list[Any]]()
    for field in map(Field.parse, review["shape"]["fields"]):
        own = match_column(field.name, table.columns)
        name = _free_name(table, f"{field.name}_generated") if own and new_column else own or field.name
        cells = columns[name] = [None] * file.length
        for row in (row for row in rows if row["number"] not in kept):
            text = row["texts"].get(field.name, "")
            if name != own or text != row["original"].get(field.name, ""):  # An unchanged cell keeps its markup.
                cells[row["number"] - 1] = field.cell(text) if text else ""
    if unapproved:
        cells = columns[_free_name(table, f"{review['targets'][0]}_status")] = [None] * file.length
        for row in (row for row in rows if row["number"] not in kept):
            cells[row["number"] - 1] = {APPROVED: "approved", PASS: "pass"}.get(row["state"], "review")
    path = _new_place(workspace, Path(sheet["file"]))
    with reporting_to(notes := Notes(workspace.folder)):
        destination = Destination(table, path, is_plain_text=review["shape"]["strip_html"])
        destination.write(columns, is_only_copy=False)
    left = kept.union(destination.left)
    rows = [row for row in rows if row["number"] not in left]
    said = notes.warnings + notes.notes + list(_remarks(rows, sorted(kept), bool(review["rules"])))
    return {"id": path.parent.name, "name": path.name, "texts": len(rows), "notes": said}


def _would_replace_own(row: Record) -> bool:
    return row["state"] != APPROVED and any(row["texts"].get(name) != text for name, text in row["original"].items())


def _remarks(written: list[Record], kept: list[int], has_rules: bool) -> Iterator[str]:
    def listed(numbers: list[int]) -> str:
        more = f" and {len(numbers) - LISTED_ROWS:,} more" if numbers[LISTED_ROWS:] else ""
        return f"{'rows' if numbers[1:] else 'row'} {', '.join(map(str, numbers[:LISTED_ROWS]))}{more}"

    approved = [row for row in written if row["state"] == APPROVED]
    if kept:
        fix = "Approve it, or choose “In a new column”."
        yield f"The sheet's own text stays in {listed(kept)}, since the new one is not approved. {fix}"
    if breaking := [row["number"] for row in approved if " rule " in row["kinds"]]:
        yield f"The approved text breaks one of your rules in {listed(breaking)}. It is in the file."
    if has_rules and (unchecked := [row["number"] for row in approved if row["stale"]]):
        yield f"The approved text has yet to be checked against your rules in {listed(unchecked)}."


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

"""Corrects cells in the workspace's own copy of a sheet. Whatever reads the sheet afterwards gets them from there."""

import datetime
import json
import threading
from contextlib import suppress
from typing import Any

from graftlm.app import jobs
from graftlm.app.cells import SHOWN_CHARACTERS, shown_text
from graftlm.app.reviewer import JSON_NUMBER, MAX_CHARACTERS
from graftlm.app.wording import Notes
from graftlm.app.workspace import Record, Workspace
from graftlm.config.settings import Reading
from graftlm.core.cells import is_empty, to_text
from graftlm.core.errors import DataError
from graftlm.core.messages import Listener, reporting_to
from graftlm.tables.destination import Destination
from graftlm.tables.io.readers import read_table
from graftlm.web.errors import HTTPError

_one_at_a_time = threading.Lock()


def correct(workspace: Workspace, id: int, number: int, texts: dict[str, str], seen: dict[str, str]) -> Record:
    """`seen` has the cells as the page showed them, so that another tab's correction is not overwritten."""
    with _one_at_a_time:
        sheet, query = workspace.get("sheets", id), "SELECT cells FROM sheet_rows WHERE sheet = ? AND number = ?"
        if not (found := workspace.all(query, id, number)) or not texts.keys() <= set(sheet["columns"]):
            raise HTTPError(404, "The sheet has no such cell.", "Reload the page.")
        file, cells = workspace.folder / sheet["file"], found[0]["cells"]
        if changed := [name for name in texts if cells.get(name, "") != seen.get(name)]:
            fault = f"In row {number}, “{changed[0]}” was changed in another tab, so nothing was saved."
            raise HTTPError(409, fault, "Read it as it is now, and then save again.", cells=cells)
        if whole := [name for name in texts if len(cells.get(name, "")) > SHOWN_CHARACTERS]:
            fault = f"In row {number}, “{whole[0]}” is too long to be shown whole, so it cannot be corrected here."
            raise DataError(fault, "Change it in your own copy of the sheet, and load that.")
        with reporting_to(Listener()):
            table = read_table(file, Reading.parse(sheet["reading"]), sheet["columns"])
        row, columns = table.rows[number - 1], dict[str, list[Any]]()
        for name, text in texts.items():
            old = row.get(name)
            try:
                value = _like(table.first_cell(name) if is_empty(old) else old, text)
            except ValueError as error:
                raise DataError(f"Row {number}, “{name}”: {str(error).rstrip('.')}.", "Correct it.") from None
            columns[name], cells[name] = [None] * table.length, shown_text(value)
            # A None would leave the cell as it is, and an empty text would change the type of its column.
            columns[name][number - 1] = value if value != "" or isinstance(old, str) else lambda _: None
        if not any(cells.values()):
            raise DataError(
                f"That would empty row {number}.", "Delete it in your own copy of the sheet, and load that."
            )
        with reporting_to(notes := Notes(workspace.folder)):
            (destination := Destination(table, file)).write(columns, is_only_copy=False)
        if destination.left:
            fault = f"Row {number} has a formula or a merged cell there, so nothing was saved."
            raise DataError(fault, "Change it in your own copy of the sheet, and load that.")
        cells = {name: cell for name, cell in cells.items() if cell}
        with workspace.writing() as database:
            database.run("UPDATE sheet_rows SET cells = ? WHERE sheet = ? AND number = ?", cells, id, number)
            if database.setting("sheet") == id:
                jobs.prepare(database)
    return {"cells": cells, "notes": notes.warnings}


def _like(cell: Any, text: str) -> Any:
    """Returns what was typed in the type of the cell that it replaces, as far as it is of that type."""
    if len(text := to_text(text)) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if not text:
        return ""
    if isinstance(cell, bool):
        return {"true": True, "false": False}.get(text.lower(), text)
    if isinstance(cell, int | float) and JSON_NUMBER.fullmatch(text):
        return json.loads(text)
    with suppress(ValueError):
        if isinstance(cell, datetime.date | datetime.time):
            return type(cell).fromisoformat(text)
        if isinstance(cell, list | dict) and isinstance(value := json.loads(text), list | dict):
            return value
    if isinstance(cell, list | dict | bytes):
        raise ValueError("the cell holds a list, an object or a file, and this is no JSON of one")
    return text

"""All that the page shows, except rows. It asks for this again and again, so no query here may read every row."""

import shutil

from graftlm.app import jobs, lessons, rows, sheets, trust, uploads
from graftlm.app.processes import Processes
from graftlm.app.reviewer import last_action
from graftlm.app.workspace import Database, Record, Workspace

LOW_DISK_BYTES = 20 * 2**20


def state_of(workspace: Workspace, processes: Processes, tab: str) -> Record:
    state = processes.status()
    state |= {"workspace": str(workspace.folder), "prompt": processes.settings.get("prompt") or ""}
    state["low_disk"] = shutil.disk_usage(workspace.folder).free < LOW_DISK_BYTES
    state["limits"] = {"bytes": uploads.MAX_BYTES, "files": uploads.MAX_FILES, "rows": sheets.MAX_ROWS}
    state["limits"] |= {"sheet_bytes": sheets.MAX_SHEET_BYTES}
    with workspace.reading() as database:
        state |= {name: database.setting(name) for name in ("version", "token", "sheet", "model", "review")}
        approved = """SELECT count(*) FROM rows WHERE approved = 1
            AND review IN (SELECT id FROM reviews WHERE sheet = sheets.id)"""
        query = f"SELECT id, name, columns, likely_target, length, notes, ({approved}) AS approved FROM sheets"
        state["sheets"] = database.all(query)
        state["models"] = database.all("SELECT * FROM models WHERE folder != ''")
        latest = """SELECT id, kind, status, json_remove(request, '$.rows') AS request, progress, result, error
            FROM jobs WHERE kind = ? ORDER BY id DESC LIMIT 1"""
        state["jobs"] = {kind: database.first(latest, kind) for kind in jobs.KINDS}
        state["comparisons"] = lessons.comparisons(database)
        state["services"] = {
            each["role"]: each | {"connected": each["role"] in processes.services}
            for each in database.all("SELECT * FROM services")
        }
        if state["review"]:
            state["review"] = _review(database, database.get("reviews", state["review"]), tab)
    return state


def _review(database: Database, review: Record, tab: str) -> Record:
    id, shape = review["id"], review["shape"]
    action, counts = last_action(database, id, tab), rows.counts(database, id)
    return {key: review[key] for key in ("id", "rules", "notes")} | {
        "fields": shape["fields"],
        "pass_means": shape["pass_means"],
        "examples": shape.get("examples"),
        # Where the items of lists became rows, a row of the review is none of the sheet.
        "has_sheet_rows": not shape["recipe"]["layouts"].get("nested", {}).get("unrolled"),
        "newer": database.value("SELECT sheet FROM reviews WHERE id = ?", review["newer"]),
        "counts": counts,
        "breaking": database.value(f"SELECT count(*) FROM rows WHERE review = ? AND {rows.BREAKING}", id),
        "undo": action and action["label"],
        "seeking": database.value("SELECT 1 FROM rows WHERE review = ? AND wanted = 'candidates'", id),
        "lesson": lessons.lesson(database, review),
        "trust": trust.summary(database, review, counts),
    }

"""The user's choice of what to write and from what, as the library's settings."""

from pathlib import Path

from graftlm.app.sheets import source_of
from graftlm.app.wording import Notes, worded
from graftlm.app.workspace import Record, Workspace
from graftlm.config.settings import TrainSettings
from graftlm.core.messages import reporting_to
from graftlm.tables.layouts.ratings import not_inputs
from graftlm.tables.schema.inputs import choose_schema, find_targets
from graftlm.training.opening import open_training_table


def settings_of(workspace: Workspace, request: Record, settings: Record) -> tuple[Path, Record]:
    """Returns the sheet's file, and the page's choice over the `settings` that the app was started with."""
    file, reading = source_of(workspace, workspace.get("sheets", request["sheet"]))
    chosen = {"target": request["targets"], "input": request["inputs"], "strip_html": request["strip_html"]}
    chosen |= {"skip_broken": True, "minutes": request.get("minutes"), "prompt": request.get("prompt") or None}
    return file, settings | reading | {key: value for key, value in chosen.items() if value is not None}


def proposed_columns(workspace: Workspace, request: Record, settings: Record) -> Record:
    """Returns the kind of each input, and why the other columns are left out. That needs no model."""
    file, values = settings_of(workspace, request | {"prompt": "It is yet to be typed."}, settings)
    chosen = TrainSettings.taken_from(values)
    with reporting_to(notes := Notes(workspace.folder)):
        table = open_training_table(file, chosen)
        table.set_aside |= not_inputs(table, list(find_targets(table, chosen)))
        schema = choose_schema(table, chosen)
    left_out = {name: worded(reason, workspace.folder) for name, reason in schema.left_out.items()}
    doubts = filter(None, (worded(doubt, workspace.folder) for doubt in schema.doubts))
    inputs = {name: kind for name, (kind, _) in schema.inputs.items()}
    return {"inputs": inputs, "left_out": left_out, "notes": [*notes.warnings, *doubts, *notes.notes]}

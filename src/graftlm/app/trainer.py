"""One training run of the app: on a sheet, or further on the approved texts."""

import math
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from graftlm.app import jobs
from graftlm.app.choice import settings_of
from graftlm.app.lessons import rows_without_texts
from graftlm.app.models import about, add_model
from graftlm.app.processes import Stoppable, Stopped
from graftlm.app.sheets import open_sheet
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.config.settings import TrainSettings
from graftlm.core.cells import is_empty
from graftlm.core.errors import GraftError
from graftlm.core.messages import Listener, reporting_to, warn
from graftlm.lm.tokenizer import Template
from graftlm.methods.base import Method
from graftlm.storage.folder import CHECKPOINT, MANIFEST, checkpoint_manifests, is_finished
from graftlm.storage.models import SavedModel
from graftlm.tables.io.media_finder import MediaFinder, located_cells
from graftlm.tables.schema.fields import Field
from graftlm.tables.schema.kinds import media_kind
from graftlm.tables.table import Shard, Table, match_column
from graftlm.training.job import RunFolder
from graftlm.training.opening import open_training_table
from graftlm.training.plan.choices import REPEAT_SIZES, has_repeat
from graftlm.training.run import run_training
from graftlm.training.settings import parse_settings

# A round of learning passes this often over its texts, in batches that are small enough to give a few dozen updates.
ROUND_EPOCHS, ROUND_BATCH, ROUND_STEPS = 3, 4, (12, 150)
SHORTEST_SHARE = 0.8  # Of the length that nine approved texts in ten reach.
VALIDATED_FROM = 100  # With fewer texts, a round learns from all of them.
# Of the settings that the app was started with, only these also hold when a model is trained further.
OF_THE_MACHINE = ("device", "precision", "micro_batch_tokens", "gradient_checkpointing", "seed")
PAUSED = "The app was closed during training. No model was replaced, and training can go on from where it was."

Arguments = tuple[Any, Table, TrainSettings, Method.Options]


def training_arguments(workspace: Workspace, request: Record, settings: Record) -> Arguments:
    """Returns the file, its table with the approved texts in it, and the settings. `inspect` is given the same."""
    file, values = settings_of(workspace, request, settings)
    chosen, options = parse_settings(values)
    table = open_training_table(file, chosen, whole=True)
    approved = {row["number"]: row for row in _approved(workspace, request)}
    review = next((workspace.get("reviews", row["review"]) for row in approved.values()), None)
    for field in map(Field.parse, review["shape"]["fields"] if review else ()):
        for index, cells in enumerate(table.rows):
            if row := approved.get(table.number(index)):
                table.rows[index] = cells | {table.find(field.name): field.cell(row["texts"].get(field.name, ""))}
    return file, table, chosen, options


def _approved(workspace: Workspace, request: Record) -> list[Record]:
    query = "SELECT * FROM rows WHERE approved AND id IN (SELECT value FROM json_each(?))"
    return workspace.all(query, request.get("rows", []))


def _round_arguments(workspace: Workspace, request: Record, settings: Record) -> Arguments:
    """A round leaves out what was rejected or edited away, since a preference loss did no better with it."""
    folder = workspace.folder / workspace.get("models", request["model"])["folder"]
    table = _approved_table(workspace, request)
    count, (fewest, most) = len(table.rows), ROUND_STEPS
    batch_size = ROUND_BATCH if count < VALIDATED_FROM else 2 * ROUND_BATCH
    steps = min(max(math.ceil(ROUND_EPOCHS * count / batch_size), fewest), most)
    chosen = {"from_": folder, "steps": steps, "batch_size": batch_size, "skip_broken": True, "summary_rows": 0}
    # The user has approved every word of these texts, so none is left out for want of support.
    chosen |= {"ground": False, "teach": False} | ({"valid_share": 0} if count < VALIDATED_FROM else {})
    chosen["decoding"] = decoding_for(SavedModel.open(folder), table)
    return table, table, *parse_settings({key: settings[key] for key in OF_THE_MACHINE if key in settings} | chosen)


def decoding_for(model: SavedModel, table: Table) -> Record:
    """Beam search and the check both favour a short text, which would undo corrections that made the texts longer.

    So the new model may not stop well short of nearly all approved texts, nor fill that length by repeating itself.
    """
    spec = model.spec
    if not (spec.codec.is_bare and spec.decoding.has_beams):
        return {}
    template = Template(model.tokenizer(), spec.frame)
    targets = sorted((template.target(text) for text in table.cells(spec.target) if text), key=len)
    least = int(SHORTEST_SHARE * (len(targets[len(targets) // 10]) - 1)) if targets else 0
    rare = (size for size in REPEAT_SIZES if sum(has_repeat(ids, size) for ids in targets) <= len(targets) // 10)
    return {"min_new_tokens": least, "no_repeat_ngram": spec.decoding.no_repeat_ngram or next(rare, 0)}


def _approved_table(workspace: Workspace, request: Record) -> Table:
    """Returns the round's rows, which may be of several sheets, with their approved texts as the targets."""
    approved = _approved(workspace, request)
    rows: list[Record] = []
    for id in dict.fromkeys([*(row["review"] for row in approved), request["review"]]):
        review = workspace.get("reviews", id)
        texts = {row["number"]: row["texts"] for row in approved if row["review"] == id}
        with reporting_to(Listener()):
            table = open_sheet(workspace, workspace.get("sheets", review["sheet"]), review["shape"])
            indices = [index for index in range(len(table.rows)) if table.number(index) in texts]
            cells = {name: _located(table, name, indices) for name in review["shape"]["inputs"]}
        for field in map(Field.parse, review["shape"]["fields"]):
            cells[field.name] = [field.cell(texts[table.number(index)].get(field.name, "")) for index in indices]
        replaced = {match_column(name, table.columns) for name in cells}
        for place, index in enumerate(indices):
            others = {name: cell for name, cell in table.rows[index].items() if name not in replaced}
            rows.append(others | {name: column[place] for name, column in cells.items()})
    columns = list(dict.fromkeys(name for row in rows for name in row))
    name, media = "The approved rows", MediaFinder(searches=False, finds_ids=False)
    return Table(name, columns, rows, folder=table.folder, delimiter=table.delimiter, recipe=table.recipe, media=media)


def _located(table: Table, name: str, indices: list[int]) -> list[Any]:
    """Returns the cells with whole paths for their files, since each sheet has a folder of its own."""
    column = match_column(name, table.columns) or name
    filled = [index for index in range(len(table.rows)) if not is_empty(table.rows[index].get(column))]
    if not media_kind(table, column, filled):
        return [table.rows[index].get(column) for index in indices]
    # The cells of a table with shards are always given whole paths.
    return located_cells(replace(table, shards=[Shard(0, table.name, table.folder)]), column, indices, is_media=True)


def run_job(workspace: Workspace, id: int, settings: Record, stoppable: Stoppable = nullcontext) -> None:
    """Runs a job of training, from its checkpoint if it has one.

    Inside `stoppable`, `Stopped` ends it with the best weights so far. Any other interruption leaves it to be resumed.
    """
    job = workspace.get("jobs", id)
    folder, status = workspace.folder / "models" / str(id), "done"
    with jobs.running(workspace, id) as progress:
        try:
            with stoppable():
                _train(workspace, job, settings, folder)
        except Stopped:
            status = "stopped"
        except KeyboardInterrupt:
            return workspace.update("jobs", id, status="failed", error=PAUSED, progress=progress.as_json())
        with workspace.writing() as database:
            result = {"model": _add(database, workspace, folder, job) if (folder / MANIFEST).is_file() else None}
            database.update("jobs", id, status=status, progress=progress.as_json(), result=result)
        shutil.rmtree(folder / CHECKPOINT, ignore_errors=True)  # It is several times as large as the model.


def _train(workspace: Workspace, job: Record, settings: Record, folder: Path, anew: bool = False) -> None:
    resumes = not anew and (bool(checkpoint_manifests(folder)) or is_finished(folder))
    arguments = _round_arguments if job["kind"] == "learn" else training_arguments
    data, table, chosen, options = arguments(workspace, job["request"], settings)
    try:
        run_training(data, None, None, chosen, options, RunFolder(folder, not resumes, resumes), table)
    except GraftError as error:
        if not (resumes and error.code == "other_run"):
            raise
        warn("The rows or the settings have changed since this training was cut off, so it starts again.")
        _train(workspace, job, settings, folder, anew=True)


def _add(database: Database, workspace: Workspace, folder: Path, job: Record) -> int:
    """The new model is offered beside the one in use. It is only taken at once if that one writes other columns."""
    request, told = job["request"], about(folder)
    if job["kind"] == "learn":
        ids, compared = {"parent": request["model"], "rival": request["model"]}, request["compared"]
    else:
        query = "SELECT id FROM models WHERE id = ? AND json_extract(about, '$.targets') = json(?)"
        rival = database.value(query, database.setting("model"), told["targets"])
        query = "SELECT id FROM reviews WHERE sheet = ? AND targets = ?"
        review = rival and database.value(query, request["sheet"], told["targets"])
        ids = {"sheet": request["sheet"], "rival": rival}
        compared = rows_without_texts(database, review, rival, request.get("rows", [])) if review else []
    id = add_model(database, workspace, folder, told, **ids)
    for table, rows in (("learned", request.get("rows", [])), ("comparisons", compared)):
        database.run(f"INSERT INTO {table} (model, row) SELECT ?, value FROM json_each(?)", id, rows)
    if not ids["rival"]:
        jobs.select(database, model=id)
    return id

"""The workspace's models: those that were opened, instructed or trained, and the choice between two of them."""

import shutil
import time
from pathlib import Path
from typing import Any

from graftlm.app import jobs
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.core.errors import ModelError
from graftlm.storage.folder import MANIFEST, column_names, find_model, read_manifest
from graftlm.web.errors import HTTPError


def about(folder: Path, **more: Any) -> Record:
    """Returns what the page tells of a model, so that it can be told from the others."""
    manifest = read_manifest(folder)
    spec, training = manifest["model"], manifest.get("training", {})
    said: Record = {"inputs": column_names(folder)[0], "targets": [field["name"] for field in spec["fields"]]}
    said |= {"lm": Path(spec["lm"]).name, "prompt": spec["frame"].get("instruction") or spec["frame"]["prompt"]}
    said |= {"made": time.time(), "rows": training.get("train_rows") if spec["tune"] != "none" else None}
    if step := training.get("stopped_at"):
        said["stopped"] = {"step": step, "steps": training["schedule"]["steps"]}
    if comparison := training.get("comparison"):
        said["comparison"] = {key: comparison.get(key) for key in ("chosen", "routes", "rows")}
    return said | more


def add_model(database: Database, workspace: Workspace, folder: Path, told: Record, name: str = "", **ids: Any) -> int:
    name = name or f"Model {database.value('SELECT count(*) FROM models WHERE parent OR sheet') + 1}"
    return database.insert("models", name=name, folder=workspace.stored(folder), about=told, **ids)


def open_model(workspace: Workspace, name: str) -> int:
    """Returns the id of the model in a folder of this machine, or on the Hub. It stays where it is."""
    if not (name := name.strip().strip('"')) or "\0" in name:
        raise ModelError("No folder is named.", "Type the path of a model's folder.")
    column_names(folder := find_model(name).resolve())
    with workspace.writing() as database:
        if known := database.value("SELECT id FROM models WHERE folder = ?", workspace.stored(folder)):
            return int(known)
        return add_model(database, workspace, folder, about(folder), folder.name if Path(name).exists() else name)


def nearby_models() -> list[str]:
    """Returns the model folders in the working folder and one level below it."""
    found = (path.parent for pattern in ("*", "*/*") for path in Path().glob(f"{pattern}/{MANIFEST}"))
    return sorted(str(folder) for folder in found if not folder.name.startswith("graftlm-checkpoint"))[:50]


def family_of(database: Database, id: int | None) -> list[Record]:
    """Returns a model, the one that it was trained on from, and so on."""
    family = []
    while id:
        family.append(database.get("models", id))
        id = family[-1]["parent"]
    return family


def is_needed(database: Database, id: int) -> bool:
    """Whether a comparison or a round of learning, which may be resumed, needs the model as it is."""
    rounds = """SELECT 1 FROM (SELECT * FROM jobs WHERE kind = 'learn' ORDER BY id DESC LIMIT 1)
        WHERE status NOT IN ('done', 'stopped') AND json_extract(request, '$.model') = ?1"""
    return bool(database.value(f"SELECT 1 FROM models WHERE rival = ?1 UNION {rounds}", id))


def use(database: Database, id: int) -> None:
    """Makes a model the one that writes."""
    if not database.get("models", id)["folder"]:
        raise HTTPError(404, "That model has been removed.", "Choose another.")
    if database.setting("model") != id:
        jobs.select(database, model=id)


def choose(database: Database, new: int, keeps_new: bool) -> None:
    """Settles one comparison. Any other stays open."""
    if not (rival := database.get("models", new)["rival"]):
        raise HTTPError(409, "Another tab has chosen between those models.", "Under Models, you can use either.")
    database.update("models", new, rival=None)
    use(database, new if keeps_new else rival)


def remove(workspace: Workspace, id: int) -> None:
    """Frees the disk of a model that was made here, and forgets any other. The record stays for its descendants."""
    with workspace.writing() as database:
        model = database.get("models", id)
        is_learning = database.value(f"SELECT 1 FROM jobs WHERE kind = 'learn' AND {jobs.UNFINISHED}")
        if is_learning or database.value("SELECT 1 FROM models WHERE rival = ?", id):
            fault = f"{model['name']} is needed for a comparison or for learning."
            raise HTTPError(409, fault, "Under Train, let any learning end, and choose which model you keep.")
        if database.value(f"SELECT 1 FROM jobs WHERE kind = 'instruct' AND {jobs.UNFINISHED}"):
            raise HTTPError(409, "An instruction is being made ready, which may change this model.", "Wait for that.")
        database.update("models", id, folder="", rival=None)
        if database.setting("model") == id:
            jobs.select(database, model=None)
    if Path(model["folder"]).parent == Path("models"):
        shutil.rmtree(workspace.folder / model["folder"], ignore_errors=True)

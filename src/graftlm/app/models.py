"""The workspace's models: those that were opened or trained, and the choice between an old and a new one."""

import shutil
from pathlib import Path

from graftlm.app import jobs
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.core.errors import DataError, ModelError
from graftlm.storage.folder import MANIFEST, column_names, find_model, read_manifest
from graftlm.web.errors import HTTPError

COMPARED_ROWS, FEWEST_COMPARED = 8, 3
FEWEST_TO_LEARN = 3
# Approved texts that the model wrote itself teach it little, and thousands of them would drown the corrections.
UNCHANGED_PER_CORRECTION, FEWEST_UNCHANGED = 2, 50


def add_model(database: Database, workspace: Workspace, folder: Path, name: str, **values: int | None) -> int:
    manifest = read_manifest(folder)
    about = {"inputs": column_names(folder)[0], "targets": [field["name"] for field in manifest["model"]["fields"]]}
    about |= {"rows": manifest.get("training", {}).get("train_rows")}
    return database.insert("models", name=name, folder=workspace.stored(folder), about=about, **values)


def open_model(workspace: Workspace, name: str) -> int:
    """Returns the id of the model in a folder of this machine, or on the Hub. It stays where it is."""
    if not (name := name.strip().strip('"')) or "\0" in name:
        raise ModelError("No folder is named.", "Type the path of a model's folder.")
    column_names(folder := find_model(name).resolve())
    with workspace.writing() as database:
        known = database.value("SELECT id FROM models WHERE folder = ?", workspace.stored(folder))
        return known or add_model(database, workspace, folder, folder.name if Path(name).exists() else name)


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


def use(database: Database, id: int) -> None:
    """Makes a model the one that writes. That also settles the choice between an old and a new one."""
    database.get("models", id)
    database.run("UPDATE models SET offered = 0")
    if database.setting("model") != id:
        jobs.select(database, model=id)


def remove(workspace: Workspace, id: int) -> None:
    """Frees the disk of a model that was trained here. The record stays, since later models descend from it."""
    with workspace.writing() as database:
        model = database.get("models", id)
        needed = database.value("SELECT count(*) FROM models WHERE offered AND ? IN (id, parent)", id)
        needed += database.value(f"SELECT count(*) FROM jobs WHERE kind = 'learn' AND {jobs.UNFINISHED}")
        if needed or database.setting("model") == id:
            raise HTTPError(409, f"{model['name']} is in use.", "Choose another model first, and let any learning end.")
        database.update("models", id, folder="")
    if model["folder"].startswith("models/"):
        shutil.rmtree(workspace.folder / model["folder"], ignore_errors=True)


def _reviews_like(database: Database, review: Record) -> str:
    """Returns an SQL list of the reviews with the same targets, whose sheets have the same inputs."""
    found = database.all("SELECT id, shape FROM reviews WHERE targets = ?", review["targets"])
    return ", ".join(str(other["id"]) for other in found if other["shape"]["inputs"] == review["shape"]["inputs"])


def lesson(database: Database, review: Record) -> Record:
    """Counts the approved texts of all sheets: those that the user corrected, the others, and the others to learn."""
    query = f"SELECT edited, count(*) FROM rows WHERE review IN ({_reviews_like(database, review)}) AND approved = 1"
    found = dict(database.run(query + " GROUP BY edited"))
    corrected, unchanged = found.get(1, 0), found.get(0, 0)
    taken = min(unchanged, max(FEWEST_UNCHANGED, UNCHANGED_PER_CORRECTION * corrected))
    return {"corrected": corrected, "unchanged": unchanged, "taken": taken, "fewest": FEWEST_TO_LEARN}


def plan_round(database: Database, review: Record, model: int) -> Record:
    """Chooses the rows to learn from, and rows to compare on that neither the old nor the new model has seen."""
    sizes, reviews = lesson(database, review), _reviews_like(database, review)
    if sizes["corrected"] + sizes["taken"] < FEWEST_TO_LEARN:
        fix = f"Approve at least {FEWEST_TO_LEARN} texts first. About 30 corrected ones make a difference."
        raise DataError("There is too little to learn from.", fix)
    # The order looks random, but is the same each time, so that the same review trains the same model.
    shuffled = "ORDER BY (id * 2654435761) % 4294967296 LIMIT ?"
    approved = f"SELECT id FROM rows WHERE review IN ({reviews}) AND approved = 1 AND edited = ? {shuffled}"
    rows = [id for edited, most in ((1, -1), (0, sizes["taken"])) for (id,) in database.run(approved, edited, most)]

    family = family_of(database, model)
    # A model from elsewhere may have been trained on any row that has a text.
    sheets = f"SELECT id FROM reviews WHERE sheet = coalesce({family[-1]['sheet'] or 'NULL'}, sheet)"
    seen = f"""SELECT cells FROM rows WHERE (original != '{{}}' AND review IN ({sheets}))
        OR id IN (SELECT row FROM learned WHERE model IN ({", ".join(str(each["id"]) for each in family)}))"""
    unseen = f"review = {review['id']} AND cells NOT IN ({seen}) AND cells != '{{}}' AND NOT instr(kinds, ' broken ')"
    learning = "SELECT cells FROM rows WHERE id IN (SELECT value FROM json_each(?))"
    query = f"SELECT id FROM rows WHERE {unseen} AND cells NOT IN ({learning}) GROUP BY cells {shuffled}"
    compared = [id for (id,) in database.run(query, rows, COMPARED_ROWS)]
    if (spare := min(FEWEST_COMPARED - len(compared), len(rows) // 4)) > 0:  # Some approved rows wait for next time.
        query = f"SELECT id FROM rows WHERE {unseen} AND cells IN ({learning}) GROUP BY cells {shuffled}"
        held = [id for (id,) in database.run(query, rows, spare)]
        twins = {id for (id,) in database.run(f"SELECT id FROM rows WHERE cells IN ({learning})", held)}
        rows, compared = [id for id in rows if id not in twins], compared + held
    return {"model": model, "review": review["id"], "rows": sorted(rows), "compared": compared}


def comparison(database: Database) -> Record | None:
    """Returns the model that is on offer, with what it and its parent have written so far."""
    if (model := database.first("SELECT * FROM models WHERE offered ORDER BY id DESC LIMIT 1")) is None:
        return None
    query = """SELECT number, cells, old, new, CASE WHEN approved THEN texts ELSE original END AS texts
        FROM comparisons JOIN rows ON rows.id = row WHERE comparisons.model = ? ORDER BY row"""
    learned = database.value("SELECT count(*) FROM learned WHERE model = ?", model["id"])
    return {"new": model["id"], "old": model["parent"], "learned": learned, "rows": database.all(query, model["id"])}

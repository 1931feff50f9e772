"""What a model can learn from the reviews, and the rows on which it is then compared with the one before it."""

from graftlm.app.models import family_of
from graftlm.app.rows import SHUFFLED
from graftlm.app.workspace import Database, Record
from graftlm.core.errors import DataError
from graftlm.tables.examples import FEW_TEXTS

COMPARED_ROWS, FEWEST_COMPARED = 12, 3
FEWEST_TO_LEARN = 3
LATEST_CORRECTIONS = 40  # These show what the user's texts are like.
# Approved texts that the model wrote itself teach it little, and thousands of them would drown the corrections.
UNCHANGED_PER_CORRECTION, FEWEST_UNCHANGED = 2, 50
_AMONG = "IN (SELECT value FROM json_each(?))"


def _reviews_like(database: Database, review: Record) -> str:
    """Returns an SQL list of the reviews with the same targets and inputs. Of a sheet's copies, only one counts."""
    query = "SELECT id, shape FROM reviews WHERE targets = ?1 AND (id = ?2 OR (newer IS NULL AND id != ?3))"
    found = database.all(query, review["targets"], review["id"], review["newer"] or 0)
    return ", ".join(str(other["id"]) for other in found if other["shape"]["inputs"] == review["shape"]["inputs"])


def corrections(database: Database, review: Record) -> list[Record]:
    """Returns the rows that the user has corrected and approved, the latest first."""
    own = f"review IN ({_reviews_like(database, review)}) AND approved = 1 AND edited = 1"
    query = f"SELECT id FROM rows WHERE {own} ORDER BY action DESC, id DESC LIMIT {LATEST_CORRECTIONS}"
    return database.all(f"SELECT id, cells, texts FROM rows WHERE id IN ({query}) ORDER BY action DESC, id DESC")


def lesson(database: Database, review: Record) -> Record:
    """Counts the approved texts of all sheets: those that the user corrected, the others, and the others to learn.

    `texts` are those that a new model could be trained on, which is worth it from `enough`.
    """
    query = f"SELECT edited, count(*) FROM rows WHERE review IN ({_reviews_like(database, review)}) AND approved = 1"
    found = dict(database.run(query + " GROUP BY edited"))
    corrected, unchanged = found.get(1, 0), found.get(0, 0)
    taken = min(unchanged, max(FEWEST_UNCHANGED, UNCHANGED_PER_CORRECTION * corrected))
    query = "SELECT count(*) FROM rows INDEXED BY rows_known WHERE review = ? AND (filled = 1 OR approved = 1)"
    said = {"corrected": corrected, "unchanged": unchanged, "taken": taken, "fewest": FEWEST_TO_LEARN}
    return said | {"texts": database.value(query, review["id"]), "enough": FEW_TEXTS}


def _unseen(database: Database, review: int, model: int) -> str:
    """Returns the SQL test for the review's rows that the model has not learned from, and that can be written."""
    family = family_of(database, model)
    # A model from elsewhere may have been trained on any row that has a text.
    sheets = f"SELECT id FROM reviews WHERE sheet = coalesce({family[-1]['sheet'] or 'NULL'}, sheet)"
    sheets = "" if family[-1]["about"].get("instructed") else sheets
    seen = f"""SELECT cells FROM rows WHERE (original != '{{}}' AND review IN ({sheets}))
        OR id IN (SELECT row FROM learned WHERE model IN ({", ".join(str(each["id"]) for each in family)}))"""
    return f"review = {review} AND cells NOT IN ({seen}) AND cells != '{{}}' AND NOT instr(kinds, ' broken ')"


def _some(database: Database, test: str, count: int, *values: object) -> list[int]:
    query = f"SELECT id FROM rows WHERE {test} GROUP BY cells ORDER BY {SHUFFLED} LIMIT ?"
    return [id for (id,) in database.run(query, *values, count)]


def plan_round(database: Database, review: Record, model: int) -> Record:
    """Chooses the rows to learn from, and rows to compare on that neither the old nor the new model has seen."""
    sizes, reviews = lesson(database, review), _reviews_like(database, review)
    if sizes["corrected"] + sizes["taken"] < FEWEST_TO_LEARN:
        fix = f"Approve at least {FEWEST_TO_LEARN} texts first. About 30 corrected ones make a difference."
        raise DataError("There is too little to learn from.", fix)
    approved = f"review IN ({reviews}) AND approved = 1 AND edited = ?"
    query = f"SELECT id FROM rows WHERE {approved} ORDER BY {SHUFFLED} LIMIT ?"
    rows = [id for edited, most in ((1, -1), (0, sizes["taken"])) for (id,) in database.run(query, edited, most)]
    unseen, learning = _unseen(database, review["id"], model), f"SELECT cells FROM rows WHERE id {_AMONG}"
    compared = _some(database, f"{unseen} AND cells NOT IN ({learning})", COMPARED_ROWS, rows)
    if (spare := min(FEWEST_COMPARED - len(compared), len(rows) // 4)) > 0:  # Some approved rows wait for next time.
        held = _some(database, f"{unseen} AND cells IN ({learning})", spare, rows)
        twins = {id for (id,) in database.run(f"SELECT id FROM rows WHERE cells IN ({learning})", held)}
        rows, compared = [id for id in rows if id not in twins], compared + held
    return {"model": model, "review": review["id"], "rows": sorted(rows), "compared": compared}


def plan_training(database: Database, sheet: int, targets: list[str]) -> Record:
    """A new model learns from the sheet's approved texts, where a row has one, in place of its own."""
    query = "SELECT rows.id FROM rows JOIN reviews ON reviews.id = review WHERE sheet = ? AND targets = ? AND approved"
    return {"rows": [id for (id,) in database.run(query, sheet, targets)]}


def rows_without_texts(database: Database, review: int, model: int, learned: list[int]) -> list[int]:
    """Returns rows on which a model that was trained on the whole sheet can be compared with `model`."""
    known = f"SELECT cells FROM rows WHERE (review = {review} AND original != '{{}}') OR id {_AMONG}"
    return _some(database, f"{_unseen(database, review, model)} AND cells NOT IN ({known})", COMPARED_ROWS, learned)


def comparisons(database: Database) -> list[Record]:
    """Returns the models that are on offer, the latest first, with what each and its rival have written so far."""
    query = """SELECT number, cells, old, new, CASE WHEN approved THEN texts ELSE original END AS texts
        FROM comparisons JOIN rows ON rows.id = row WHERE comparisons.model = ? ORDER BY row"""
    return [
        {"new": model["id"], "old": model["rival"], "rows": database.all(query, model["id"])}
        for model in database.all("SELECT id, rival FROM models WHERE rival ORDER BY id DESC")
    ]

"""A random sample of the open texts, which the user reads until it certifies a threshold for the others.

It is drawn from the texts that the model had written when it began. Later ones may be of another kind, and so need a
sample of their own. A text that was drawn cannot be skipped, and its answer counts whatever becomes of its row.
"""

import math

from graftlm.app.reviewer import Reviewer, as_approved, as_rejected
from graftlm.app.rows import LOOK, PASS
from graftlm.app.workspace import Database, Record
from graftlm.verdict.sequential import certified, looks, outlook
from graftlm.web.errors import HTTPError

RISKS = (0.01, 0.02, 0.05, 0.1, 0.2)
_SCORED = f"review = ?1 AND state IN ({LOOK}, {PASS}) AND rank > 0"  # No threshold lets a score of 0 pass.
_OPEN = f"{_SCORED} AND sampled = 1"
_DRAWN = "samples.review = ?1 AND sample = ?2"


def is_under_way(database: Database, review: Record) -> bool:
    """A sample is spent once its passes are approved. Its answers would flatter the riskier texts that are left."""
    if not (trust := review["trust"]) or not trust["threshold"]:
        return bool(trust)
    return bool(database.value(f"SELECT 1 FROM rows WHERE {_OPEN} AND state = {PASS} LIMIT 1", review["id"]))


def summary(database: Database, review: Record, counts: dict[str, int]) -> Record:
    """`approvable` is what a sweep would approve. `next` says how many more texts would make that how many."""
    id, risk, trust = review["id"], review["risk"], review["trust"] if is_under_way(database, review) else None
    query = "SELECT count(is_right), coalesce(sum(is_right), 0) FROM samples WHERE review = ? AND sample < ?"
    earlier = database.run(query, id, review["sample"] + (not trust)).fetchone()
    said = {"risk": risk, "risks": RISKS, "earlier": dict(zip(("read", "right"), earlier, strict=True))}
    said |= {"read": 0, "right": 0, "threshold": None, "approvable": counts["pass"]}
    scored = database.value(f"SELECT count(*) FROM rows WHERE {_SCORED}", id)
    if not trust:
        needed = looks(risk)[0] * scored / max(counts["pass"], 1)  # Only the passes among them are sure to count.
        more = next((count for count in looks(risk) if needed <= count < scored), None)
        is_worth = more and counts["pass"]
        return said | {
            "open": scored,
            "later": 0,
            "next": _next(more or 0, counts["pass"], scored) if is_worth else None,
        }
    query = f"SELECT count(*), total(state = {PASS}), total(rank >= ?2) FROM rows WHERE {_OPEN}"
    left, passed, reaching = map(int, database.run(query, id, trust["hoped"]).fetchone())
    said |= {"read": trust["read"], "right": trust["right"], "open": left, "later": scored - left}
    said |= {"threshold": trust["threshold"], "approvable": passed} if trust["threshold"] else {}
    return said | {"next": _next(trust["more"], reaching, left) if trust["more"] else None}


def _next(more: int, reaching: int, left: int) -> Record | None:
    """The texts that will be read are not among those that can then be approved unread."""
    rows = math.floor(reaching * (1 - more / left)) if left else 0
    return {"more": more, "rows": rows} if rows > 0 else None


def end(database: Database, review: int) -> None:
    """No text is covered by a sample any more. The answers stay."""
    database.run("UPDATE rows SET sampled = 0, threshold = NULL WHERE review = ? AND (sampled OR threshold)", review)
    query = "UPDATE changes SET sampled = 0 WHERE by_action IN (SELECT id FROM actions WHERE review = ?)"
    database.run(query, review)
    database.update("reviews", review, trust=None)


def begin(database: Database, review: int) -> None:
    end(database, review)
    database.run(f"UPDATE rows SET sampled = 1 WHERE {_SCORED} AND NOT edited", review)
    database.run("UPDATE reviews SET sample = sample + 1, trust = '{\"threshold\": null}' WHERE id = ?", review)
    settle(database, review)


def settle(database: Database, id: int) -> None:
    """Works out what the answers certify, and gives the rows that threshold."""
    if not (review := database.get("reviews", id))["trust"]:
        return
    query = f"SELECT score, is_right FROM samples WHERE {_DRAWN} AND is_right NOT NULL ORDER BY id"
    marked = [(score, bool(right)) for score, right in database.run(query, id, review["sample"])]
    unread = [score for (score,) in database.run(f"SELECT rank FROM rows WHERE {_OPEN}", id)]
    threshold = certified(marked, review["risk"])
    if threshold != review["trust"]["threshold"]:
        database.run("UPDATE rows SET threshold = ? WHERE review = ?", threshold, id)
    query = f"SELECT rank FROM rows WHERE {_OPEN} AND state = {PASS} AND kinds = '' ORDER BY rank LIMIT 1"
    more, hoped = outlook(marked, unread, review["risk"], database.value(query, id) or 1.0) or (None, None)
    trust = {"read": len(marked), "right": sum(right for _, right in marked), "threshold": threshold}
    database.update("reviews", id, trust=trust | {"more": more, "hoped": hoped})


def draw(database: Database, id: int) -> Record | None:
    """Returns the text to read next. It stays the same until it has an answer."""
    if not (review := database.get("reviews", id))["trust"]:
        return None
    own = id, review["sample"]
    query = f"""SELECT samples.id, samples.texts, number, cells FROM samples JOIN rows ON rows.id = row
        WHERE {_DRAWN} AND is_right IS NULL ORDER BY samples.id LIMIT 1"""
    if sample := database.first(query, *own):
        return sample
    unread = f"{_OPEN} AND id NOT IN (SELECT row FROM samples WHERE {_DRAWN})"
    if drawn := database.value(f"SELECT id FROM rows WHERE {unread} ORDER BY random() LIMIT 1", *own):
        row = database.get("rows", drawn)
        database.insert("samples", review=id, sample=own[1], row=drawn, texts=row["texts"], score=row["score"])
    return database.first(query, *own)


def answer(reviewer: Reviewer, id: int, is_right: bool) -> str:
    """If the row is still as it was drawn, a right text is approved, and a wrong one needs a look."""
    database = reviewer.database
    if (sample := database.get("samples", id))["is_right"] is not None:
        raise HTTPError(409, "That text has an answer already, from another tab.", "Go on with the next.")
    row = database.get("rows", sample["row"])
    label = f"the answer on row {row['number']}"
    if row["sampled"] and row["texts"] == sample["texts"]:
        action = reviewer.change(row, label, **(as_approved(row) if is_right else as_rejected(row)))
        said = f"Row {row['number']} is {'approved' if is_right else 'marked as wrong'}."
    else:
        action, said = reviewer.begin(label), f"Your answer counts. Row {row['number']} has changed, and so stays."
    database.update("samples", id, is_right=is_right, action=action)
    settle(database, sample["review"])
    return said

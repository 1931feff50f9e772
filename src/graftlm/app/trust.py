"""How far a pass can be trusted, from a random sample of the passed texts that the user reads.

A text is drawn from all that the model wrote and passed, and is shown as the model wrote it. Leaving out those that
the user has corrected since would make the model look better than it is. For the same reason, none can be skipped.
"""

from graftlm.app.rows import Reviewer
from graftlm.app.workspace import Database, Record
from graftlm.evaluation.intervals import wilson
from graftlm.web.errors import HTTPError

_OWN = "review = ?1 AND model = ?2"
_PASSED = f"{_OWN} AND passed = 1"


def summary(database: Database, review: int, model: int) -> Record:
    query = f"SELECT count(is_right), coalesce(sum(is_right), 0) FROM samples WHERE {_OWN}"
    read, right = database.run(query, review, model).fetchone()
    # An answer still counts after its row is written again, or the wrong texts would leave the sample.
    answered = f"SELECT row FROM samples WHERE {_OWN} AND is_right IS NOT NULL"
    unread = database.value(f"SELECT count(*) FROM rows WHERE {_PASSED} AND id NOT IN ({answered})", review, model)
    interval = wilson(right / read, read) if read else None
    return {"passed": read + unread, "read": read, "right": right, "interval": interval}


def draw(database: Database, review: int, model: int) -> Record | None:
    """Returns the text to read next. It stays the same until it has an answer."""
    query = """SELECT samples.id, samples.texts, number, cells FROM samples JOIN rows ON rows.id = row
        WHERE samples.review = ?1 AND samples.model = ?2 AND is_right IS NULL ORDER BY samples.id LIMIT 1"""
    if sample := database.first(query, review, model):
        return sample
    unread = f"{_PASSED} AND id NOT IN (SELECT row FROM samples WHERE {_OWN})"
    if row := database.value(f"SELECT id FROM rows WHERE {unread} ORDER BY random() LIMIT 1", review, model):
        database.insert("samples", review=review, model=model, row=row, texts=database.get("rows", row)["written"])
    return database.first(query, review, model)


def answer(reviewer: Reviewer, id: int, is_right: bool) -> None:
    """If the row still has that text, a right one is approved, and a wrong one needs a look."""
    database = reviewer.database
    if (sample := database.get("samples", id))["is_right"] is not None:
        raise HTTPError(409, "That text has an answer already, from another tab.", "Go on with the next.")
    row = database.get("rows", sample["row"])
    label = f"the answer on row {row['number']}"
    if row["texts"] == sample["texts"]:
        action = reviewer.change(row, label, approved=is_right, rejected=not is_right, wanted=None)
    else:
        action = reviewer.begin(label)
    database.update("samples", id, is_right=is_right, action=action)

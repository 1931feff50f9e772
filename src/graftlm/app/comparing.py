"""Has a new model and its rival write the same unseen rows, and says which did better."""

from collections.abc import Callable, Sequence
from statistics import fmean

from graftlm.app import lessons
from graftlm.app.rows import searchable
from graftlm.app.workspace import Record, Workspace
from graftlm.training.routes.merit import MARGIN, style_likeness

AT_ONCE = 4
SIDES = ("old", "new")
# It is given a model, its rival, the review, the corrections that may be shown, and the rows. It returns outcomes.
Write = Callable[[Record, Record, Record, list[Record], list[Record]], dict[int, Record]]


def compare_some(workspace: Workspace, write: Write) -> bool:
    """Does a few rows of one comparison, and returns whether there were any."""
    query = """SELECT comparisons.model, row, number, filled, review, cells, old, new FROM comparisons
        JOIN rows ON rows.id = row WHERE comparisons.model = (SELECT max(model) FROM comparisons
            JOIN models ON models.id = model WHERE rival AND new IS NULL) ORDER BY row"""
    if not (rows := workspace.all(query)):
        return False
    with workspace.reading() as database:
        review, new = database.get("reviews", rows[0]["review"]), database.get("models", rows[0]["model"])
        old, corrections = database.get("models", new["rival"]), lessons.corrections(database, review)
    corrections = [each for each in corrections if all(each["cells"] != row["cells"] for row in rows)]
    some = [row for row in rows if not row["new"]][:AT_ONCE]
    for side, model, rival in (("old", old, new), ("new", new, old)):
        outcomes = write(model, rival, review, corrections, some)
        for row in some:
            row[side] = outcomes[row["number"]]
    with workspace.writing() as database:
        for row in some:
            query = "UPDATE comparisons SET old = ?, new = ? WHERE model = ? AND row = ?"
            database.run(query, row["old"], row["new"], new["id"], row["row"])
        if all(row["new"] for row in rows):
            about = database.get("models", new["id"])["about"]
            database.update("models", new["id"], about=about | {"outcome": outcome(rows, corrections)})
    return True


def outcome(rows: Sequence[Record], corrections: Sequence[Record]) -> Record:
    """A model is better if it gains in its scores and in its likeness to the corrections, taken together.

    It must not pass less often, since a false text in the right style is no help.
    """
    references = [(searchable(row["cells"]), searchable(row["texts"])) for row in corrections]
    sides = {}
    for side in SIDES:
        written = [(searchable(row["cells"]), searchable(row[side]["texts"] or {})) for row in rows]
        sides[side] = {
            "passes": sum(not row[side]["problems"] for row in rows),
            "score": fmean(row[side].get("score", 0) for row in rows),
            "style": style_likeness(written, references) if references else None,
        }

    def beats(one: Record, other: Record) -> bool:
        first, second = (each["score"] * (1 if each["style"] is None else each["style"]) for each in (one, other))
        return bool(first > MARGIN * second and one["passes"] >= other["passes"])

    better = (side for side, other in (SIDES, SIDES[::-1]) if beats(sides[side], sides[other]))
    return sides | {"rows": len(rows), "better": next(better, None)}

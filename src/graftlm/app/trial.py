"""The few rows on which an instruction is tried."""

from graftlm.app.rows import SHUFFLED
from graftlm.app.workspace import Database

TRIED_ROWS = 5


def try_rows(database: Database, review: int, others: bool) -> int:
    """Has five rows written at once: those of the last try that are still open, and more from all over the sheet."""
    settled = "1" if others else "approved OR edited"
    database.run(f"UPDATE rows SET tried = 0 WHERE review = ? AND tried = 1 AND ({settled})", review)
    tried = dict(database.run("SELECT cells, id FROM rows WHERE review = ? AND tried = 1", review).fetchall())
    query = f"""SELECT cells, id FROM rows WHERE review = ? AND NOT (approved OR edited) AND cells != '{{}}'
        ORDER BY texts NOT NULL, instr(kinds, ' broken '), filled, {SHUFFLED} LIMIT ?"""
    for cells, id in database.run(query, review, 20 * TRIED_ROWS).fetchall():
        if len(tried) < TRIED_ROWS:
            tried.setdefault(cells, id)
    query = "UPDATE rows SET tried = 1, wanted = 'try', revision = revision + 1"
    return database.run(f"{query} WHERE id IN (SELECT value FROM json_each(?))", list(tried.values())).rowcount

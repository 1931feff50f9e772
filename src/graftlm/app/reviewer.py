"""What a reviewer does with rows: edit, approve, reject, ask for texts, and undo.

A change names the revision that the user saw, so it cannot overwrite what another tab or the model put there since.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from graftlm.app.rows import (
    ALL_IS_STALE,
    CHECKING,
    EMPTY,
    FAILED,
    FLAGGED,
    KEPT,
    LOOK,
    PASS,
    RULES_ARE_STALE,
    shown,
    staleness,
    with_texts,
    with_verdict,
)
from graftlm.app.wording import counted
from graftlm.app.workspace import Database, Record
from graftlm.core.cells import is_number, to_text
from graftlm.core.errors import DataError
from graftlm.tables.schema.fields import Field, structured
from graftlm.web.errors import HTTPError

MAX_CHARACTERS = 32_767  # A sheet's cell holds no more.
UNDONE = (
    "action, approved, edited, rejected, stale, model, score, sampled, kinds, was, "
    "search_texts, texts, problems, written, rejections"
)
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# What "write" takes. The texts that the user typed or approved are in none of these.
SCOPES = {
    "empty": f"state = {EMPTY}",
    "look": f"state IN ({FAILED}, {LOOK}, {FLAGGED}) AND NOT edited",
    "unapproved": f"state IN ({FAILED}, {LOOK}, {CHECKING}, {PASS}, {EMPTY}) AND NOT edited",
    "kept": f"state IN ({FLAGGED}, {KEPT})",
}


def last_action(database: Database, review: int, tab: str) -> Record | None:
    return database.first("SELECT * FROM actions WHERE review = ? AND tab = ? ORDER BY id DESC LIMIT 1", review, tab)


def as_approved(row: Record) -> Record:
    """Returns the changes that approve a row's texts, even those that were marked as wrong before."""
    rejections = [texts for texts in row["rejections"] if texts != row["texts"]]
    return {"approved": True, "rejected": False, "rejections": rejections, "was": None, "wanted": None}


def as_rejected(row: Record) -> Record:
    rejections = [*(texts for texts in row["rejections"] if texts != row["texts"]), row["texts"]]
    return {"approved": False, "rejected": True, "rejections": rejections, "sampled": False, "wanted": None}


@dataclass(frozen=True)
class Reviewer:
    """One browser tab's changes to a review. Each method is one action, which that tab can undo."""

    database: Database
    review: Record
    tab: str

    def edit(self, id: int, revision: int, texts: dict[str, str], approve: bool) -> None:
        row, fields = self.row_as_seen(id, revision), list(map(Field.parse, self.review["shape"]["fields"]))
        if texts.keys() != {field.name for field in fields}:
            fix = f"Give a text for each of: {', '.join(field.name for field in fields)}."
            raise DataError("The texts are not those of the review's targets.", fix)
        texts = {field.name: _checked(field, texts[field.name]) for field in fields}
        if not any(texts.values()):
            raise DataError("The text is empty.", "Type one, or cancel the edit.")
        changes: Record = {"approved": False, "wanted": None}
        if texts != row["texts"]:
            changes |= with_texts(texts) | with_verdict([]) | {"stale": ALL_IS_STALE, "was": None}
            changes |= {"edited": True, "rejected": texts in row["rejections"]}
        changes |= as_approved(row | changes) if approve else {}
        self.change(row, f"the edit of row {row['number']}", **changes)

    def approve(self, id: int, revision: int, approved: bool) -> None:
        row = self.row_as_seen(id, revision)
        changes = as_approved(row) if approved else {"approved": False, "wanted": None}
        if row["texts"] is None:
            if not row["filled"]:
                raise DataError(f"Row {row['number']} has no text to approve.", "Write or type one first.")
            changes |= with_texts(row["original"]) | with_verdict([]) | {"stale": ALL_IS_STALE}
        self.change(row, f"{'approving' if approved else 'reopening'} row {row['number']}", **changes)

    def reject(self, id: int, revision: int) -> None:
        if (row := self.row_as_seen(id, revision))["texts"] is None:
            raise DataError(f"Row {row['number']} has no text to mark.", "Write or type one first.")
        self.change(row, f"marking row {row['number']} as wrong", **as_rejected(row))

    def write_again(self, id: int, revision: int) -> None:
        if (row := self.row_as_seen(id, revision))["approved"]:
            raise HTTPError(409, f"Row {row['number']} is approved, so it is not written again.", "Reopen it first.")
        self.change(row, f"writing row {row['number']}", wanted="again")

    def seek(self, id: int, revision: int, problem: int | None) -> None:
        """Asks for other candidates: whole texts, or these with another sentence for that of a problem."""
        row = self.row_as_seen(id, revision)
        if row["wanted"] not in (None, "candidates"):
            raise HTTPError(409, f"Row {row['number']} is being written.", "Wait for its text.")
        sentence = None
        if problem is not None:
            problems = dict(enumerate(shown(row)["problems"]))
            if not (span := (found := problems.get(problem, {})).get("sentence")):
                raise HTTPError(409, "That problem is no longer there.", "Read the row as it is now.", row=shown(row))
            sentence = {"field": found.get("field") or self.review["targets"][0], "span": span}
        self.database.update("rows", id, wanted="candidates", candidates=None, sentence=sentence)

    def write(self, scope: str) -> int:
        if scope == "empty":  # It is no action, since undoing it by one key too many would discard hours of writing.
            query = f"UPDATE rows SET wanted = 'write' WHERE review = ? AND {SCOPES[scope]}"
            return self.database.run(query, self.review["id"]).rowcount
        return self._change_all(SCOPES[scope], "writing {}", "wanted = 'write'")

    def approve_passed(self, count: int, threshold: float | None) -> int:
        """Takes what the page showed. A threshold holds only for the texts that the sample was drawn from."""
        query = f"SELECT threshold FROM rows WHERE review = ? AND state = {PASS} AND sampled = 1 LIMIT 1"
        if threshold != self.database.value(query, self.review["id"]):
            fault = "What the random sample shows has changed since you saw it, so nothing was approved."
            raise HTTPError(409, fault, "Read what it says now, and try again.")
        test = f"state = {PASS} AND sampled = 1" if threshold else f"state = {PASS}"
        if count != self.database.value(f"SELECT count(*) FROM rows WHERE review = ? AND {test}", self.review["id"]):
            raise HTTPError(409, "The number of passes has just changed, so nothing was approved.", "Try again.")
        return self._change_all(test, "approving {}", "approved = 1, wanted = NULL")

    def undo(self) -> Record:
        """Takes back the tab's last action, except in the rows that have changed otherwise since."""
        database = self.database
        if (action := last_action(database, self.review["id"], self.tab)) is None:
            raise HTTPError(409, "There is nothing to undo in this tab.")
        id = action["id"]
        changed = database.value("SELECT count(*) FROM changes WHERE by_action = ?", id)
        own = "id IN (SELECT row FROM changes WHERE by_action = ?1) AND action = ?1"
        first = database.value(f"SELECT min(id) FROM rows WHERE {own}", id)
        if action["rules"] != self.review["rules"]:
            query = "UPDATE changes SET stale = max(stale, iif(texts IS NULL, ?, ?)) WHERE by_action = ?"
            database.run(query, RULES_ARE_STALE, staleness(self.review["rules"], action["rules"]), id)
        before = f"SELECT {UNDONE} FROM changes WHERE by_action = ?1 AND row = rows.id"
        forgotten = "wanted = NULL, candidates = iif(sentence IS NULL, candidates, NULL), sentence = NULL"
        query = f"UPDATE rows SET ({UNDONE}) = ({before}), {forgotten}, revision = revision + 1 WHERE {own}"
        undone = database.run(query, id).rowcount
        database.run("UPDATE samples SET is_right = NULL, action = NULL WHERE action = ?", id)
        database.run("DELETE FROM changes WHERE by_action = ?", id)
        database.run("DELETE FROM actions WHERE id = ?", id)
        said = [f"Undid {action['label']}."] if undone or not changed else []
        if kept := changed - undone:
            said.append(f"{counted(kept, 'row')} changed in another tab or in the sheet since, and so stayed.")
        return {"message": " ".join(said), "row": first}

    def row_as_seen(self, id: int, revision: int) -> Record:
        if (row := self.database.get("rows", id))["revision"] != revision:
            fault = f"Row {row['number']} changed since you saw it, in another tab, in the sheet or by the model"
            fix = "Read it as it is now, and then try again."
            raise HTTPError(409, f"{fault}, so nothing was saved.", fix, row=shown(row))
        return row

    def begin(self, label: str) -> int:
        review = self.review
        return self.database.insert("actions", review=review["id"], tab=self.tab, label=label, rules=review["rules"])

    def change(self, row: Record, label: str, **changes: Any) -> int:
        action = self.begin(label)
        self.database.run(f"INSERT INTO changes SELECT ?, id, {UNDONE} FROM rows WHERE id = ?", action, row["id"])
        self.database.update("rows", row["id"], **changes, action=action, revision=row["revision"] + 1)
        return action

    def _change_all(self, test: str, label: str, assignments: str) -> int:
        database, review, where = self.database, self.review["id"], f"WHERE review = ? AND {test}"
        if count := database.value(f"SELECT count(*) FROM rows {where}", review):
            action = self.begin(label.format(counted(count, "row")))
            database.run(f"INSERT INTO changes SELECT ?, id, {UNDONE} FROM rows {where}", action, review)
            database.run(f"UPDATE rows SET {assignments}, action = ?, revision = revision + 1 {where}", action, review)
        return int(count)


def _checked(field: Field, text: str) -> str:
    """Returns the text in the form that the model writes, or says what its column needs."""
    try:
        text = to_text(text)
        value = structured(text) if field.kind in ("list", "object") else None
    except ValueError as error:
        raise DataError(f"“{field.name}”: {str(error).rstrip('.')}.") from None
    if len(text) > MAX_CHARACTERS:
        fault = f"“{field.name}”: it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}."
        raise DataError(fault, "Shorten it.")
    if text and field.kind == "number" and not (is_number(text) and JSON_NUMBER.fullmatch(text)):
        raise DataError(f"“{field.name}”: {text[:40]!r} is no plain number.", "Type it as in 1234.50.")
    if text and field.kind in ("list", "object"):
        if not isinstance(value, list if field.kind == "list" else dict):
            example = '["one", "two"]' if field.kind == "list" else '{"key": "value"}'
            raise DataError(f"“{field.name}” is no {field.kind}.", f"Type it as in {example}.")
        return json.dumps(value, ensure_ascii=False)
    return text

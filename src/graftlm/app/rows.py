"""What a reviewer does with rows: find, edit, approve, ask for texts, and undo.

A change names the revision that the user saw, so it cannot overwrite what another tab or the model put there since.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graftlm.app.wording import counted
from graftlm.app.workspace import Database, Record
from graftlm.core.cells import is_number, to_text
from graftlm.core.errors import DataError
from graftlm.tables.schema.fields import Field, structured
from graftlm.web.errors import HTTPError

# The values of the column `state`, in the order in which rows are shown. "kept" rows have the sheet's own text.
STATES = ("look", "checking", "pass", "waiting", "empty", "approved", "kept")
LOOK, CHECKING, PASS, WAITING, EMPTY, APPROVED, KEPT = range(len(STATES))
RULES_ARE_STALE, ALL_IS_STALE = 1, 2
PAGE_ROWS = 25
MAX_CHARACTERS = 32_767  # A sheet's cell holds no more.
REJECTED = {"kind": "rejected", "column": None, "span": None, "message": "You found it wrong in the random sample."}
_UNDONE = "action, approved, edited, rejected, stale, model, passed, kinds, search_texts, texts, problems, written"
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_SHOWN = ("id", "number", "revision", "edited", "wanted", "stale", "texts", "candidates", "original", "cells")
# What "write" takes. The user's own texts are in none of these.
SCOPES = {
    "empty": f"state = {EMPTY}",
    "look": f"state = {LOOK} AND NOT edited",
    "unapproved": f"state IN ({LOOK}, {CHECKING}, {PASS}, {EMPTY}) AND NOT edited",
    "kept": f"state = {KEPT}",
}


def shown(row: Record) -> Record:
    problems = [REJECTED, *row["problems"]] if row["rejected"] else row["problems"]
    return {key: row[key] for key in _SHOWN} | {"state": STATES[row["state"]], "problems": problems}


def searchable(values: Any) -> str:
    return "\n".join(value if isinstance(value, str) else value["name"] for value in values.values()).casefold()


def with_texts(texts: dict[str, str]) -> Record:
    return {"texts": texts, "search_texts": searchable(texts)}


def with_problems(problems: list[Record]) -> Record:
    kinds = "".join(f" {kind} " for kind in sorted({problem["kind"] for problem in problems}))
    return {"problems": problems, "kinds": kinds, "stale": 0}


def staleness(rules: Record, earlier: Record) -> int:
    """Returns what a change of the rules leaves to be checked again. A required phrase also supports a text."""
    now, then = ({key: own["require"] for key, own in each.items() if own.get("require")} for each in (rules, earlier))
    return RULES_ARE_STALE if now == then else ALL_IS_STALE


def counts(database: Database, review: int) -> dict[str, int]:
    found = dict(database.run("SELECT state, count(*) FROM rows WHERE review = ? GROUP BY state", review))
    return {name: found.get(state, 0) for state, name in enumerate(STATES)}


def find(database: Database, review: int, states: Sequence[str], kind: str, search: str, seen: list[int]) -> Record:
    """Returns the first rows that fit and are not among those `seen`, and how many fit in all.

    Rows change places as they are written and approved, so a page number would skip some.
    """
    tests, values = ["review = ?"], list[Any]([review])
    if states:
        tests.append(f"state IN ({', '.join(str(STATES.index(state)) for state in states)})")
    if kind:
        tests.append("(instr(kinds, ?) OR (rejected AND ? = 'rejected'))")
        values += [f" {kind} ", kind]
    for word in to_text(search).casefold().split()[:8]:
        is_row = word.startswith("#") and word[1:].isdecimal() and len(word) < 12
        tests.append("(instr(search_cells, ?) OR instr(search_texts, ?) OR number = ?)")
        values += [word, word, int(word[1:]) if is_row else None]
    where = " AND ".join(tests)
    query = f"SELECT * FROM rows WHERE {where} AND id NOT IN (SELECT value FROM json_each(?)) ORDER BY state, number"
    found = database.all(f"{query} LIMIT ?", *values, seen, PAGE_ROWS + 1)
    is_all = len(found) <= PAGE_ROWS and not seen
    total = len(found) if is_all else database.value(f"SELECT count(*) FROM rows WHERE {where}", *values)
    return {"rows": list(map(shown, found[:PAGE_ROWS])), "total": total, "more": len(found) > PAGE_ROWS}


def last_action(database: Database, review: int, tab: str) -> Record | None:
    return database.first("SELECT * FROM actions WHERE review = ? AND tab = ? ORDER BY id DESC LIMIT 1", review, tab)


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
        changes: Record = {"approved": approve, "wanted": None}
        if texts != row["texts"]:
            changes |= with_texts(texts) | with_problems([]) | {"edited": True, "rejected": False}
            changes["stale"] = ALL_IS_STALE
        self.change(row, f"the edit of row {row['number']}", **changes)

    def approve(self, id: int, revision: int, approved: bool) -> None:
        row = self.row_as_seen(id, revision)
        changes: Record = {"approved": approved, "rejected": False, "wanted": None}
        if row["texts"] is None:
            if not row["filled"]:
                raise DataError(f"Row {row['number']} has no text to approve.", "Write or type one first.")
            changes |= with_texts(row["original"]) | with_problems([]) | {"stale": ALL_IS_STALE}
        self.change(row, f"{'approving' if approved else 'reopening'} row {row['number']}", **changes)

    def write_again(self, id: int, revision: int) -> None:
        if (row := self.row_as_seen(id, revision))["approved"]:
            raise HTTPError(409, f"Row {row['number']} is approved, so it is not written again.", "Reopen it first.")
        self.change(row, f"writing row {row['number']}", wanted="again")

    def write(self, scope: str) -> int:
        if scope == "empty":  # It is no action, since undoing it by one key too many would discard hours of writing.
            query = f"UPDATE rows SET wanted = 'write' WHERE review = ? AND {SCOPES[scope]}"
            return self.database.run(query, self.review["id"]).rowcount
        return self._change_all(SCOPES[scope], "writing {}", "wanted = 'write'")

    def approve_passed(self) -> int:
        return self._change_all(f"state = {PASS}", "approving {}", "approved = 1, wanted = NULL")

    def undo(self) -> Record:
        """Takes back the tab's last action, except in the rows that another tab has changed since."""
        database = self.database
        if (action := last_action(database, self.review["id"], self.tab)) is None:
            raise HTTPError(409, "There is nothing to undo in this tab.")
        id = action["id"]
        changed = database.value("SELECT count(*) FROM changes WHERE by_action = ?", id)
        own = "id IN (SELECT row FROM changes WHERE by_action = ?1) AND action = ?1"
        first = database.value(f"SELECT min(id) FROM rows WHERE {own}", id)
        if action["rules"] != self.review["rules"]:
            query = "UPDATE changes SET stale = max(stale, ?) WHERE by_action = ? AND texts IS NOT NULL"
            database.run(query, staleness(self.review["rules"], action["rules"]), id)
        before = f"SELECT {_UNDONE} FROM changes WHERE by_action = ?1 AND row = rows.id"
        query = f"UPDATE rows SET ({_UNDONE}) = ({before}), wanted = NULL, revision = revision + 1 WHERE {own}"
        undone = database.run(query, id).rowcount
        database.run("UPDATE samples SET is_right = NULL, action = NULL WHERE action = ?", id)
        database.run("DELETE FROM changes WHERE by_action = ?", id)
        database.run("DELETE FROM actions WHERE id = ?", id)
        said = [f"Undid {action['label']}."] if undone or not changed else []
        if kept := changed - undone:
            said.append(f"{counted(kept, 'row')} changed in another tab since, and so stayed as that tab left it.")
        return {"message": " ".join(said), "row": first}

    def row_as_seen(self, id: int, revision: int) -> Record:
        if (row := self.database.get("rows", id))["revision"] != revision:
            fault = f"Row {row['number']} changed since you saw it, in another tab or by the model"
            fix = "Read it as it is now, and then try again."
            raise HTTPError(409, f"{fault}, so nothing was saved.", fix, row=shown(row))
        return row

    def begin(self, label: str) -> int:
        review = self.review
        return self.database.insert("actions", review=review["id"], tab=self.tab, label=label, rules=review["rules"])

    def change(self, row: Record, label: str, **changes: Any) -> int:
        action = self.begin(label)
        self.database.run(f"INSERT INTO changes SELECT ?, id, {_UNDONE} FROM rows WHERE id = ?", action, row["id"])
        self.database.update("rows", row["id"], **changes, action=action, revision=row["revision"] + 1)
        return action

    def _change_all(self, test: str, label: str, assignments: str) -> int:
        database, review, where = self.database, self.review["id"], f"WHERE review = ? AND {test}"
        if count := database.value(f"SELECT count(*) FROM rows {where}", review):
            action = self.begin(label.format(counted(count, "row")))
            database.run(f"INSERT INTO changes SELECT ?, id, {_UNDONE} FROM rows {where}", action, review)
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
    if text and field.kind == "number" and not (is_number(text) and _JSON_NUMBER.fullmatch(text)):
        raise DataError(f"“{field.name}”: {text[:40]!r} is no plain number.", "Type it as in 1234.50.")
    if text and field.kind in ("list", "object"):
        if not isinstance(value, list if field.kind == "list" else dict):
            example = '["one", "two"]' if field.kind == "list" else '{"key": "value"}'
            raise DataError(f"“{field.name}” is no {field.kind}.", f"Type it as in {example}.")
        return json.dumps(value, ensure_ascii=False)
    return text

"""A review's rows: their states, how the page shows them, and how it finds them."""

from collections.abc import Sequence
from typing import Any

from graftlm.app.workspace import Database, Record
from graftlm.core.cells import to_text
from graftlm.core.messages import shorten

# The values of the column `state`, in the order in which rows are shown. A "failed" row got no text. A "kept" one has
# only the sheet's own text, and so has a "flagged" one, which has a problem too.
STATES = ("failed", "look", "flagged", "checking", "pass", "waiting", "empty", "approved", "kept")
FAILED, LOOK, FLAGGED, CHECKING, PASS, WAITING, EMPTY, APPROVED, KEPT = range(len(STATES))
RULES_ARE_STALE, ALL_IS_STALE = 1, 2
PAGE_ROWS = 25
SHUFFLED = "(id * 2654435761) % 4294967296"  # It looks random, but is the same each time.
BREAKING = "approved = 1 AND instr(kinds, ' rule ')"
# The problems that no check has found, and the rows that have each.
_OWN_KINDS = {"rejected": "rejected", "changed": "was NOT NULL", "doubted": f"state = {LOOK} AND rank AND kinds = ''"}
_SHOWN = ("id", "number", "revision", "edited", "wanted", "stale", "texts", "sentence", "candidates", "original")


def problem(kind: str, message: str, column: str | None = None) -> Record:
    return {"kind": kind, "column": column, "span": None, "message": message}


def shown(row: Record) -> Record:
    problems = [problem("rejected", "You marked this text as wrong.")] if row["rejected"] else []
    for name, cell in (row["was"] or {}).items():
        earlier = "was another file" if cell is None else f"was “{shorten(cell, 200)}”" if cell else "was empty"
        problems.append(problem("changed", f"In the sheet, “{name}” {earlier} when this text was made.", name))
    if row["state"] == LOOK and not (problems or row["problems"]):
        problems.append(problem("doubted", "Its score is under the threshold that your sample has certified."))
    own = {"cells": row["cells"], "state": STATES[row["state"]], "problems": problems + row["problems"]}
    return {key: row[key] for key in _SHOWN} | own


def searchable(values: Any) -> str:
    return "\n".join(value if isinstance(value, str) else value["name"] for value in values.values()).casefold()


def with_texts(texts: dict[str, str]) -> Record:
    """No sample speaks for new texts, and the candidates for one of the old ones' sentences no longer fit."""
    return {"texts": texts, "search_texts": searchable(texts), "sampled": False, "sentence": None, "candidates": None}


def with_verdict(problems: list[Record], score: float = 0.0) -> Record:
    kinds = "".join(f" {kind} " for kind in sorted({problem["kind"] for problem in problems}))
    return {"problems": problems, "kinds": kinds, "score": score, "stale": 0}


def staleness(rules: Record, earlier: Record) -> int:
    """Returns what a change of the rules leaves to be checked again. A required phrase also supports a text."""
    now, then = ({key: own["require"] for key, own in each.items() if own.get("require")} for each in (rules, earlier))
    return RULES_ARE_STALE if now == then else ALL_IS_STALE


def counts(database: Database, review: int) -> dict[str, int]:
    found = dict(database.run("SELECT state, count(*) FROM rows WHERE review = ? GROUP BY state", review))
    return {name: found.get(state, 0) for state, name in enumerate(STATES)}


def find(database: Database, review: int, states: Sequence[str], kind: str, search: str, seen: list[int]) -> Record:
    """Returns the first rows that fit and are not among those `seen`, and how many fit in all. The riskiest lead.

    Rows change places as they are written and approved, so a page number would skip some.
    """
    tests, values = ["review = ?"], list[Any]([review])
    if states:
        tests.append(f"state IN ({', '.join(str(STATES.index(state)) for state in states)})")
    if kind in _OWN_KINDS:
        tests.append(_OWN_KINDS[kind])
    elif kind:
        tests.append("instr(kinds, ?)")
        values.append(f" {kind} ")
    for word in to_text(search).casefold().split()[:8]:
        is_row = word.startswith("#") and word[1:].isdecimal() and len(word) < 12
        tests.append("(instr(search_cells, ?) OR instr(search_texts, ?) OR number = ?)")
        values += [word, word, int(word[1:]) if is_row else None]
    where = " AND ".join(tests)
    query = f"SELECT * FROM rows WHERE {where} AND id NOT IN (SELECT value FROM json_each(?))"
    found = database.all(f"{query} ORDER BY state, rank, number LIMIT ?", *values, seen, PAGE_ROWS + 1)
    is_all = len(found) <= PAGE_ROWS and not seen
    table = "rows NOT INDEXED" if kind or search else "rows"  # In the order of risk, it would jump about the file.
    total = len(found) if is_all else database.value(f"SELECT count(*) FROM {table} WHERE {where}", *values)
    return {"rows": list(map(shown, found[:PAGE_ROWS])), "total": total, "more": len(found) > PAGE_ROWS}

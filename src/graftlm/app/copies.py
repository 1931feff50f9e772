"""Tells that a sheet is a newer copy of an earlier one, and gives its rows the texts and approvals that they had."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from graftlm.app import trust
from graftlm.app.cells import whole_text
from graftlm.app.reviewer import UNDONE
from graftlm.app.reviews import Was, as_changed, replaced_originals
from graftlm.app.rows import staleness
from graftlm.app.sheets import open_sheet
from graftlm.app.wording import counted
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.core.cells import is_empty
from graftlm.core.errors import GraftError
from graftlm.core.messages import Listener, reporting_to
from graftlm.core.paths import file_digest
from graftlm.tables.table import Table, fold

EARLIER_SHEETS = 5  # Only this many of the latest are looked at.
_CARRIED = [*UNDONE.split(", ")[1:], "tried", "threshold"]  # The first is the action, which no undo may follow.

Rows = Mapping[int, Mapping[str, str]]  # By number, the filled cells under their columns' folded names.


@dataclass(frozen=True)
class Earlier:
    review: int
    numbers: dict[int, int]  # The old number of each new row that had texts in the earlier sheet.
    was: dict[int, Was]  # By the new number, the inputs that differ.


def find_earlier(workspace: Workspace, table: Table, shape: Record, rows: list[Record]) -> Earlier | None:
    """A sheet is a copy of another if half of the smaller one's rows are in both. `rows` are from `read_rows`."""
    targets = [field["name"] for field in shape["fields"]]
    query = """SELECT * FROM reviews WHERE targets = ? AND newer IS NULL
        AND EXISTS (SELECT 1 FROM rows WHERE review = reviews.id AND texts NOT NULL) ORDER BY id DESC LIMIT ?"""
    for review in workspace.all(query, targets, EARLIER_SHEETS):
        with suppress(GraftError), reporting_to(Listener()):
            other = open_sheet(workspace, workspace.get("sheets", review["sheet"]), shape)
            shared = {*map(fold, table.columns)}.intersection(map(fold, other.columns)).difference(map(fold, targets))
            old, new = _cells(other, shared), _cells(table, shared)
            if (numbers := matched(old, new)) and 2 * len(numbers) >= min(len(old), len(new)):
                was = dict(_differences(workspace, review, shape, rows, numbers, old, new))
                # Pictures may have the same names in sheets that have nothing else in common.
                if kept := {number: cells for number, cells in was.items() if 2 * len(cells) <= len(shared)}:
                    return Earlier(review["id"], {number: numbers[number] for number in kept}, kept)
    return None


def _cells(table: Table, names: set[str]) -> Rows:
    rows = (
        {fold(name): whole_text(cell) for name, cell in row.items() if fold(name) in names and not is_empty(cell)}
        for row in table.rows
    )
    return {table.number(index): row for index, row in enumerate(rows) if row}


def matched(old: Rows, new: Rows) -> dict[int, int]:
    """Returns the old number of each new row that has one.

    Equal rows are paired first. Any other pair must agree in half of its cells, and have either a cell that no other
    row has, such as a SKU, or the same place in sheets of the same length.
    """
    equal = defaultdict[frozenset[tuple[str, str]], deque[int]](deque)
    for number, row in old.items():
        equal[frozenset(row.items())].append(number)
    found = {number: same.popleft() for number, row in new.items() if (same := equal.get(frozenset(row.items())))}
    left = {number for numbers in equal.values() for number in numbers}
    counts = [Counter(cell for row in rows.values() for cell in row.items()) for rows in (old, new)]
    owners = {
        cell: number for number in left for cell in old[number].items() if counts[0][cell] == counts[1][cell] == 1
    }
    pairs = []
    for number in new.keys() - found.keys():
        keys = Counter(owners[cell] for cell in new[number].items() if cell in owners)
        for other in keys or ([number] if len(old) == len(new) and number in left else []):
            if 2 * (agreeing := len(new[number].items() & old[other].items())) >= len({*new[number], *old[other]}):
                pairs.append((-keys[other], -agreeing, number, other))
    for *_, number, other in sorted(pairs):
        if number not in found and other in left:
            found[number] = other
            left.remove(other)
    return found


def _differences(
    workspace: Workspace,
    review: Record,
    shape: Record,
    rows: list[Record],
    numbers: dict[int, int],
    old: Rows,
    new: Rows,
) -> Iterator[tuple[int, Was]]:
    """A picture or a sound differs if its content does, whatever its name."""
    files = {each["id"]: each["file"] for each in workspace.all("SELECT id, file FROM media")}
    query = "SELECT number, cells FROM rows WHERE review = ? AND texts NOT NULL"
    shown = {row["number"]: row["cells"] for row in workspace.all(query, review["id"])}

    def content(cell: Record, paths: list[str]) -> list[object]:
        return [cell.get("part"), *(_digest(workspace.folder / path) for path in paths)]

    for row in (row for row in rows if numbers.get(row["number"]) in shown):
        before, now = old[other := numbers[row["number"]]], new[row["number"]]
        was: Was = {
            name: before.get(key, "") for name in shape["inputs"] if before.get(key := fold(name)) != now.get(key)
        }
        for name, cell in row["cells"].items():
            if isinstance(cell, dict) and isinstance(earlier := shown[other].get(name), dict):
                was.pop(name, None)
                if content(cell, cell["files"]) != content(earlier, [files[id] for id in earlier["files"]]):
                    was[name] = None
        yield row["number"], was


def _digest(path: Path) -> str | None:
    return file_digest(path) if path.is_file() else None


def carry_over(database: Database, review: Record, earlier: Earlier) -> None:
    """The earlier review stays as it is, so nothing is lost if the rows were paired wrongly."""
    source, id, query = database.get("reviews", earlier.review), review["id"], "SELECT * FROM rows WHERE review = ?"
    old_rows, ids, found = {row["number"]: row for row in database.all(query, source["id"])}, {}, Counter[str]()
    stale = staleness(review["rules"], source["rules"]) if review["rules"] != source["rules"] else 0
    for row in database.all(query, id):
        if (old := old_rows.get(earlier.numbers.get(row["number"], 0))) is None or not old["texts"]:
            continue
        changes = as_changed(old, row, earlier.was.get(row["number"], {}) | replaced_originals(old, row))
        carried = {key: old[key] for key in _CARRIED} | {"stale": max(stale, old["stale"])}
        database.update("rows", row["id"], **(carried | changes))
        database.run("INSERT INTO learned SELECT model, ? FROM learned WHERE row = ?", row["id"], old["id"])
        ids[old["id"]] = row["id"]
        found.update(["changed"] if changes else ["kept", "approved"] if old["approved"] else ["kept"])
    for sample in database.all("SELECT * FROM samples WHERE review = ? ORDER BY id", source["id"]):
        if (row_id := ids.get(sample["row"], 0)) or sample["is_right"] is not None:
            kept = {key: sample[key] for key in ("sample", "texts", "score", "is_right")}
            database.insert("samples", review=id, row=row_id, **kept)
    name = database.get("sheets", source["sheet"])["name"]
    note = f"This sheet is taken as a newer copy of {name}. Unchanged rows keep {counted(found['kept'], 'text')} and "
    note += f"{counted(found['approved'], 'approval')}, and {counted(found['changed'], 'row was', 'rows were')} "
    note += "marked as changed."
    database.update("reviews", id, **{key: source[key] for key in ("judge", "risk", "sample", "trust")}, notes=[note])
    database.update("reviews", id, shape=review["shape"] | {"pass_means": source["shape"]["pass_means"]})
    database.update("reviews", source["id"], newer=id)
    trust.settle(database, id)

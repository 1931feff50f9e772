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
    numbers: dict[int, int]  # The old number of each new row that takes its texts from this review.
    was: dict[int, Was]  # By the new number, the inputs that differ.
    is_replaced: bool  # Whether the new sheet has most of its rows, and so is no mere excerpt.


def find_earlier(workspace: Workspace, table: Table, shape: Record, rows: list[Record]) -> list[Earlier]:
    """A sheet is a copy of another if half of the smaller one's rows are in both. `rows` are from `read_rows`.

    Each row takes the texts of the latest copy that has some for it.
    """
    targets, found = [field["name"] for field in shape["fields"]], []
    query = """SELECT * FROM reviews WHERE targets = ?
        AND EXISTS (SELECT 1 FROM rows WHERE review = reviews.id AND texts NOT NULL) ORDER BY id DESC LIMIT ?"""
    for review in workspace.all(query, targets, EARLIER_SHEETS):
        with suppress(GraftError), reporting_to(Listener()):
            other = open_sheet(workspace, workspace.get("sheets", review["sheet"]), shape)
            shared = {*map(fold, table.columns)}.intersection(map(fold, other.columns)).difference(map(fold, targets))
            old, new = _cells(other, shared), _cells(table, shared)
            if 2 * len(numbers := matched(old, new)) < min(len(old), len(new)):
                continue
            was = _differences(workspace, review, shape, rows, numbers, old, new)
            # Pictures may have the same names in sheets that have nothing else in common.
            if kept := {number: cells for number, cells in was if 2 * len(cells) <= len(shared)}:
                own = {number: numbers[number] for number in kept}
                found.append(Earlier(review["id"], own, kept, 2 * len(numbers) >= len(old)))
                rows = [row for row in rows if row["number"] not in kept]
    return found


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
        names = {fold(name): name for name in (*shape["inputs"], *shown[other])}  # Its texts may rest on any of these.
        was: Was = {name: before.get(key, "") for key, name in names.items() if before.get(key) != now.get(key)}
        for name, cell in row["cells"].items():
            if isinstance(cell, dict) and isinstance(earlier := shown[other].get(name), dict):
                was.pop(name, None)
                if content(cell, cell["files"]) != content(earlier, [files[id] for id in earlier["files"]]):
                    was[name] = None
        yield row["number"], was


def _digest(path: Path) -> str | None:
    return file_digest(path) if path.is_file() else None


def carry_over(database: Database, review: Record, earlier: list[Earlier]) -> None:
    """The earlier reviews stay as they are, so nothing is lost if the rows were paired wrongly."""
    id, found, main = review["id"], Counter[str](), max(earlier, key=lambda each: len(each.numbers))
    rows = database.all("SELECT * FROM rows WHERE review = ?", id)
    for each in earlier:
        source = database.get("reviews", each.review)
        old_rows = {row["number"]: row for row in database.all("SELECT * FROM rows WHERE review = ?", each.review)}
        stale, ids = staleness(review["rules"], source["rules"]) if review["rules"] != source["rules"] else 0, {}
        for row in rows:
            if (old := old_rows.get(each.numbers.get(row["number"], 0))) is None or not old["texts"]:
                continue
            changes = as_changed(old, row, each.was[row["number"]] | replaced_originals(old, row))
            carried = {key: old[key] for key in _CARRIED} | {"stale": max(stale, old["stale"])}
            database.update("rows", row["id"], **(carried | ({} if each is main else {"sampled": False}) | changes))
            database.run("INSERT INTO learned SELECT model, ? FROM learned WHERE row = ?", row["id"], old["id"])
            ids[old["id"]] = row["id"]
            found.update(["changed"] if changes else ["kept", "approved"] if old["approved"] else ["kept"])
        if each.is_replaced:
            database.update("reviews", each.review, newer=id)
        if each is main:
            _carry_sample(database, review, source, ids)
    name = database.get("sheets", database.get("reviews", main.review)["sheet"])["name"]
    kept = f"{counted(found['kept'], 'text')} and {counted(found['approved'], 'approval')}"
    changed = counted(found["changed"], "row was", "rows were")
    note = f"This sheet is taken as a copy of {name}. Unchanged rows keep {kept}, and {changed} marked as changed."
    database.update("reviews", id, notes=[note])
    trust.settle(database, id)


def _carry_sample(database: Database, review: Record, source: Record, ids: dict[int, int]) -> None:
    """An answer still counts if its row is gone."""
    for sample in database.all("SELECT * FROM samples WHERE review = ? ORDER BY id", source["id"]):
        if (row := ids.get(sample["row"], 0)) or sample["is_right"] is not None:
            kept = {key: sample[key] for key in ("sample", "texts", "score", "is_right")}
            database.insert("samples", review=review["id"], row=row, **kept)
    kept = {key: source[key] for key in ("judge", "risk", "sample", "trust")}
    database.update(
        "reviews", review["id"], **kept, shape=review["shape"] | {"pass_means": source["shape"]["pass_means"]}
    )

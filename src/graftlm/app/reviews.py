"""Makes the review of a sheet for a model, and keeps its rows as the sheet has them."""

from collections.abc import Iterable

from graftlm.app.cells import shown_cells, with_ids
from graftlm.app.rows import ALL_IS_STALE, RULES_ARE_STALE, searchable, with_verdict
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.app.writer import Writer
from graftlm.tables.table import match_column
from graftlm.tables.values.texts import is_only_markup

SEARCHED_CHARACTERS = 100

Was = dict[str, str | None]  # The earlier cells by column. None stands for a picture or a sound.


def reading_of(shape: Record) -> tuple[object, ...]:
    """Returns the parts of a model's shape that decide which rows and cells a review has."""
    return shape["inputs"], shape["strip_html"], shape["recipe"]["layouts"]


def read_rows(workspace: Workspace, writer: Writer, sheet: Record, ever_read: list[str]) -> list[Record]:
    """Returns the sheet's rows as a review stores them, except that their files have no ids yet.

    Each also has its `former` cells: those of the columns that this model does not read, and an earlier one did.
    """
    table, spec = writer.table, writer.model.spec
    columns = list(filter(None, (match_column(column.name, table.columns) for column in spec.columns)))
    needed = {field.name for field in spec.fields if field.blank != "empty"}
    others = [name for name in table.columns if not match_column(name, [*columns, *(f.name for f in spec.fields)])]
    originals = writer.originals()
    # A cell with only a picture has no words once its markup is stripped, and yet is not there to be filled.
    for field in spec.fields:
        column = match_column(field.name, table.columns) or ""
        for row, texts in zip(table.rows, originals, strict=True):
            if is_only_markup(row.get(column)):
                texts.setdefault(field.name, row[column])
    former = shown_cells(workspace, sheet, table, [name for name in table.present(ever_read) if name not in columns])
    pairs = zip(shown_cells(workspace, sheet, table, columns), originals, strict=True)
    return [
        {
            "number": table.number(index),
            "cells": cells,
            "former": former[index],
            "original": texts,
            "filled": bool(texts and needed <= {*texts}),
            "search_cells": "\n".join([searchable(cells), *_short_cells(table.rows[index], others)]),
        }
        for index, (cells, texts) in enumerate(pairs)
        if not table.is_blank(index)
    ]


def _short_cells(row: Record, columns: list[str]) -> list[str]:
    """A row can be found by its SKU or the like, although the model does not read that."""
    cells = (str(cell) for name in columns if isinstance(cell := row.get(name), str | int))
    return [cell.casefold() for cell in cells if len(cell) <= SEARCHED_CHARACTERS and cell.isprintable()]


def put_rows(database: Database, review: Record, rows: Iterable[Record], corrected: list[str]) -> None:
    """A row that the review has already keeps its texts, and goes on showing the cells that it was approved with.

    If the sheet was corrected, `corrected` are the inputs of the last model. A row is then marked if a cell differs.
    """
    known = {row["number"]: row for row in database.all("SELECT * FROM rows WHERE review = ?", review["id"])}
    for found in rows:
        row = {key: found[key] for key in found if key != "former"} | {"cells": with_ids(database, found["cells"])}
        own: Record = {"search_texts": searchable(row["original"])}
        own |= with_verdict([]) | {"stale": RULES_ARE_STALE if row["filled"] and review["rules"] else 0}
        if (old := known.get(row["number"])) is None:
            database.insert("rows", review=review["id"], **row, **own)
            continue
        now = row["cells"] | with_ids(
            database, {name: x for name, x in found["former"].items() if name in old["cells"]}
        )
        row["cells"] = now if old["approved"] or old["edited"] else row["cells"]
        if any(old[key] != value for key, value in row.items()):
            names = [*old["cells"], *(name for name in now if match_column(name, corrected))] if corrected else []
            was = {name: _text(old["cells"], name) for name in names if old["cells"].get(name) != now.get(name)}
            was |= replaced_originals(old, row) if corrected else {}
            changes = own if old["texts"] is None else as_changed(old, row, was)
            is_same = old["texts"] and not was
            database.update("rows", old["id"], **row, **changes, revision=old["revision"] + (not is_same))


def _text(cells: Record, name: str) -> str | None:
    return cell if isinstance(cell := cells.get(name, ""), str) else None


def replaced_originals(old: Record, new: Record) -> Was:
    """Returns the sheet's earlier texts where it has new ones of its own, or has deleted those that the row has."""

    def is_news(name: str) -> bool:
        before, ours, now = (
            texts.get(name, "").split() for texts in (old["original"], old["texts"] or {}, new["original"])
        )
        return now not in (before, ours) and bool(now or before == ours)

    return {name: old["original"].get(name, "") for name in old["original"] | new["original"] if is_news(name)}


def as_changed(old: Record, new: Record, was: Was) -> Record:
    """Returns the changes to a row whose texts were made for other cells. No undo brings its approval back."""
    if not was:
        return {}
    now = new["original"] | new["cells"]
    was = {name: cell for name, cell in (was | (old["was"] or {})).items() if cell != now.get(name, "")}
    forgotten = {"approved": False, "sampled": False, "action": None, "candidates": None, "sentence": None}
    return forgotten | {"was": was or None, "stale": ALL_IS_STALE}

"""The texts in a target column."""

from typing import Any

from graftlm.core.cells import is_empty, listed_texts
from graftlm.core.errors import GraftError
from graftlm.data.examples import references
from graftlm.data.markup import strip_html
from graftlm.data.table import Table


def target_texts(table: Table, target: str, strip: bool) -> list[list[str]]:
    """Returns each row's references. A blank row has none."""
    rows = []
    for index, cell in enumerate(_with_lists(table, target)):
        try:
            texts = references(cell)
        except ValueError as error:
            raise GraftError(f"{table.where(index, target)}: {error}.") from None
        rows.append([plain for text in texts if (plain := strip_html(text).strip())] if strip else texts)
    return rows


def _with_lists(table: Table, target: str) -> list[Any]:
    """Returns the cells, as lists if all are lists that a CSV file or a sheet could hold only as text."""
    cells, totals = table.cells(target), table.totals.get(target)
    lists = [[] if is_empty(cell) else listed_texts(cell) if isinstance(cell, str) else None for cell in cells]
    all_lists = totals.lists == totals.filled and totals.list_items if totals else None not in lists and any(lists)
    if not all_lists:
        return cells
    if not table.flat:
        table.note_once(
            f"{table.name}, column {target!r}: each cell is text that spells a list, so the model writes the "
            "brackets too. If the items are separate references, give real lists."
        )
        return cells
    table.note_once(
        f"{table.name}, column {target!r}: each cell was read as a list of references. To have such lists "
        "written, give them as strings in JSON Lines."
    )
    return lists

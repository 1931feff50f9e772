"""The texts in a target column."""

from typing import Any

from graftlm.core.cells import is_empty, listed_texts
from graftlm.core.errors import GraftError
from graftlm.data.examples import references
from graftlm.data.markup import strip_html
from graftlm.data.table import Table


def target_texts(table: Table, target: str, strip: bool) -> list[list[str]]:
    """Each row's references. A blank row has none."""
    texts = []
    for index, cell in enumerate(_with_lists(table, target)):
        try:
            own = references(cell)
        except ValueError as error:
            raise GraftError(f"{table.where(index, target)}: {error}.") from None
        texts.append([plain for text in own if (plain := strip_html(text).strip())] if strip else own)
    return texts


def _with_lists(table: Table, target: str) -> list[Any]:
    """The cells, as lists if all are lists that a CSV file or a sheet could hold only as text."""
    cells = table.cells(target)
    if target in table.totals and not table.totals[target].lists:
        return cells
    lists = []
    for cell in cells:
        listed = [] if is_empty(cell) else listed_texts(cell) if isinstance(cell, str) else None
        if listed is None:
            return cells
        lists.append(listed)
    if not any(lists):
        return cells
    if not table.flat:
        table.tell(
            f"{table.name}, column {target!r}: each cell is text that spells a list, so the model writes the "
            "brackets too. If the items are separate references, give real lists."
        )
        return cells
    table.tell(
        f"{table.name}, column {target!r}: each cell was read as a list of references. To have such lists "
        "written, give them as strings in JSON Lines."
    )
    return lists

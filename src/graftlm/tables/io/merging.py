"""Finds a table's rows again after its file has changed."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graftlm.core.cells import is_empty
from graftlm.tables.table import Table

Row = Mapping[str, Any]


def find_rows(old: Sequence[Row], table: Table, written: Callable[[int], Sequence[str]]) -> list[int]:
    """Returns for each row of `table` the index of the old row that it still is, or -1.

    A row stays itself if it moves or if its blanks are filled, except those in the columns `written` of its index.
    """
    equal = defaultdict[int, deque[int]](deque)
    for index, row in enumerate(old):
        equal[_key(row, row)].append(index)
    found = [same.popleft() if (same := equal.get(_key(row, row))) else -1 for _, _, row in table.placed_rows()]
    by_columns = defaultdict[frozenset[str], dict[int, deque[int]]](dict)
    for index in sorted(index for rest in equal.values() for index in rest):
        if written(index) and (filled := [name for name, cell in old[index].items() if not is_empty(cell)]):
            columns = frozenset([*filled, *written(index)])
            by_columns[columns].setdefault(_key(old[index], columns), deque()).append(index)
    fullest_first = sorted(by_columns, key=len, reverse=True)
    for place, (_, _, row) in enumerate(table.placed_rows() if by_columns else ()):
        if found[place] < 0:
            alike = (by_columns[columns].get(_key(row, columns)) for columns in fullest_first)
            found[place] = next((same.popleft() for same in alike if same), -1)
    return found


def _key(row: Row, columns: Iterable[str]) -> int:
    return hash(frozenset((name, repr(row[name])) for name in columns if not is_empty(row.get(name))))

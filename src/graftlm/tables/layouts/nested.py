"""Objects within rows. Their fields become columns, which are named with dots."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, Self

from graftlm.core.cells import MAX_DEPTH, is_empty
from graftlm.core.errors import OutputError
from graftlm.core.views import View
from graftlm.tables.layouts.base import Filling, Layout, Wanted, filled_cells, in_turn, listed
from graftlm.tables.layouts.turns import spelled
from graftlm.tables.table import PlacedRow, Table, TableRow, column_name, fold, key_of, match_column
from graftlm.tables.values.plain import plain

MAX_FIELDS = 100  # An object with more kinds of keys is a record of its own, and is read as text.


class Nested(Layout):
    fields: dict[str, list[str]]  # By column: the names of the fields that training saw.
    whole: list[str] = []  # The inner objects that stay one cell.
    unrolled: list[str] = []  # The lists on the way to the target. Each of their items makes a row.

    @classmethod
    def recognise(cls, table: Table, wanted: Wanted) -> Self | None:
        fields = {}
        whole = []
        unrolled = list[str]()

        def visit(name: str, cells: Sequence[Any]) -> list[str] | None:
            """Returns the columns that the cells become, or None if they stay as they are."""
            is_needed = bool(wanted.fields_of(name)) and (not wanted.is_named(name) or _leads_to(name, wanted))
            if not is_needed and (wanted.is_named(name) or wanted.is_target(name) or not wanted.trains):
                return None
            cells = [spelled(cell) if is_needed else cell for cell in cells]
            if _leads_to(name, wanted) and any(map(_is_list_of_objects, cells)):
                cells = [item for cell in cells for item in (plain(cell) if _is_list_of_objects(cell) else [cell])]
                unrolled.append(name)
            keys = list(dict.fromkeys(key for cell in cells if _is_object(cell) for key in cell))
            is_regular = len(keys) <= MAX_FIELDS and all(map(_is_object, cells))
            if not keys or name.count(".") > MAX_DEPTH or not (is_needed or is_regular):
                return None
            names = []
            for key in keys:
                inner = [cell[key] for cell in cells if _is_object(cell) and not is_empty(cell.get(key))]
                found = visit(field := f"{name}.{column_name(key)}", inner)
                if found is None and any(map(_is_object, inner)):
                    whole.append(field)
                names += found or [field]
            return names

        lacks_target = not all(match_column(name, table.columns) for name in wanted.targets)
        for column in table.columns:
            first = table.first_cell(column)
            is_spelled = lacks_target and wanted.fields_of(column)
            may_nest = is_spelled or _is_object(first) or _is_list_of_objects(first)
            if may_nest and (names := visit(column, filled_cells(table, column))):
                fields[column] = names
        return cls(fields=fields, whole=whole, unrolled=unrolled) if fields else None

    def applies_to(self, table: Table) -> bool:
        return bool(table.present(self.fields))

    def rows(self, table: Table, shaped: Table) -> Iterator[PlacedRow]:
        present = table.present(self.fields)
        shaped.add_columns(field for name in present.values() for field in self.fields[name])
        shaped.set_aside |= dict.fromkeys(present, "its fields are columns of their own")
        for number, line, row in table.placed_rows():
            yield from ((number, line, cells) for cells in self._rows_of(row, present))

    def rolled_up(self, table: Table, columns: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        """Turns new columns of the unrolled rows into those of the file, in which each value goes into its item."""
        present = table.present(self.fields)
        index = count()
        steps = defaultdict[str, dict[int, list[Any]]](dict)  # By the file's column and row.
        parents = {name: next((c for c, top in present.items() if name.startswith(f"{top}.")), "") for name in columns}
        for number, _, row in table.placed_rows():
            for items, at in zip(self._rows_of(row, present, with_items=True), index, strict=False):
                for name, parent in parents.items():
                    if (value := columns[name][at]) is not None:
                        top = present.get(parent, name)
                        step = partial(self._with_field, top, name[len(top) + 1 :], value, items=items)
                        steps[parent or name].setdefault(number - 1, []).append(step)

        def change(rows: dict[int, list[Any]], index: int) -> Any:
            return in_turn(rows.get(index, ()))

        return {name: View((table.source or table).length, partial(change, rows)) for name, rows in steps.items()}

    def _rows_of(self, row: TableRow, present: dict[str, str], with_items: bool = False) -> list[TableRow]:
        # An unrolled list would be repeated in each of its rows.
        rows = [{column: cell for column, cell in row.items() if not (self.unrolled and column in present)}]
        for column, name in present.items():
            if not is_empty(cell := spelled(row.get(column))):
                parts = self._flatten(name, cell, with_items) if _is_object(cell) or _is_list_of_objects(cell) else None
                rows = [cells | part for cells in rows for part in parts or [{f"{name}.other": cell}]]
        return rows

    def _flatten(self, name: str, cell: Any, with_items: bool) -> list[TableRow]:
        """Returns the cells of one row, or of several if a list is unrolled. `with_items` adds each list's index."""
        if name in self.unrolled and _is_list_of_objects(cell):
            items = enumerate(self._flatten(name, item, with_items) for item in plain(cell))
            return [row | {f"{name}[]": index} if with_items else row for index, rows in items for row in rows]
        if not _is_object(cell) or name in self.whole or name.count(".") > MAX_DEPTH:
            return [{} if is_empty(cell) else {name if name not in self.fields else f"{name}.other": cell}]
        rows: list[TableRow] = [{}]
        for key, value in cell.items():
            parts = self._flatten(f"{name}.{column_name(key)}", value, with_items)
            rows = [row | part for row in rows for part in parts]
        return rows

    def describe(self, table: Table, shaped: Table) -> str:
        each = f", with a row for each item of {self.unrolled[-1]!r}" if self.unrolled else ""
        example = next(iter(self.fields.values()))[0]
        return f"read the fields of {listed(self.fields)} as columns, such as {example!r}{each}"

    def filling(self, column: str, is_plain_text: bool) -> Filling | None:
        parent = next((name for name, fields in self.fields.items() if column in fields), None)
        if parent is None or self.unrolled:
            return None
        return parent, partial(self._with_field, parent, column[len(parent) + 1 :], items={})

    def _with_field(self, name: str, path: str, value: Any, cell: Any, items: Mapping[str, Any]) -> Any:
        """Returns a copy of the cell called `name`, with `value` at the dotted `path` within it."""
        if not path:
            return value
        if name in self.unrolled and (is_empty(cell := spelled(cell)) or _is_list_of_objects(cell)):
            copy = list(plain(cell) or [{}])
            index = items.get(f"{name}[]", 0)
            copy[index] = self._with_field(name, path, value, copy[index] or {}, items)
            return copy
        if not (is_empty(cell) or _is_object(cell := spelled(cell))):
            fault = f"{name!r} holds something other than an object, so it has no place for {path!r}."
            raise OutputError(fault, "Empty it.")
        fields = {} if is_empty(cell) else dict(cell)
        key, _, rest = (path, "", "") if path in fields else path.partition(".")
        own = key_of(fields, key)
        return fields | {own: self._with_field(f"{name}.{key}", rest, value, fields.get(own), items)}


def _leads_to(name: str, wanted: Wanted) -> bool:
    return any(fold(target).startswith(f"{fold(name)}.") for target in wanted.targets)


def _is_object(cell: Any) -> bool:
    """Hugging Face Datasets hold a picture or a sound as an object too."""
    if not isinstance(cell, Mapping):
        return False
    return not (cell and cell.keys() <= {"bytes", "path"}) and not {"array", "sampling_rate"} <= cell.keys()


def _is_list_of_objects(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and bool(cell) and _is_object(cell[0])

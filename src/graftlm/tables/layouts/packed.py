"""Lists of key=value that are packed into one cell. Each key becomes a column."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Self

from graftlm.core.cells import is_empty
from graftlm.tables.layouts.base import Layout, Wanted, field_name, filled_cells, listed
from graftlm.tables.table import PlacedRow, Table, fold, most
from graftlm.tables.values.texts import decode_entities

MAX_KEYS, MAX_VALUE_CHARACTERS = 200, 500
_KEY = r"[^\W\d][\w-]{0,40}(?: [\w-]{1,20}){0,2}"
_START = re.compile(rf"\s*{_KEY} ?=(?!=)")
# A value may hold a separator itself, so one counts only before the next key, and outside quotes.
_PAIR = re.compile(
    rf'\s*({_KEY}) ?=(?!=) ?(?:"((?:[^"]|"")*)"|(.*?))(?:\s*[,;|&\n]\s*(?={_KEY} ?=)|[,;|\s]*\Z)', re.DOTALL
)


def unpack(cell: Any) -> dict[str, list[str]] | None:
    """Returns each key's values, which bars set apart, or None if the cell is no such list."""
    if not isinstance(cell, str) or len(cell) > MAX_KEYS * MAX_VALUE_CHARACTERS or not _START.match(cell):
        return None
    pairs = dict[str, list[str]]()
    cell = decode_entities(cell)
    for key, quoted, bare in _PAIR.findall(cell):
        values = quoted.replace('""', '"') or bare
        parts = values.split('"|"' if values.startswith('"') and values.endswith('"') else "|")
        pairs.setdefault(key, []).extend(part.strip('"') if values.startswith('"') else part.strip() for part in parts)
    return {key: list(dict.fromkeys(filter(None, values))) for key, values in pairs.items()}


def pairs_of(cell: Any) -> dict[str, list[str]]:
    """In a column of such lists, any other cell is the value of the key "other"."""
    return unpack(cell) or {"other": [str(cell)]}


def pack(pairs: dict[str, list[str]]) -> str:
    """Is the reverse of `unpack`."""
    texts = {key: "|".join(values) for key, values in pairs.items()}
    return ",".join(
        f"{key}=" + ('"' + text.replace('"', '""') + '"' if "=" in text else text) for key, text in texts.items()
    )


class Packed(Layout):
    keys: dict[str, dict[str, str]]  # By column: the new column of each key that training saw.

    @classmethod
    def recognise(cls, table: Table, wanted: Wanted) -> Self | None:
        keys = dict[str, dict[str, str]]()
        taken = list(table.columns)
        for column in table.columns if wanted.trains else ():
            if wanted.is_target(column) or wanted.is_named(column) or column in table.set_aside:
                continue
            cells = filled_cells(table, column)
            if any(map(unpack, cells[:20])) and _are_records(list(map(unpack, cells))):
                found = list(dict.fromkeys(key for row in table.rows for key in unpack(row.get(column)) or ()))
                named = wanted.fields_of(column)
                keys[column] = {}
                for key in sorted({fold(key): key for key in reversed(found)}.values(), key=found.index):
                    keys[column][key] = field_name(column, key, [*taken, *named])
                    taken.append(keys[column][key])
        return cls(keys=keys) if keys else None

    def applies_to(self, table: Table) -> bool:
        return bool(table.present(self.keys))

    def rows(self, table: Table, shaped: Table) -> Iterator[PlacedRow]:
        present = table.present(self.keys)
        shaped.add_columns(new for name in present.values() for new in self.keys[name].values())
        shaped.set_aside |= dict.fromkeys(present, "its keys are columns of their own")
        known = {(name, fold(key)): new for name, keys in self.keys.items() for key, new in keys.items()}
        for number, line, row in table.placed_rows():
            cells = dict(row)
            for column, name in present.items():
                if not is_empty(cell := row.get(column)):
                    values = defaultdict[str, list[str]](list)
                    for key, some in pairs_of(cell).items():
                        values[known.get((name, fold(key)), f"{name}.{key}")] += some
                    cells |= {new: "; ".join(some) for new, some in values.items() if some}
            yield number, line, cells

    def describe(self, table: Table, shaped: Table) -> str:
        return "; ".join(f"unpacked {column!r} into {listed(keys.values())}" for column, keys in self.keys.items())


def _are_records(cells: list[dict[str, list[str]] | None]) -> bool:
    """Equations and code have equals signs too. Records have keys of a few letters that recur, and short values."""
    records = [pairs for pairs in cells if pairs]
    keys = [key for pairs in records for key in pairs]
    distinct = set(map(fold, keys))
    if len(records) < 0.9 * len(cells) or not 2 <= len(distinct) <= min(MAX_KEYS, len(keys) / 2):
        return False
    values = [value for pairs in records for values in pairs.values() for value in values]
    are_values = sum(len(value) <= MAX_VALUE_CHARACTERS and not re.search(r"[=\n]|\?\Z", value) for value in values)
    return are_values >= 0.75 * len(values) and most(len(key) > 1 for key in keys)

"""Writes a table as the user's own JSON with some values set, or as new JSON."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from graftlm.tables.io.formats.base import OutputRow, OutputTable
from graftlm.tables.io.splicing import Splice, write_spliced
from graftlm.tables.io.table_file import Text
from graftlm.tables.table import TableRow, key_of
from graftlm.tables.values.plain import as_json

SetCell = Callable[[int, str, Any], None]  # It takes a row's index, a column and the new cell.
_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[\s,:]*")


class Value(NamedTuple):
    """A value of the file that is a row, or that holds all rows."""

    line: int
    value: Any
    start: int  # Its offset in the file's text.
    typed: str


@dataclass
class JsonFile:
    """How the file was read."""

    text: Text
    values: Callable[[], Iterator[Value]]
    is_lines: bool = False
    # If one value holds all rows: from that value to a function that changes it.
    setter: Callable[[Any], SetCell] | None = None


def write(output: OutputTable, file: IO[bytes], as_lines: bool = False) -> None:
    if isinstance(layout := output.table.layout, JsonFile) and (output.in_place or layout.is_lines == as_lines):
        edits = (splice for each in _changed_values(output, layout) for splice in _differences(each, 0, each.value))
        write_spliced(layout.text, (e._replace(text=_escaped(e.text, layout.text.codec)) for e in edits), file)
        return
    before, between, after = ("", "\n", "\n") if as_lines else ("[\n  ", ",\n  ", "\n]\n")
    for index, row in enumerate(output):
        fields = ", ".join(f"{as_json(column)}: {row.convert(column, as_json)}" for column in row.cells)
        file.write(_escaped(f"{between if index else before}{{{fields}}}", "utf-8").encode())
    file.write(after.encode())


def _changed_values(output: OutputTable, layout: JsonFile) -> Iterator[Value]:
    """Yields the values that change, each with its text as it still is."""

    def new_cells(row: OutputRow) -> TableRow:
        columns = [column for column in output.new_columns if column in row.new or column in output.added]
        return {column: row.cells[column] for column in columns if row.convert(column, as_json)}

    if layout.setter:
        set_cell = layout.setter((whole := next(layout.values())).value)
        for index, row in enumerate(output):
            for column, cell in new_cells(row).items():
                set_cell(index, column, cell)
        yield whole
        return
    rows = iter(output)
    for each in layout.values():
        row = next(row for row in rows if row.line == each.line)  # A blank line has no value.
        if (cells := new_cells(row)) and isinstance(each.value, dict):
            yield each._replace(value=each.value | {key_of(each.value, name): cell for name, cell in cells.items()})
        elif cells:  # It is a list, whose cells the user has named.
            yield each._replace(value=[row.cells[column] for column in output.columns])


def _differences(within: Value, at: int, new: Any) -> Iterator[Splice]:
    """Yields the least changes that turn the value at `at` in the typed text into `new`."""
    typed, offset = within.typed, within.start
    old, end = _DECODER.raw_decode(typed, at)
    if old is new or (type(old) is bool) == (type(new) is bool) and old == new:  # noqa: RUF021
        return
    is_object = isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys()
    if not (old and (is_object or (isinstance(old, list) and isinstance(new, list) and len(old) <= len(new)))):
        yield Splice(offset + at, offset + end, as_json(new))
        return
    end, colon = at + 1, ""
    for key in old if is_object else range(len(old)):
        start = end + len(comma := _gap(typed, end))
        if is_object:
            start = _DECODER.raw_decode(typed, start)[1]
            start += len(colon := _gap(typed, start))
        yield from _differences(within, start, new[key])
        end = _DECODER.raw_decode(typed, start)[1]
    # What is added is spaced as the last member is.
    if "," not in comma:
        comma = "," + (comma or ("" if colon == ":" else " "))
    keys = [key for key in new if key not in old] if is_object else range(len(old), len(new))
    if more := "".join(f"{comma}{as_json(key) + colon if is_object else ''}{as_json(new[key])}" for key in keys):
        yield Splice(offset + end, offset + end, more)


def _gap(typed: str, at: int) -> str:
    return found[0] if (found := _GAP.match(typed, at)) else ""


def _escaped(text: str, codec: str) -> str:
    """Escapes half of a surrogate pair, and in a code page all that is not ASCII."""
    pattern = "[\ud800-\udfff]+" if codec.startswith("utf") else r"[^\0-\x7f]+"
    return re.sub(pattern, lambda found: json.dumps(found[0])[1:-1], text)

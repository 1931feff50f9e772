"""JSON and JSON Lines. Numbers keep their digits, and a file that is filled keeps all its other bytes."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice, zip_longest
from typing import IO, Any, NamedTuple

from graftlm.core.cells import MAX_DEPTH, too_deep
from graftlm.core.errors import DataError, first_line
from graftlm.core.messages import shorten
from graftlm.tables.io.formats.base import Format, OutputRow, OutputTable, register
from graftlm.tables.io.formats.coco import coco_rows, is_coco, set_coco_cell
from graftlm.tables.io.splicing import Splice, write_spliced
from graftlm.tables.io.splits import choose_split, other_splits, split_of
from graftlm.tables.io.table_file import ReadRequest, TableFile, Text
from graftlm.tables.table import NumberedRow, Table, TableRow, check_distinct, fold, key_of
from graftlm.tables.values.plain import as_json, typed_float

LINES_SUFFIXES = (".jsonl", ".ndjson")
_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.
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


def sniff(source: TableFile) -> bool:
    """A CSV header may start with a bracket, so it takes more to overrule a suffix than to confirm one."""
    head = source.text.head
    if source.suffix in (".json", *LINES_SUFFIXES):
        return bool(re.match(r"\s*[\[{]", head)) or not re.match(r'\s*[^"/#\n]*[,;\t|]|\s*"[^"\n]*"[,;\t|]', head)
    return bool(re.match(r'\s*(\[\s*)?\{\s*["}]', head))


def read(source: TableFile, table: Table) -> Iterator[NumberedRow]:
    def in_list() -> Iterator[Value] | None:
        scanner = _Scanner(source)
        has_lists_as_rows = source.suffix in LINES_SUFFIXES and source.reading.header
        return scanner.array() if not has_lists_as_rows and scanner.take("[") else None

    table.layout = JsonFile(source.text, lambda: in_list() or _Scanner(source).values())
    if items := in_list():
        yield from ((item.line, item.value) for item in items)
        return
    values = _Scanner(source).values()
    first = list(islice(values, 2))
    is_one_value = len(first) == 1 and source.suffix not in LINES_SUFFIXES
    table.layout.is_lines = not is_one_value
    if is_one_value and (found := _unwrap(first[0].value, table, source.request)):
        table.layout.setter = lambda whole: (_unwrap(whole, Table(table.name), source.request) or found)[1]
        yield from ((0, row) for row in found[0])
        return

    @cache
    def each_line_is_a_row() -> bool:
        filled = (number for number, line in enumerate(source.text.lines(), 1) if line.strip())
        starts = (value.line for value in _Scanner(source).values())
        return all(line == start for line, start in zip_longest(filled, starts))

    # Where each line is a row, a blank line between rows is one too, so that results line up with the file.
    previous = 0
    for line, value, _, _ in chain(first, values):
        if 0 < previous < line - 1 and each_line_is_a_row():
            yield from ((blank, {}) for blank in range(previous + 1, line))
        yield line, value
        previous = line


def _unwrap(value: Any, table: Table, request: ReadRequest) -> tuple[list[Any], SetCell] | None:
    """Returns the rows in a file that is one object, and a function that sets a cell in that object.

    It is None if the object is itself a row.
    """
    if not isinstance(value, dict) or not value:
        return None
    parts = list(value.values())
    lists = {key: part for key, part in value.items() if isinstance(part, list) and part and isinstance(part[0], dict)}
    if is_coco(lists):
        return coco_rows(lists, table), partial(set_coco_cell, lists, {})
    if lists:
        rows = value[key := _choose_list(lists, table, request)]
        layout = f"the list under {key!r} as the rows"
        set_cell = partial(_set_in_rows, rows)
    elif len(inner := [key for key, part in value.items() if _holds_rows(part, request)]) == 1 and not _are_rows(parts):
        table.add_note(f"read what is under {inner[0]!r}.")
        return _unwrap(value[inner[0]], table, request)
    elif {"columns", "data"} <= value.keys() <= {"columns", "data", "index"} and _is_split(value):
        check_distinct([str(column) for column in value["columns"]], table.name)
        rows = [dict(zip(value["columns"], cells, strict=True)) for cells in value["data"]]
        layout = "'data' as the rows"
        set_cell = partial(_set_in_split, value)
    elif all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        rows = [dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True)]
        layout = "each key as a column"
        set_cell = partial(_set_in_columns, value, range(len(rows)))
    elif all(isinstance(part, dict) for part in parts):
        labels = list(dict.fromkeys(label for part in parts for label in part))
        if all(label.isdecimal() for label in labels):  # This is how pandas writes by default.
            rows = [{column: part[label] for column, part in value.items() if label in part} for label in labels]
            layout = "each key as a column"
            set_cell = partial(_set_in_columns, value, labels)
        else:
            taken = {fold(label) for label in labels}
            column = "row id"
            while column in taken:
                column = f"outer {column}"
            rows = [{column: key} | part for key, part in value.items()]
            set_cell = partial(_set_in_rows, parts)
            layout = f"each key's object as a row, with the key in the column {column!r}"
    else:
        return None
    table.add_note(f"read {layout}.")
    return rows, set_cell


def _set_in_rows(rows: list[Any], index: int, column: str, cell: Any) -> None:
    rows[index][key_of(rows[index], column)] = cell


def _set_in_columns(columns: dict[str, Any], labels: Sequence[Any], index: int, column: str, cell: Any) -> None:
    if (key := key_of(columns, column)) not in columns:
        columns[key] = [None] * len(labels) if isinstance(labels, range) else {}
    columns[key][labels[index]] = cell


def _set_in_split(value: dict[str, Any], index: int, column: str, cell: Any) -> None:
    if (key := key_of(value["columns"], column)) not in value["columns"]:
        value["columns"].append(key)
    position = value["columns"].index(key)
    value["data"][index][position : position + 1] = [cell]


def _choose_list(lists: dict[str, list[Any]], table: Table, request: ReadRequest) -> str:
    if len(lists) == 1:
        return next(iter(lists))
    if request.reading.split or all(map(split_of, lists)):
        chosen = choose_split(table.name, lists, request)
        table.splits = other_splits(chosen, lists)
        return chosen
    if len(fitting := [key for key, rows in lists.items() if _has_expected(rows[0], request)]) != 1:
        raise DataError(f"{table.name} holds several lists of rows ({', '.join(lists)}).", "Name one with --split.")
    return fitting[0]


def _has_expected(row: dict[str, Any], request: ReadRequest) -> bool:
    return any(fold(key) in (fold(name), fold(name.split(".")[0])) for key in row for name in request.expect)


def _holds_rows(value: Any, request: ReadRequest) -> bool:
    """Whether a list of rows with an expected column lies within nested objects, as in many answers of web APIs."""

    def are_wanted(part: Any) -> bool:
        return isinstance(part, list) and bool(part) and isinstance(part[0], dict) and _has_expected(part[0], request)

    return isinstance(value, dict) and any(are_wanted(part) or _holds_rows(part, request) for part in value.values())


def _are_rows(parts: list[Any]) -> bool:
    return len(parts) > 1 and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts)


def _is_split(value: dict[str, Any]) -> bool:
    columns = value["columns"]
    data = value["data"]
    if not (isinstance(columns, list) and isinstance(data, list) and all(isinstance(c, str | int) for c in columns)):
        return False
    return all(isinstance(cells, list) and len(cells) == len(columns) for cells in data)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in result if keys.count(key) > 1)!r} appears twice")
    return result


class _Scanner:
    """Decodes one value at a time, which json.load cannot. `text` holds the lines of the current value."""

    def __init__(self, source: TableFile) -> None:
        self.name = source.name
        self.lines = source.text.lines()
        self.text, self.position, self.line, self.dropped = "", 0, 1, 0
        self.decoder = json.JSONDecoder(parse_float=typed_float, object_pairs_hook=_object)

    def values(self) -> Iterator[Value]:
        while not self._at_end():
            yield self._value()

    def array(self) -> Iterator[Value]:
        while not self.take("]"):
            if self._at_end():
                raise self._error("the list of rows has no closing ']'.", "The file may be cut short: export it again.")
            yield self._value()
        if not self._at_end():
            raise self._error("more follows the list.", 'Write each row as an object: {"column": "value"}.')

    def take(self, character: str) -> bool:
        found = not self._at_end() and self.text[self.position] == character
        self.position += found
        return found

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _at_end(self) -> bool:
        """Skips white space, and returns whether nothing follows it."""
        while space := _SPACE.match(self.text, self.position):
            self._move_to(space.end())
            if self.position < len(self.text) or not self._read_more(1):
                break
        return self.position == len(self.text)

    def _read_more(self, lines: int) -> bool:
        if more := "".join(islice(self.lines, lines)):
            finished = self.text.rfind("\n", 0, self.position) + 1
            self.text = self.text[finished:] + more
            self.position -= finished
            self.dropped += finished
        return bool(more)

    def _value(self) -> Value:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                # The value may go on in the next lines. Doubling them keeps the time linear for a very long one.
                if error.pos == len(self.text) and self._read_more(16 + self.text.count("\n", self.position)):
                    continue
                line = self.line + self.text.count("\n", self.position, error.pos)
                near = shorten(self.text[max(self.position, error.pos - 30) : error.pos + 30])
                problem = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}, near {near!r}"
                raise self._error(f"not valid JSON ({problem}).", "Mend it there, or export the file again.") from error
            except (ValueError, RecursionError) as error:
                raise self._error(f"{first_line(error)}.", "Mend the row that starts here.") from error
        if sum(self.text.count(mark, self.position, end) for mark in "[{") > MAX_DEPTH and too_deep(value):
            raise self._error(f"lists and objects are nested more than {MAX_DEPTH} deep.", "Flatten them.")
        found = Value(self.line, value, self.dropped + self.position, self.text[self.position : end])
        self._move_to(end)
        self.take(",")
        return found

    def _error(self, fault: str, fix: str) -> DataError:
        return DataError(f"{self.name}, line {self.line}: {fault}", fix)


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
    typed = within.typed
    offset = within.start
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


register(Format("JSON", (".json",), read, write, sniff))
register(Format("JSON Lines", LINES_SUFFIXES, read, partial(write, as_lines=True), sniff))

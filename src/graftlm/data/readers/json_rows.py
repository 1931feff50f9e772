"""Reads JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graftlm.core.cells import MAX_DEPTH, too_deep
from graftlm.core.console import shorten
from graftlm.core.errors import GraftError, first_line
from graftlm.data.readers.grid import check_distinct
from graftlm.data.readers.objects import fill_from_mappings
from graftlm.data.table import Table, fold

_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks


class TypedFloat(float):
    """A number that prints as the file spelled it, where a float would print other digits (59.90, 1e400)."""

    text: str

    def __new__(cls, text: str) -> "TypedFloat":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __repr__(self) -> str:
        return self.text


@dataclass
class WrappedTable(Table):
    """Rows that were a list under `key` of a larger JSON object."""

    wrapper: dict[str, Any] | None = None
    key: str = ""


def read_json(text: str, name: str, one_per_line: bool, first_line_number: int = 1) -> Table:
    scanner = _Scanner(text, name, first_line_number)
    table = Table(name, [], [])
    if scanner.take("["):
        items = list(scanner.array())
        if not scanner.at_end():
            raise scanner.error('more follows the list. Write each row as an object: {"column": "value"}')
    else:
        items = list(scanner.values())
        if len(items) == 1 and not one_per_line and (unwrapped := _unwrap(items[0][1], name)):
            return unwrapped
        items = _with_blank_lines(items, text)
    table.lines = [line for line, _ in items]
    fill_from_mappings(table, [row for _, row in items])
    return table


def _with_blank_lines(items: list[tuple[int, Any]], text: str) -> list[tuple[int, Any]]:
    """Where each line is a row, a blank line between rows is one too, so that results line up with the file."""
    by_line = dict(items)
    if not len(items) == len(by_line) == sum(bool(line.strip()) for line in text.split("\n")):
        return items
    return [(line, by_line.get(line, {})) for line in range(items[0][0], items[-1][0] + 1)]


def _unwrap(value: Any, name: str) -> Table | None:
    """The table in a file that is one object, unless that object is itself a row."""
    if not isinstance(value, dict) or not value:
        return None
    parts = list(value.values())
    lists = [key for key, part in value.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
    table = Table(name, [], [])
    if len(lists) > 1:
        raise GraftError(f"{name} holds several lists of rows ({', '.join(lists)}). Save the one to read as a file.")
    if lists:
        table = WrappedTable(name, [], [], wrapper=value, key=lists[0])
        rows, layout = value[lists[0]], f"the list under {lists[0]!r} as the rows"
    elif {"columns", "data"} <= value.keys() <= {"columns", "data", "index"} and _is_split(value):
        check_distinct([str(column) for column in value["columns"]], name)
        rows = [dict(zip(value["columns"], cells, strict=True)) for cells in value["data"]]
        layout = "'data' as the rows"
    elif all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        rows = [dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True)]
        layout = "each key as a column"
    elif all(isinstance(part, dict) for part in parts):
        labels = dict.fromkeys(label for part in parts for label in part)
        if all(label.isdecimal() for label in labels):  # as pandas writes by default
            rows = [{column: part[label] for column, part in value.items() if label in part} for label in labels]
            layout = "each key as a column"
        else:
            taken = {fold(label) for label in labels}
            column = "row id"
            while column in taken:
                column = f"outer {column}"
            rows = [{column: key} | part for key, part in value.items()]
            layout = f"each key's object as a row, with the key in the column {column!r}"
    else:
        return None
    table.notes.append(f"{name}: read {layout}.")
    fill_from_mappings(table, rows)
    return table


def _is_split(value: dict[str, Any]) -> bool:
    columns, data = value["columns"], value["data"]
    if not (isinstance(columns, list) and isinstance(data, list) and all(isinstance(c, str | int) for c in columns)):
        return False
    return all(isinstance(cells, list) and len(cells) == len(columns) for cells in data)


def _float(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else TypedFloat(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in result if keys.count(key) > 1)!r} appears twice")
    return result


class _Scanner:
    """Decodes one value at a time, which json.loads cannot, to know each row's line."""

    def __init__(self, text: str, name: str, line: int) -> None:
        self.text, self.name, self.lines_before = text, name, line - 1
        self.position = self.counted = 0
        self.line = line
        self.decoder = json.JSONDecoder(parse_float=_float, object_pairs_hook=_object)

    def at_end(self) -> bool:
        space = _SPACE.match(self.text, self.position)
        assert space
        self.position = space.end()
        self.line += self.text.count("\n", self.counted, self.position)
        self.counted = self.position
        return self.position == len(self.text)

    def take(self, character: str) -> bool:
        found = not self.at_end() and self.text[self.position] == character
        self.position += found
        return found

    def error(self, problem: str) -> GraftError:
        return GraftError(f"{self.name}, line {self.line}: {problem}.")

    def value(self) -> tuple[int, Any]:
        start = self.position
        try:
            value, self.position = self.decoder.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            near = shorten(self.text[max(self.position, error.pos - 30) : error.pos + 30])
            raise self.error(
                f"not valid JSON ({error.msg.removesuffix(' at')} at line {self.lines_before + error.lineno}, "
                f"column {error.colno}, near {near!r}). Mend it there, or export the file again"
            ) from error
        except (ValueError, RecursionError) as error:
            raise self.error(f"{first_line(error)}. Mend the row that starts here") from error
        if sum(self.text.count(mark, start, self.position) for mark in "[{") > MAX_DEPTH and too_deep(value):
            raise self.error(f"lists and objects are nested more than {MAX_DEPTH} deep. Flatten them")
        return self.line, value

    def values(self) -> Iterator[tuple[int, Any]]:
        while not self.at_end():
            yield self.value()
            self.take(",")

    def array(self) -> Iterator[tuple[int, Any]]:
        while not self.take("]"):
            if self.at_end():
                raise self.error("the list of rows has no closing ']'. The file may be cut short: export it again")
            yield self.value()
            self.take(",")

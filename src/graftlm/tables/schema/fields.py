"""The targets of a model: what each holds, and the way from a cell to its text and back."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, get_args

from graftlm.config.base import Settings
from graftlm.core.cells import MAX_DEPTH, Formatted, check_length, is_empty, is_number, listed_texts, to_text, too_deep
from graftlm.tables.table import Table, match_column
from graftlm.tables.values.numbers import Ambiguous, canonical_numbers, readings_of, split_unit
from graftlm.tables.values.plain import plain
from graftlm.tables.values.texts import references, strip_html

Kind = Literal["text", "label", "number", "list", "object"]
KINDS: tuple[str, ...] = get_args(Kind)
MAX_DIGITS = 30


class Field(Settings):
    name: str
    kind: Kind = "text"
    blank: Literal["empty", "unknown"] = "unknown"  # What a blank cell means. Only "empty" is ever written.
    breaks: int = 1  # The number of line breaks that end it.
    values: list[str] = []  # A label's.
    is_typed: bool = False  # Whether the labels are numbers, or true and false, and not text.
    digits: tuple[int, int] = (15, 0)  # The most that a number has before and after its point.
    is_signed: bool = False
    unit: tuple[str, str] = ("", "")  # What stands before and after a number in its cell.
    decimal_mark: str | None = None
    number_format: str = ""  # That of its sheet, if the cells were numbers that only showed a unit.
    shape: dict[str, Any] = {}  # The JSON Schema of a list or an object.

    @property
    def number_pattern(self) -> str:
        whole, fraction = self.digits
        sign = "-?" if self.is_signed else ""
        decimals = rf"(\.[0-9]{{1,{fraction}}})?" if fraction else ""
        return f"{sign}(0|[1-9][0-9]{{0,{whole - 1}}}){decimals}"

    def value(self, text: str) -> Any:
        """Returns a whole text as it is in `Result.fields`."""
        is_text = self.kind == "text" or (self.kind == "label" and not (self.is_typed and text in self.values))
        return None if not text else text if is_text else json.loads(text)

    def cell(self, text: str) -> Any:
        """Returns a whole text as it goes into a table, in which a number keeps its column's unit and mark."""
        if self.kind != "number" or not text:
            return self.value(text)
        digits = text.lstrip("-").replace(".", self.decimal_mark or ".")
        shown = ("-" if text.startswith("-") else "") + f"{self.unit[0]}{digits}{self.unit[1]}"
        if any(self.unit) and not self.number_format:
            return Formatted(shown, shown)
        value = float(Decimal(text) / 100) if "%" in self.number_format else self.value(text)
        return Formatted(shown, value, self.number_format)

    def texts(self, table: Table, column: str, strip: bool) -> list[list[str] | ValueError]:
        """Returns each row's texts, or what is wrong with its cell. Only a text cell can hold several references."""
        cells = canonical_numbers(table, column, self.decimal_mark) if self.kind == "number" else table.cells(column)
        found: list[list[str] | ValueError] = []
        for cell in cells:
            try:
                found.append([text for text in self._texts(cell, strip) if text])
            except ValueError as error:
                found.append(error)
        return found

    def _texts(self, cell: Any, strip: bool) -> list[str]:
        if is_empty(cell) and not (self.kind == "list" and isinstance(cell, list | tuple)):
            return []
        if self.kind == "number":
            return [_number_text(cell)]
        if self.kind in ("list", "object"):
            if not isinstance(value := structured(cell), list if self.kind == "list" else dict):
                raise ValueError(f"it is no {self.kind}. Write it as JSON, or train with --target {self.name}:text")
            return [check_length(json.dumps(_in_order(value, self.shape), ensure_ascii=False, allow_nan=False))]
        texts = references(cell) if self.kind == "text" else [" ".join(check_length(to_text(cell)).split())]
        return [strip_html(text).strip() for text in texts] if strip else texts


def split_target(word: str) -> tuple[str, str | None]:
    """Parses COL or COL:KIND."""
    name, _, kind = word.rpartition(":")
    return (name, kind) if name and kind in KINDS else (word, None)


def structured(cell: Any) -> Any:
    """Returns the list or the object that a cell holds or spells, in JSON's types, or else None."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell) if cell.lstrip().startswith(("[", "{")) else cell
        cell = listed_texts(cell) if isinstance(cell, str) else cell
    if not isinstance(cell := plain(cell), list | tuple | dict):
        return None
    if too_deep(cell):
        raise ValueError(f"its lists and objects are nested more than {MAX_DEPTH} deep. Flatten them")
    return json.loads(to_text(cell), parse_constant=lambda _: None)


def _in_order(value: Any, shape: Mapping[str, Any]) -> Any:
    """A grammar writes an object's keys in the order of its schema, so training must see that order too."""
    if isinstance(value, list):
        return [_in_order(item, shape.get("items", {})) for item in value]
    if not isinstance(value, dict):
        return value
    known = shape.get("properties", {})
    return {key: _in_order(value[key], known.get(key, {})) for key in {**known, **value} if key in value}


def _number_text(cell: Any) -> str:
    if isinstance(cell, Ambiguous):
        raise cell
    text = to_text(cell)
    if isinstance(cell, Formatted) and cell.is_number and " to " not in text:  # The digits count as shown: 13% is 13.
        shown = split_unit(text)
        value = float(cell) * (100 if "%" in text else 1)
        readings = readings_of(shown.number if shown else text).values()
        text = min(readings, key=lambda reading: abs(float(reading) - value), default=str(value))
    with suppress(InvalidOperation):
        if is_number(text) and abs((number := Decimal(text)).adjusted()) < MAX_DIGITS:
            return f"{number:f}"
    raise ValueError(f"{text[:40]!r} is no number. Correct it, or give the target another kind, as in COL:text")


def row_values(
    table: Table, fields: Sequence[Field], strip: bool, columns: Sequence[str] = ()
) -> list[dict[str, list[str] | ValueError]]:
    """Returns the texts of each row's targets. They are read from `columns`, if those have other names."""
    names = zip(fields, columns or [field.name for field in fields], strict=True)
    found = {
        f.name: f.texts(table, column, strip) for f, name in names if (column := match_column(name, table.columns))
    }
    return [{name: texts[index] for name, texts in found.items()} for index in range(len(table.rows))]

"""Numbers as people write them: decimal commas, grouped thousands, typographic signs, currencies and units."""

import operator
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import regex

from graftlm.core.cells import Formatted, is_number
from graftlm.tables.table import Table

_PLAIN = str.maketrans("\u2212\u2013－＋０１２３４５６７８９．", "---+0123456789.")
SHAPE_CHARACTERS = 60
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_INNER_ZERO, _ONES = re.compile(r"0(?<=[\d.,]0)"), str.maketrans("23456789", "11111111")
_SPACERS = " \u00a0\u2009\u202f'\u2019"


def _convention(decimal: str, group: str) -> re.Pattern[str]:
    thousands = rf"[1-9]\d{{0,2}}(?P<mark>[{group}{_SPACERS}])\d{{3}}(?:(?P=mark)\d{{3}})*"
    lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if group == "," else ""  # India writes 12,34,567.
    return re.compile(
        rf"(?P<sign>[-+]?)(?P<whole>\d+|{thousands}{lakhs}|(?=[{decimal}]\d))"
        rf"(?:[{decimal}](?P<fraction>\d+))?(?P<exponent>[eE][-+]?\d+)?",
        re.ASCII,
    )


_CONVENTIONS = {".": _convention(decimal=".", group=","), ",": _convention(decimal=",", group=".")}

# Under a decimal point, such a number needs no reading.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.(\d\d?|\d{4,}))?", re.ASCII)
CODE = re.compile(r"0\d+")  # 007 is not the number 7.
_GAP = re.compile(r"(?i)[-–—?]+|#?n[/.]?a\.?|nan|none|null|nil|unknown|missing|tb[acd]|\\N")
_CURRENCY = (
    r"[A-Z]{0,3}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR|Rs\.?|[kK]r\.?|Fr\."
)
_DIGITS = rf"\.?\d(?:[\d.,{_SPACERS}]*\d)?(?:(?<=\.\d+)[eE][-+]\d\d?)?"
_QUANTITY = regex.compile(
    rf"(?P<open>\()?(?P<sign>[-+]?)(?:(?P<before>{_CURRENCY})\s?(?P<sign>[-+]?))?(?P<digits>{_DIGITS})(?:[.,]-)?"
    rf"(?:\s?(?P<after>{_CURRENCY}|[%‰\"″]|°\s?[CF]?|\p{{L}}{{1,10}}(?: oz)?[²³.]?))?"
    r"(?P<per>/\p{L}{1,5}[²³]?)?(?(open)\))"
)


class Quantity(NamedTuple):
    number: str  # As it was typed. Of a range, this is its start.
    unit: str


def is_gap(cell: Any) -> bool:
    """Whether a cell stands for a missing number or date."""
    return isinstance(cell, str) and bool(_GAP.fullmatch(cell.strip()))


def is_word(text: str) -> bool:
    """Whether a cell keeps its column from being one of plain numbers."""
    return not (is_number(text) or readings_of(text)) or bool(CODE.fullmatch(text))


def split_unit(text: str) -> Quantity | None:
    """Reads a price, a percentage, a measure or a range, such as $1,300.50, (5.00), 13%, 2,5 kg or $5 to $9."""
    if len(text) > 60:
        return None
    if len(ends := text.split(" to ")) == 2:
        low, high = map(split_unit, ends)
        return low and high and Quantity(low.number, high.unit)
    match = _QUANTITY.fullmatch(text.strip().translate(_PLAIN))
    if not match or not readings_of(match["digits"]) or re.match(r"0\d", match["digits"]):
        return None
    sign = "-" if match["open"] or "-" in match.captures("sign") else ""
    unit = f"{match['before'] or ''} {match['after'] or ''}{match['per'] or ''}".strip().casefold()
    return Quantity(sign + match["digits"], unit.removesuffix("s") if len(unit) > 2 else unit)


def unit_of(cell: Any) -> str:
    """Returns the currency or unit that a cell shows, if any."""
    quantity = split_unit(cell) if isinstance(cell, str) else None
    return quantity.unit if quantity else ""


def number_of(cell: Any, mark: str = ".") -> float | None:
    """Returns what one cell counts as, for comparing. `mark` decides only if it has two readings."""
    if isinstance(cell, Formatted) and cell.is_number:
        return round(float(cell), 12)
    text = str(cell) if isinstance(cell, str | int | float | Decimal) else ""
    quantity = None if (readings := readings_of(text)) else split_unit(text)
    if not (readings := readings or readings_of(quantity and quantity.number)):
        return None
    number = float(readings.get(mark if isinstance(cell, str) else ".") or next(iter(readings.values())))
    return round(number / (100 if quantity and quantity.unit == "%" else 1), 12)


class Ambiguous(ValueError):
    """Stands in for a number that has two readings."""


def mark_clue(cell: Any) -> str | None:
    """Returns the decimal mark that a cell proves. A number with two readings gives the mark that it holds, and "?"."""
    if not isinstance(cell, str) or isinstance(cell, Formatted) or cell.isdecimal():
        return None
    readings = readings_of(cell) or readings_of(cell := (split_unit(cell) or ("",))[0])
    if len(set(readings.values())) == 2:
        return ",?" if "," in cell else ".?"
    return next(iter(readings)) if len(readings) == 1 else None


def decimal_mark(cells: Sequence[Any]) -> str | None:
    """Returns the decimal mark that the cells prove, if they agree on one."""
    marks = _CONVENTIONS.keys() & _clues(cells)
    return marks.pop() if len(marks) == 1 else None


def _clues(cells: Sequence[Any]) -> set[str | None]:
    return set(map(mark_clue, shapes_of([cell for cell in cells if type(cell) is str])))


def shapes_of(texts: Sequence[str]) -> dict[str, str]:
    """Returns a text for each pattern of digits and other characters. A leading zero counts as another character."""
    joined = "\0".join([text[:SHAPE_CHARACTERS].replace("\0", " ") for text in texts])
    return dict(zip(_INNER_ZERO.sub("1", joined).translate(_ONES).split("\0"), texts, strict=False))


def canonical_numbers(table: Table, column: str, trained: str | None = None) -> list[Any]:
    """Returns the column's cells, with each number written so that float() reads it. Digits stay as typed.

    "1,234" and "1.234" can each be read in two ways. The column's other numbers decide, and failing that the
    decimal mark of the training table, `trained`, and the file's separator. If those don't, the cell becomes
    an `Ambiguous`. A number with a unit stays as it is shown, and a word for a gap becomes an empty cell.
    """
    cells = table.cells(column)
    clues = table.totals[column].marks if column in table.totals else _clues(cells)
    marks = _CONVENTIONS.keys() & clues
    # Semicolons separate cells where the comma is the decimal mark; elsewhere a point is simply a point.
    usual = "," if table.delimiter == ";" else trained or "."
    if not marks and (trained == usual or (not trained and clues <= {None, f"{usual}?"})):
        marks = {usual}
    as_shown = table.recognises("formats")
    for index, cell in enumerate(cells):
        is_typed = isinstance(cell, str) and not isinstance(cell, Formatted)
        if not is_typed or ("," not in marks and _PLAIN_NUMBER.fullmatch(cell)):
            continue
        readings = readings_of(cell)
        if quantity := split_unit(cell) if as_shown and not readings else None:
            readings = readings_of(quantity.number)
        if readings and "," in marks and ("," in cell or "." in cell):
            table.note_column(column, "read with a decimal comma.")
        if len(set(readings.values())) < 2:
            cells[index] = next(iter(readings.values()), cell)
        elif len(marks) == 1:
            cells[index] = readings[min(marks)]
        elif quantity:  # The LM reads it as shown in any case, and prices have no thousandths.
            cells[index] = min(readings.values(), key=len)
        else:
            whole, fraction = sorted(readings.values(), key=len)
            cells[index] = Ambiguous(
                f"{cell!r} may mean {whole} or {fraction}, and the column's other numbers do not tell which. "
                f"Write it as {whole} or as {fraction}0, or train with --kind COL:label to keep it as typed"
            )
        if quantity:
            cells[index] = Formatted(cell.strip(), float(cells[index]) / (100 if quantity.unit == "%" else 1))
    return without_gaps(table, column, cells)


def without_gaps(table: Table, column: str, cells: list[Any]) -> list[Any]:
    """Empties the cells of a column of numbers or dates that say that they have none."""
    for index, cell in enumerate(cells) if table.recognises("formats") else ():
        if type(cell) is str and not cell[-1:].isdigit() and is_gap(cell):
            fix = "To have it read as typed, train with the column as a label."
            table.note_column(column, f"{cell.strip()!r} is read as an empty cell. {fix}")
            cells[index] = None
    return cells


def readings_of(cell: Any) -> dict[str, str]:
    """Returns the number that the cell is under each decimal mark that fits it."""
    if not isinstance(cell, str):
        return {}
    text = cell.strip().translate(_PLAIN)
    readings = {}
    for mark, convention in _CONVENTIONS.items():
        if match := convention.fullmatch(text):
            whole = match["whole"] if match["whole"].isdecimal() else re.sub(r"\D", "", match["whole"])
            fraction = f".{match['fraction']}" if match["fraction"] else ""
            readings[mark] = f"{match['sign']}{whole}{fraction}{match['exponent'] or ''}"
    return readings

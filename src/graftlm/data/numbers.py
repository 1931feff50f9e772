"""Numbers as people write them: decimal commas, grouped thousands and typographic signs."""

import re
from collections.abc import Sequence
from typing import Any

from graftlm.data.table import Table

_PLAIN = str.maketrans("\u2212\u2013－＋０１２３４５６７８９．", "---+0123456789.")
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


class Ambiguous(ValueError):
    """Stands in for a number that has two readings."""


def mark_clue(cell: Any) -> str | None:
    """Returns the decimal mark that a cell proves. A number with two readings gives the mark that it holds, and "?"."""
    readings = readings_of(cell)
    if len(set(readings.values())) == 2:
        return ",?" if "," in cell else ".?"
    return next(iter(readings)) if len(readings) == 1 else None


def decimal_mark(cells: Sequence[Any]) -> str | None:
    """Returns the decimal mark that the cells prove, if they agree on one."""
    marks = _CONVENTIONS.keys() & set(map(mark_clue, cells))
    return marks.pop() if len(marks) == 1 else None


def canonical_numbers(table: Table, column: str, trained: str | None = None) -> list[Any]:
    """Returns the column's cells, with each number written so that float() reads it. Digits stay as typed.

    "1,234" and "1.234" can each be read in two ways. The column's other numbers decide, and failing that the
    decimal mark of the training table, `trained`, and the file's separator. If those don't, the cell becomes
    an `Ambiguous`.
    """
    cells = table.cells(column)
    clues = table.totals[column].marks if column in table.totals else set(map(mark_clue, cells))
    marks = _CONVENTIONS.keys() & clues
    # Semicolons separate cells where the comma is the decimal mark; elsewhere a point is simply a point.
    usual = "," if table.delimiter == ";" else trained or "."
    if not marks and (trained == usual or (not trained and clues <= {None, f"{usual}?"})):
        marks = {usual}
    for index, cell in enumerate(cells):
        readings = readings_of(cell)
        if readings and "," in marks and ("," in cell or "." in cell):
            table.note_once(f"{table.name}, column {column!r}: read with a decimal comma.")
        if len(set(readings.values())) < 2:
            cells[index] = next(iter(readings.values()), cell)
        elif len(marks) == 1:
            cells[index] = readings[min(marks)]
        else:
            whole, fraction = sorted(readings.values(), key=len)
            cells[index] = Ambiguous(
                f"{cell!r} may mean {whole} or {fraction}, and the column's other numbers do not tell which. "
                f"Write it as {whole} or as {fraction}0, or train with --kind COL:label to keep it as typed"
            )
    return cells


def readings_of(cell: Any) -> dict[str, str]:
    """Returns the number that the cell is under each decimal mark that fits it."""
    if not isinstance(cell, str):
        return {}
    text = cell.strip().translate(_PLAIN)
    return {mark: number for mark, convention in _CONVENTIONS.items() if (number := _read(text, convention))}


def _read(text: str, convention: re.Pattern[str]) -> str | None:
    if (match := convention.fullmatch(text)) is None:
        return None
    whole = match["whole"] if match["whole"].isdecimal() else re.sub(r"\D", "", match["whole"])
    fraction = f".{match['fraction']}" if match["fraction"] else ""
    return f"{match['sign']}{whole}{fraction}{match['exponent'] or ''}"

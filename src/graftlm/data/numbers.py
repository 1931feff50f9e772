"""Numbers as people write them: decimal commas, grouped thousands and typographic signs."""

import re
from typing import Any

from graftlm.data.table import Table
from graftlm.errors import GraftError

_SIGNS = str.maketrans("\u2212\u2013\uff0d\uff0b", "---+")
_SPACERS = " \u00a0\u2009\u202f'\u2019"


def _convention(decimal: str, group: str) -> re.Pattern[str]:
    thousands = rf"[1-9]\d{{0,2}}(?P<mark>[{group}{_SPACERS}])\d{{3}}(?:(?P=mark)\d{{3}})*"
    lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if group == "," else ""  # 12,34,567 in India
    return re.compile(
        rf"(?P<sign>[-+]?)(?P<whole>\d+|{thousands}{lakhs}|(?=[{decimal}]\d))"
        rf"(?:[{decimal}](?P<fraction>\d+))?(?P<exponent>[eE][-+]?\d+)?"
    )


_POINT = _convention(decimal=".", group=",")
_COMMA = _convention(decimal=",", group=".")


def may_be_number(text: str) -> bool:
    """Whether some convention reads `text` as a number."""
    return any(convention.fullmatch(text.translate(_SIGNS)) for convention in (_POINT, _COMMA))


def canonical_numbers(table: Table, column: str) -> list[Any]:
    """The column's cells, with each number spelled so that float() reads it. Digits stay as typed.

    "1,234" and "1.234" can each be read in two ways. The column's other numbers decide, and failing that the
    file's separator. If neither does, this raises GraftError, so call it only for a column that may be numeric.
    """
    cells = table.cells(column)
    doubtful: dict[int, tuple[str, str]] = {}
    marks = set()  # the decimal marks that some cell proves
    for index, cell in enumerate(cells):
        if not isinstance(cell, str):
            continue
        text = cell.strip().translate(_SIGNS)
        by_point, by_comma = _read(text, _POINT), _read(text, _COMMA)
        if by_point and by_comma and by_point != by_comma:
            doubtful[index] = (by_point, by_comma)
        elif by_point or by_comma:
            cells[index] = by_point or by_comma
            if by_point != by_comma:
                marks.add("." if by_point else ",")
    if not doubtful:
        return cells

    if not marks:
        # Semicolons separate cells where the comma is the decimal mark; elsewhere a point is simply a point.
        usual = "," if table.delimiter == ";" else "."
        if all(usual in cells[index] for index in doubtful):
            marks.add(usual)
    if len(marks) != 1:
        unusual = "." if table.delimiter == ";" else ","
        index = next((index for index in doubtful if unusual in cells[index]), next(iter(doubtful)))
        whole, fraction = sorted(doubtful[index], key=len)
        raise GraftError(
            f"{table.where(index, column)}: {cells[index]!r} may mean {whole} or {fraction}, and the column's other "
            f"numbers do not tell which. Write such numbers as {whole} or as {fraction}0, or keep them as typed "
            f"with --input {column}:label."
        )
    for index, (by_point, by_comma) in doubtful.items():
        cells[index] = by_point if "." in marks else by_comma
    return cells


def _read(text: str, convention: re.Pattern[str]) -> str | None:
    if (match := convention.fullmatch(text)) is None:
        return None
    whole = match["whole"] if match["whole"].isdecimal() else re.sub(r"\D", "", match["whole"])
    fraction = f".{match['fraction']}" if match["fraction"] else ""
    return f"{match['sign']}{whole}{fraction}{match['exponent'] or ''}"

"""Tells a heading line from a row of data, by how its cells differ from the columns below them."""

import re
from collections.abc import Sequence
from typing import Any

from graftlm.core.cells import is_empty, to_text
from graftlm.data.numbers import is_gap

SURE = 2  # This much evidence makes a line a heading by itself. One odd cell never does.
_COLUMNS, _CHARACTERS = 60, 200  # No more of a line, and of a cell, is looked at.
_KEY = re.compile(r"[a-z][a-z\d]*([_.][a-z\d]+|[A-Z][a-z\d]*)+")
_UNIT = re.compile(r"[(\[]?([$€£¥%]|°[CF]|[kmc]?[gml]|lbs?|oz|in|USD|EUR|GBP)[)\]]?")


def evidence(line: Sequence[Any], header: Sequence[Any], rows: Sequence[Sequence[Any]]) -> float:
    """Counts the cells of `line` that name the columns of `rows`. It is 0 if any cell is a value like those below."""
    votes, units = list[float](), list[bool]()
    rows = [row for row in rows if row not in (line, header)]  # Files that were joined repeat their headings.
    for position in range(min(len(line), _COLUMNS)):
        if not (cell := _text(line, position)):
            continue
        column = [text for row in rows if (text := _text(row, position))]
        if is_gap(cell):
            votes.append(-1)
            continue
        if cell in column or not (_UNIT.fullmatch(cell) or re.search(r"[^\W\d]", cell)):
            return 0
        if re.search(r"\d", cell) and _shape(cell) in map(_shape, column):
            return 0
        votes.append(_vote(cell, _text(header, position), column))
        units.append(bool(_UNIT.fullmatch(cell)) and votes[-1] > 0)
    if not (rows and units):
        return 0
    # The first row of a sorted table may be the only one with its labels, so those count for little together.
    total = sum(vote for vote in votes if vote != 0.5) + min(1, votes.count(0.5) / 2)
    return SURE if all(units) else max(0, total)


def _vote(cell: str, name: str, column: list[str]) -> float:
    def stands_out(has_trait: Any) -> bool:
        return bool(has_trait(cell)) and sum(map(bool, map(has_trait, column))) <= len(column) / 10

    if cell == name:  # A name that is merged downwards stands in both lines.
        return SURE
    if stands_out(lambda text: len(text) <= 80 and _words(text) & _words(name)) or stands_out(_KEY.fullmatch):
        return 1
    if not column:
        return 0.5 * (len(cell.split()) < 4)
    lengths = sorted(map(len, column))
    usual = lengths[len(lengths) // 2]
    if usual >= 20 and (len(cell) >= lengths[0] or cell.endswith(tuple(".!?。।"))):
        return -1  # It is as much a text as those below.
    if usual >= 20:
        return len(cell) < usual / 2
    if stands_out(lambda text: not (re.search(r"\d", text) or is_gap(text))):
        return 1
    return 0.5 * (len(set(column)) <= len(column) / 2)


def _text(cells: Sequence[Any], position: int) -> str:
    return "" if position >= len(cells) or is_empty(cells[position]) else to_text(cells[position])[:_CHARACTERS].strip()


def _words(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[^\W\d_][^\W\d_A-Z]{2,}|[A-Z]{2,}", text)}


def _shape(text: str) -> str:
    return re.sub(r"\d+([.,]\d+)*", "0", re.sub(r"[^\W\d_]+", "a", text))

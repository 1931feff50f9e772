"""Tells a heading line from a row of data, by how its cells differ from the columns below them."""

import re
from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import Any, Literal

from graftlm.tables.values.numbers import is_gap
from graftlm.tables.values.plain import text_or_blank

SURE = 3  # This much evidence makes a line a heading by itself. A true row may well have two odd cells.
_COLUMNS, _CHARACTERS = 60, 200  # No more of a line, and of a cell, is looked at.
_KEY = re.compile(r"[a-z][a-z\d]*([_.][a-z\d]+|[A-Z][a-z\d]*)+")
_UNIT = re.compile(r"[(\[]?([$€£¥%]|°[CF]|[kmc]?[gml]|lbs?|oz|in|USD|EUR|GBP)[)\]]?")
# Words by which people name a column, and which a row hardly ever has as a whole cell.
_USUAL_NAME = re.compile(
    r"(?i)((product|item|short|long)[ _]?)?(id|sku|ean|name|title|brand|vendor|category|colou?r|size|material|price"
    r"|image|photo|description|caption|summary|text"
    r"|titel|marke|farbe|größe|preis|beschreibung|nom|titre|marque|couleur|taille|prix|nombre|título|marca|talla"
    r"|precio|descripción|nome|colore|prezzo|descrizione|preço|descrição|naam|kleur|prijs|omschrijving)"
)


def count_usual_names(line: Sequence[Any]) -> int:
    return len(
        {cell for position in range(min(len(line), _COLUMNS)) if _USUAL_NAME.fullmatch(cell := _text(line, position))}
    )


def evidence(line: Sequence[Any], header: Sequence[Any], rows: Sequence[Sequence[Any]]) -> float:
    """Counts the cells of `line` that name the columns of `rows`. It is 0 if any cell is a value like those below."""
    votes = Counter[str]()
    units = list[bool]()
    echoes = list[bool]()
    rows = [row for row in rows if row not in (line, header)]  # Files that were joined repeat their headings.
    for position in range(min(len(line), _COLUMNS)):
        if not (cell := _text(line, position)):
            continue
        column = [text for row in rows if (text := _text(row, position))]
        if is_gap(cell):
            votes["value"] += 1
            continue
        if cell in column or not (_UNIT.fullmatch(cell) or re.search(r"[^\W\d]", cell)):
            return 0
        if re.search(r"\d", cell) and _shape(cell) in map(_shape, column):
            return 0
        votes[vote := _vote(cell, name := _text(header, position), column)] += 1
        echoes.append(_echoes(cell, name, column))
        units.append(bool(_UNIT.fullmatch(cell)) and vote in ("name", "short", "rare"))
    if not (rows and units):
        return 0
    # The first row of a sorted table may be the only one with its labels or as short, so those count little together.
    total = votes["name"] - votes["value"] + min(1, votes["short"]) + min(1, votes["rare"] / 3)
    return inf if all(units) else SURE if all(echoes) and echoes[1:] else max(0, total)


def _echoes(cell: str, name: str, column: list[str]) -> bool:
    """Whether a cell has a word of its column's name, as the column's other cells do not."""
    return cell == name or _stands_out(lambda text: len(text) <= 80 and _words(text) & _words(name), cell, column)


def _stands_out(has_trait: Any, cell: str, column: list[str]) -> bool:
    return bool(has_trait(cell)) and sum(map(bool, map(has_trait, column))) <= len(column) / 10


def _vote(cell: str, name: str, column: list[str]) -> Literal["name", "short", "rare", "value", "none"]:
    # "Product Name" restates `item_name`, whereas "Grand Hotel" is only a hotel.
    is_restated = _echoes(cell, name, column) and (_KEY.fullmatch(name) or _words(cell) <= _words(name))
    if is_restated or _stands_out(_KEY.fullmatch, cell, column):
        return "name"
    if not column:
        return "rare" if len(cell.split()) < 4 else "none"
    lengths = sorted(map(len, column))
    if (usual := lengths[len(lengths) // 2]) >= 20:
        return "value" if len(cell) >= lengths[0] else "short" if len(cell) < usual / 2 else "none"
    if _stands_out(lambda text: not (re.search(r"\d", text) or is_gap(text)), cell, column):
        return "name"
    return "rare" if len(set(column)) <= len(column) / 2 or _echoes(cell, name, column) else "none"


def _text(cells: Sequence[Any], position: int) -> str:
    return text_or_blank(cells[position])[:_CHARACTERS].strip() if position < len(cells) else ""


def _words(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[^\W\d_][^\W\d_A-Z]{2,}|[A-Z]{2,}", text)}


def _shape(text: str) -> str:
    return re.sub(r"\d+([.,]\d+)*", "0", re.sub(r"[^\W\d_]+", "a", text))

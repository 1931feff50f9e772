"""Columns that are better left out: empty ones, copies of the target, ids and links."""

import re
from collections.abc import Callable
from typing import Any

from graftlm.core.cells import is_empty, to_text
from graftlm.data.examples import references
from graftlm.data.markup import strip_html
from graftlm.data.media.download import is_url
from graftlm.data.media.kinds import guess_kind
from graftlm.data.table import Table, Totals

MIN_REPEATED_IDS = 10
MAX_ROWS_PER_ID = 5  # an image's captions, or a product's variants; an id with more rows names a class

_ID_WORDS = "id|uuid|guid|idx|index|row|sku|ean|gtin|upc|asin|isbn|barcode|no\\.?|nr\\.?"
_ID_NAME = re.compile(rf"(?i:(.*[\W_])?({_ID_WORDS})|unnamed: \d+|__index_level_\d+__|#)|.*[a-z]I[dD]")
_HASH = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=.*[a-f])[0-9a-f]{16,}", re.IGNORECASE)

Row = dict[str, Any]


def why_left_out(table: Table, name: str, target: str, alone: bool) -> str | None:
    """`alone` says that no other column could be an input."""
    filled = [row for row in table.rows if not is_empty(row.get(name))]
    if not filled:
        return "it is empty"
    labelled = [row for row in filled if not is_empty(row.get(target))]
    if not labelled and not all(map(is_empty, table.cells(target))):
        return "it is empty in every row that has a target"
    if _mostly(labelled, lambda row: _copies(row[name], row[target])):
        return "it is a copy of the target"
    if alone or not all(isinstance(row[name], str | int | float) for row in filled):
        return None
    try:
        texts = [to_text(row[name]) for row in filled]
    except ValueError:
        return None
    whole = table.totals.get(name) or Totals(len(texts), distinct=len(set(texts)))
    distinct = whole.distinct
    rare = distinct == whole.filled or (distinct >= MIN_REPEATED_IDS and whole.filled <= MAX_ROWS_PER_ID * distinct)
    if distinct < 2 or not rare or any(" " in text for text in texts) or guess_kind(texts[:20], table.folder, name):
        return None
    places = [table.number(index) - 1 for index, row in enumerate(table.rows) if not is_empty(row.get(name))]
    counts = ([str(i + start) for i in own] for own in (range(len(texts)), places) for start in (0, 1))
    if len(texts) >= 5 and texts in counts:
        return "it looks like a row id"
    if _mostly(labelled, lambda row: _quotes(row[target], to_text(row[name]))):
        return None
    if _ID_NAME.fullmatch(name) or all(map(_HASH.fullmatch, texts)):
        return "it looks like a row id"
    return "it holds links, which name no image or recording" if all(map(is_url, texts)) else None


def _mostly(rows: list[Row], test: Callable[[Row], bool]) -> bool:
    sample = rows[:: max(1, len(rows) // 500)]
    return bool(sample) and sum(map(test, sample)) >= 0.9 * len(sample)


def _plain_texts(cell: Any) -> set[str]:
    try:
        return {" ".join(strip_html(text).casefold().split()) for text in references(cell)}
    except ValueError:
        return set()


def _copies(cell: Any, target: Any) -> bool:
    return bool(_plain_texts(cell) & _plain_texts(target))


def _quotes(target: Any, value: str) -> bool:
    """A short value may be in the text by chance."""
    return len(value) >= 5 and any(value.casefold() in text for text in _plain_texts(target))

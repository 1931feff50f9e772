"""Chooses which columns are inputs, and of what kind."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graftlm.config.settings import TrainFlags
from graftlm.core.cells import is_empty, is_number, to_text
from graftlm.core.messages import GraftError, choices, shorten
from graftlm.data.media.files import is_url
from graftlm.data.media.kinds import guess_kind
from graftlm.data.numbers import readings_of
from graftlm.data.table import Table, Totals, match_column
from graftlm.data.targets import references, strip_html

MAX_LABELS = 1000
MAX_LABEL_WORDS = 5
_NOTHING = re.compile(r"\[\]|-|n/?a|nan|none|null", re.IGNORECASE)  # These say nothing of a column's kind.
_CODE = re.compile(r"0\d+")  # 007 is not the number 7.
MIN_REPEATED_IDS = 10
MAX_ROWS_PER_ID = 5  # An image has a few captions, and a product variants. A value with more rows is a class.
_ID_WORDS = "id|uuid|guid|idx|index|row|sku|ean|gtin|upc|asin|isbn|barcode|no\\.?|nr\\.?"
_ID_NAME = re.compile(rf"(?i:(.*[\W_])?({_ID_WORDS})|unnamed: \d+|__index_level_\d+__|#)|.*[a-z]I[dD]")
_HASH = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=.*[a-f])[0-9a-f]{16,}", re.IGNORECASE)


@dataclass(frozen=True)
class Schema:
    target: str
    group: str | None
    inputs: dict[str, tuple[str, str]]  # Each input column, with its kind and the reason for that kind.
    left_out: dict[str, str]  # Each column that is left out, with the reason.


def named_columns(flags: TrainFlags) -> list[str]:
    """Returns the names that the header should have, which tell it from title rows."""
    return [name for name in (flags.target, flags.group, *flags.ignore) if name]


def choose_schema(table: Table, flags: TrainFlags) -> Schema:
    if flags.target is None:
        raise GraftError(f"Name the column to write with --target. {choices('', table.columns)}")
    target = table.find(flags.target)
    group = table.find(flags.group) if flags.group else None
    ignored = {table.find(name) for name in flags.ignore}
    roles = dict.fromkeys(ignored, "ignored") | {group: "the group", target: "the target"}
    if group == target or target in ignored:
        raise GraftError(f"{target!r} is the target, so it cannot also be ignored or be the group.")
    asked = dict(_split_kind(table, word) for word in flags.input)
    stated = dict(_split_kind(table, word) for word in flags.kind)
    if bare := next((name for name, kind in stated.items() if not kind), None):
        raise GraftError(f"--kind {bare} names no kind. Write it as COL:KIND, such as {bare}:label.")
    if clash := next((name for name in asked | stated if name in roles), None):
        raise GraftError(f"{clash!r} is {roles[clash]}, so it cannot also be an input. Name it once.")
    others = [name for name in table.columns if name not in roles]
    left_out = {
        name: reason
        for name in others
        if name not in asked | stated
        and (reason := "--input does not name it" if asked else _why_left_out(table, name, target, len(others) == 1))
    }
    asked = (asked or dict.fromkeys(name for name in others if name not in left_out)) | stated
    if not asked:
        reasons = "".join(f" {name!r} is left out: {reason}." for name, reason in left_out.items())
        raise GraftError(
            f"{table.name} has no input column beside {target!r}.{reasons} Add one, or name it with --input."
        )
    inputs = {name: (kind, "as given") if kind else _infer(table, name) for name, kind in asked.items()}
    return Schema(target, group, inputs, left_out)


def _split_kind(table: Table, word: str) -> tuple[str, str | None]:
    """Parses COL or COL:KIND, where COL may itself hold a colon."""
    name, colon, kind = word.rpartition(":")
    if not colon or match_column(word, table.columns):
        return table.find(word), None
    return table.find(name), kind


def is_word(text: str) -> bool:
    """Whether a cell keeps its column from being one of numbers."""
    return not (is_number(text) or readings_of(text)) or bool(_CODE.fullmatch(text))


def is_short(text: str) -> bool:
    """Whether a cell is short enough for a label."""
    return len(text) <= 60 and len(text.split()) <= MAX_LABEL_WORDS


def _infer(table: Table, name: str) -> tuple[str, str]:
    cells = {index: cell for index, cell in enumerate(table.cells(name)) if not is_empty(cell)}
    values = [cell for cell in cells.values() if not (isinstance(cell, str) and _NOTHING.fullmatch(cell.strip()))]
    if media := guess_kind(values[:: max(1, len(values) // 50)], table.folder, name):
        return media
    texts = [table.convert(to_text, cell, index, name) for index, cell in cells.items()]
    words = [text for text in texts if is_word(text)]
    if texts and not words:
        return "number", "every value is a number"
    aside = f"; {shorten(words[0], 30)!r} is not a number" if 0 < len(words) < len(texts) / 2 else ""
    distinct = set(texts)
    short, filled = all(map(is_short, distinct)), table.totals[name].filled if name in table.totals else len(texts)
    few = len(distinct) <= min(MAX_LABELS, filled / 2) or (len(distinct) <= 10 and not any(" " in t for t in distinct))
    if texts and short and few:
        return "label", f"{len(distinct)} distinct short values{aside}"
    rows = f"{len(texts)} {'sampled ' * bool(table.totals)}rows"
    return "text", f"{len(distinct)} distinct values in {rows}{'' if short else ', some long'}{aside}"


def _why_left_out(table: Table, name: str, target: str, alone: bool) -> str | None:
    """Returns why a column would mislead as an input, if it would. `alone` says that there is no other input."""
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
    counts = ([str(i + start) for i in indices] for indices in (range(len(texts)), places) for start in (0, 1))
    if len(texts) >= 5 and texts in counts:
        return "it looks like a row id"
    if _mostly(labelled, lambda row: _quotes(row[target], to_text(row[name]))):
        return None
    if _ID_NAME.fullmatch(name) or all(map(_HASH.fullmatch, texts)):
        return "it looks like a row id"
    return "it holds links, which name no image or recording" if all(map(is_url, texts)) else None


def _mostly(rows: list[dict[str, Any]], test: Callable[[dict[str, Any]], bool]) -> bool:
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
    """Whether the target states the value. A short one does not count, since it may be there by accident."""
    return len(value) >= 5 and any(value.casefold() in text for text in _plain_texts(target))

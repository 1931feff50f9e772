"""Tells a column's kind from its cells."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from graftlm.core.cells import Formatted, is_number, to_text
from graftlm.core.messages import shorten
from graftlm.media.files import find_file, is_data_uri, is_url
from graftlm.media.kinds import guess_kind
from graftlm.tables.io.media_finder import located_cells
from graftlm.tables.table import Table, most, spread
from graftlm.tables.values.dates import day_comes_first, read_date
from graftlm.tables.values.numbers import CODE, SHAPE_CHARACTERS, is_gap, is_word, shapes_of, split_unit
from graftlm.tables.values.texts import MAX_LABELS, is_short

MAX_SIZES = 40
MAX_STRAY_WORDS = 1000  # With so many more words than numbers at its start, a column is not looked at further.
_NOTHING = re.compile(r"\[\]|-|n/?a|nan|none|null", re.IGNORECASE)  # These say nothing of a column's kind.


class Inferred(NamedTuple):
    kind: str
    reason: str
    doubt: str = ""  # What may be wrong with it, and the flag that overrules it.


def kind_flag(name: str, kind: str) -> str:
    return f"--kind {shell_word(f'{name}:{kind}')}"


def shell_word(word: str) -> str:
    return word if re.fullmatch(r"[\w.:=-]+", word) else f'"{word}"'


def infer_kind(table: Table, name: str) -> Inferred:
    cells = table.filled(name)
    if media := media_kind(table, name, list(cells)):
        return media
    texts = {index: table.convert(to_text, cell, index, name) for index, cell in cells.items()}
    distinct = {text: cells[index] for index, text in texts.items()}
    may_count = name not in table.never_numbers
    if may_count and distinct and _are_numbers(list(distinct)):
        return Inferred("number", "every value is a number")
    if may_count and table.recognises("formats") and (found := _number_or_date(name, distinct)):
        return found
    aside, doubt = _stray_word(table, name, texts, distinct) if may_count else ("", "")
    short = all(map(is_short, distinct))
    filled = table.totals[name].filled if name in table.totals else len(texts)
    few = len(distinct) <= min(MAX_LABELS, filled / 2) or (len(distinct) <= 10 and not any(" " in t for t in distinct))
    if texts and short and few:
        return Inferred("label", f"{len(distinct)} distinct short values{aside}", doubt or _spellings(name, distinct))
    rows = f"{len(texts)} sampled rows" if table.totals else f"{len(texts)} rows"
    return Inferred("text", f"{len(distinct)} distinct values in {rows}{'' if short else ', some long'}{aside}", doubt)


def media_kind(table: Table, name: str, filled: Sequence[int]) -> Inferred | None:
    """`filled` are the indices of the column's cells that are not empty."""

    def says_something(cell: Any) -> bool:
        return not (isinstance(cell, str) and _NOTHING.fullmatch(cell.strip()))

    # A sample will do, unless it holds hardly anything but placeholders.
    telling = [index for index in filled[:: 1 + len(filled) // 500] if says_something(table.rows[index][name])]
    telling = telling if len(telling) >= 50 else [index for index in filled if says_something(table.rows[index][name])]
    values = located_cells(table, name, spread(telling, 50))
    if (found := guess_kind(values, table.folder, name)) is None:
        return None
    if found[0] in ("vector", "series") and table.recognises("columns") and _are_sizes(values):
        return None
    if found[0] == "video" and not _are_at_hand(table, values):
        return None
    return Inferred(*found)


def _are_at_hand(table: Table, cells: Sequence[Any]) -> bool:
    """Many tables link to a video or name one that is not meant to be read, so only those that can be had count."""

    def can_be_had(name: str) -> bool:
        return is_data_uri(name) or bool(table.media.download if is_url(name) else find_file(name, table.folder))

    return table.recognises("media") and most(not isinstance(cell, str) or can_be_had(cell.strip()) for cell in cells)


def _are_numbers(texts: list[str]) -> bool:
    if is_word(texts[0]):
        return False
    # A shape shows neither the end of a long text nor the size of an exponent.
    odd = [text for text in texts if len(text) > SHAPE_CHARACTERS or "e" in text or "E" in text]
    return not any(map(is_word, [*shapes_of(texts).values(), *odd]))


def _are_sizes(cells: Sequence[Any]) -> bool:
    """Lists such as "7, 7.5, 8" are for the LM to read. They rise in round steps, or stand beside "S, M, L"."""
    if not all(isinstance(cell, str) and not cell.rstrip().endswith(("]", ")", ".npy")) for cell in cells):
        return False
    lists = [re.split(r"[,;|\s]+", cell.strip()) for cell in cells]
    numeric = [list(map(float, items)) for items in lists if all(map(is_number, items))]
    if not numeric or max(map(len, lists)) > MAX_SIZES:
        return False
    has_words = any(len(items) > 1 and not any(is_number(item) for item in items) for items in lists)
    in_quarters = all((4 * number).is_integer() for numbers in numeric for number in numbers)
    rise = (a < b and (in_quarters or has_words) for numbers in numeric for a, b in pairwise(numbers))
    return (has_words and in_quarters) or all(rise)


def _unit(text: str, cell: Any) -> str | None:
    """Returns "" for a plain number, and None for what is no number."""
    if (isinstance(cell, Formatted) and cell.is_number) or not is_word(text):
        return ""
    return parts.unit if (parts := split_unit(text)) and parts.number != text else None


def _number_or_date(name: str, distinct: dict[str, Any]) -> Inferred | None:
    values = {text: cell for text, cell in distinct.items() if not is_gap(text)}
    if not values:
        return None
    gaps = next((f", apart from {text!r}" for text in distinct if text not in values), "")
    if all(_unit(*item) is not None for item in values.items()):
        if len({_unit(*item) for item in values.items()} - {""}) > 1:  # Numbers in several units cannot be compared.
            return None
        shown = next((f" such as {shorten(text, 30)!r}" for text in values if is_word(text)), "")
        return Inferred("number", f"every value is a number{shown}{gaps}")
    if not all(map(read_date, values.values())):
        return None
    doubt = ""
    if day_comes_first(values.values()) is None:
        flag = shell_word(f"columns.{name}.day_first=false")
        doubt = f"In {name!r}, the day is taken to come before the month, which is a guess. --set {flag} overrules it."
    return Inferred("date", f"every value is a date{gaps}", doubt)


def _stray_word(table: Table, name: str, texts: dict[int, str], distinct: dict[str, Any]) -> tuple[str, str]:
    """Returns an aside and a warning, if a few cells are all that keeps a column from being one of numbers."""
    counts = Counter(texts.values())
    words = 0
    seen = 0
    for text, count in counts.items():
        seen += count
        words += count if _unit(text, distinct[text]) is None else 0
        if 2 * words >= len(texts) or words > MAX_STRAY_WORDS + seen / 2:
            return "", ""
    is_stray = (index for index, text in texts.items() if _unit(text, distinct[text]) is None and not is_gap(text))
    if (index := next(is_stray, next((index for index, text in texts.items() if is_word(text)), None))) is None:
        return "", ""
    word = repr(shorten(texts[index], 30))
    doubt = (
        f"{table.where(index, name)}: {word} is not a number, though most of the column is, so none of it counts as "
        f"one. Mend the cell, or add {kind_flag(name, 'number')} to see each such cell."
    )
    is_rare = 0 < words <= len(texts) / 5 and not CODE.fullmatch(texts[index])
    return f"; {word} is not a number", doubt if is_rare else ""


def _spellings(name: str, labels: dict[str, Any]) -> str:
    alike = defaultdict(list)
    for label in labels:
        alike[" ".join(label.casefold().rstrip(".").split())].append(label)
    if not (groups := [group for group in alike.values() if len(group) > 1]):
        return ""
    more = f", as do {len(groups) - 1} other sets" if groups[1:] else ""
    return (
        f"In {name!r}, the labels {' and '.join(map(repr, groups[0][:3]))} differ only in case, spaces or a full "
        f"stop{more}. They count as different labels: spell them alike if they are one."
    )

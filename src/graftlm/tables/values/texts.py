"""The texts in a target column, which may be lists of references, and may hold HTML."""

import html
import json
import re
from html.entities import html5
from typing import Any

import numpy as np

from graftlm.core.cells import check_length, is_empty, listed_texts, to_text
from graftlm.tables.table import Table

MAX_LABELS, MAX_LABEL_WORDS = 1000, 5
_BLOCKS = (
    "address|article|aside|blockquote|body|br|caption|center|dd|details|div|dl|dt|figcaption|figure|footer|form|"
    "h[1-6]|header|hr|html|li|main|nav|ol|p|pre|section|summary|table|tbody|tfoot|thead|tr|ul"
)
_INLINE = (
    "a|abbr|audio|b|big|button|cite|code|col|colgroup|del|em|font|head|i|iframe|img|input|ins|kbd|label|link|mark|"
    "meta|noscript|o:p|option|path|picture|q|s|select|small|source|span|strike|strong|sub|sup|svg|td|th|time|tt|u|"
    "video|wbr"
)
_HIDDEN = "script|style|title"
_ATTRIBUTE = (
    r"""[\w:.-]+\s*=\s*(?:"[^"]*"|'[^']*'|[^\s"'<>]+)|data-[\w-]+|"""
    r"allowfullscreen|alt|async|autoplay|checked|controls|defer|disabled|hidden|itemscope|loop|muted|nowrap|open"
)
# Only known tags with well-formed attributes count, so that "a<b and c>d" and "<name>" stay text.
_TAG = re.compile(
    rf"</?(?:{_BLOCKS}|{_INLINE}|{_HIDDEN})(?=[\s/>])(?:\s*+(?:{_ATTRIBUTE}))*+\s*/?>"
    r"|<!--(?:(?!<!--).)*?-->|<!doctype[^<>]*>",
    re.IGNORECASE | re.DOTALL,
)
_CLOSING = re.compile(rf"</({_BLOCKS}|{_INLINE}|{_HIDDEN})\s*>", re.IGNORECASE)
_CONTENT = re.compile(r"(?i)url\(|\sid=|<(?!/|(?:b|br|div|em|font|h[1-6]|i|li|meta|o:p|ol|p|span|strong|u|ul)[\s/>])")
# The semicolon is required: without it, "?a=1&copy=2" would gain a copyright sign.
_ENTITY = re.compile(r"&(#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|\w{2,32};)")
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff]+")


def spaced_words(text: str) -> str:
    """Returns a text's words without case, each between spaces. In scripts without spaces, each character is one."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "


def is_short(text: str) -> bool:
    """Whether a cell is short enough for a label."""
    return len(text) <= 60 and len(text.split()) <= MAX_LABEL_WORDS


def has_html(text: str) -> bool:
    """Whether `text` holds a tag or an entity."""
    return ("<" in text and bool(_TAG.search(text))) or ("&" in text and decode_entities(text) != text)


def is_only_markup(cell: Any) -> bool:
    """Whether a cell has no words, and yet is not blank: it holds a picture, say, and not just an empty paragraph."""
    return isinstance(cell, str) and bool(_CONTENT.search(cell)) and not strip_html(cell).strip()


def strip_html(text: str) -> str:
    """Returns `text` as a reader sees it, with one newline between blocks. Text without HTML stays as it is."""
    if not has_html(text):
        return text
    from bs4 import BeautifulSoup

    # A tag with sloppy attributes counts too, if its closing tag is there.
    closed = "|".join(sorted({name.lower() for name in _CLOSING.findall(text)}))
    tags = re.compile(rf"({_TAG.pattern}|<(?:{closed})\s[^<>]*>)" if closed else f"({_TAG.pattern})", _TAG.flags)
    parts = tags.split(text)
    # BeautifulSoup would take any word in angle brackets for a tag, so the text between the known tags is escaped.
    parts[::2] = [html.escape(decode_entities(part), quote=False) for part in parts[::2]]
    parts[1::2] = [_gap_before(tag) + tag for tag in parts[1::2]]
    soup = BeautifulSoup("<body>" + "".join(parts), "html.parser")
    for title in soup("title"):
        title.extract()
    lines = (" ".join(line.split()) for line in soup.get_text().splitlines())
    return "\n".join(line for line in lines if line)


def decode_entities(text: str) -> str:
    return _ENTITY.sub(_decode, text)


def without_entities(table: Table, column: str, cells: list[Any]) -> list[Any]:
    """Decodes the HTML entities in an input column."""
    decoded = [decode_entities(cell) if type(cell) is str and "&" in cell else cell for cell in cells]
    if any(new is not old and new != old for new, old in zip(decoded, cells, strict=True)):
        table.note_column(column, "HTML entities were decoded. --as-is entities turns that off.")
    return decoded


def _decode(entity: re.Match[str]) -> str:
    return html.unescape(entity[0]) if entity[1].startswith("#") else html5.get(entity[1], entity[0])


def _gap_before(tag: str) -> str:
    return "\n" if re.match(rf"(?i)</?({_BLOCKS})\b", tag) else " " if re.match(r"(?i)</?t[dh]\b", tag) else ""


def target_texts(table: Table, target: str, strip: bool) -> list[list[str]]:
    """Returns each row's references. A blank row has none."""
    rows = [table.convert(references, cell, index, target) for index, cell in enumerate(_with_lists(table, target))]
    return [[plain for text in texts if (plain := strip_html(text).strip())] for texts in rows] if strip else rows


def references(cell: Any) -> list[str]:
    """Returns the texts of a target cell, which holds one or a list of them."""
    if type(cell) is str:
        return [check_length(text)] if (text := to_text(cell)) else []
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    items = [item for item in (cell if isinstance(cell, list | tuple) else [cell]) if not is_empty(item)]
    if nested := next((item for item in items if isinstance(item, dict | list | tuple)), None):
        raise ValueError(
            f"a target is a text or a list of texts, not {json.dumps(nested, default=str)[:40]}. "
            "Name a field of it with a dot, as in COL.FIELD. To have JSON written, store it as a string"
        )
    return [check_length(to_text(item)) for item in items]


def _with_lists(table: Table, target: str) -> list[Any]:
    """Returns the cells, as lists if all are lists that a CSV file or a sheet could hold only as text."""
    cells = table.cells(target)
    totals = table.totals.get(target)
    if totals and totals.lists < totals.filled:
        return cells
    lists = [[] if is_empty(cell) else listed_texts(cell) if isinstance(cell, str) else None for cell in cells]
    all_lists = totals.lists == totals.filled and totals.list_items if totals else None not in lists and any(lists)
    if not all_lists:
        return cells
    if table.lists_are_text:
        fix = "To have such lists written, give them as strings in JSON Lines."
        table.note_column(target, f"each cell was read as a list of references. {fix}")
        return lists
    fix = "If the items are separate references, give real lists."
    table.note_column(target, f"each cell is text that spells a list, so the model writes the brackets too. {fix}")
    return cells

"""Finds and removes HTML in text, such as the descriptions that shops export."""

import html
import re
from html.entities import html5
from html.parser import HTMLParser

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
# The semicolon is required: without it, "?a=1&copy=2" would gain a copyright sign.
_ENTITY = re.compile(r"&(#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|\w{2,32};)")


def has_html(text: str) -> bool:
    """Whether `text` holds a tag or an entity."""
    return bool(_TAG.search(text)) or any(_decode(match) != match[0] for match in _ENTITY.finditer(text))


def strip_html(text: str) -> str:
    """`text` as a reader sees it, with one newline between blocks. Text without HTML is returned as it is."""
    if not has_html(text):
        return text
    parser = _TextParser()
    position = 0
    # A tag with sloppy attributes counts too, if its closing tag is there.
    closed = "|".join(sorted({name.lower() for name in _CLOSING.findall(text)}))
    for tag in (re.compile(rf"{_TAG.pattern}|<(?:{closed})\s[^<>]*>", _TAG.flags) if closed else _TAG).finditer(text):
        parser.feed(_escaped(text[position : tag.start()]) + tag[0])
        position = tag.end()
    parser.feed(_escaped(text[position:]))
    parser.close()
    lines = (" ".join(line.split()) for line in "".join(parser.pieces).splitlines())
    return "\n".join(line for line in lines if line)


def _decode(entity: re.Match[str]) -> str:
    return html.unescape(entity[0]) if entity[1].startswith("#") else html5.get(entity[1], entity[0])


def _escaped(text: str) -> str:
    """The text between tags, in a form that the parser cannot mistake for markup."""
    return html.escape(_ENTITY.sub(_decode, text), quote=False)


class _TextParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.hidden = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._boundary(tag, opens=True)

    def handle_endtag(self, tag: str) -> None:
        self._boundary(tag, opens=False)

    def handle_data(self, data: str) -> None:
        if not self.hidden:
            self.pieces.append(data)

    def _boundary(self, tag: str, opens: bool) -> None:
        if re.fullmatch(_HIDDEN, tag):
            self.hidden = opens
        elif re.fullmatch(_BLOCKS, tag):
            self.pieces.append("\n")
        elif tag in ("td", "th"):
            self.pieces.append(" ")

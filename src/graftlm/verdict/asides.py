"""Finds the names that an LM adds to a name from its own knowledge, as in "born in Rome, Italy".

A judge lets them pass, since it knows the same. But the row's Rome may be another one.
"""

from collections.abc import Iterable

import regex

from graftlm.facts.words import Span, words

_ASIDE = regex.compile(
    r"(?<=(?P<before>\p{Lu}[\p{L}\p{M}]{1,40})), (?:\p{Lu}\p{Ll}[\p{L}\p{M}-]*+(?: of)? ?)+(?=[.,;)])"
)


def added_names(text: str, sources: Iterable[str]) -> list[Span]:
    """Returns each name after a name and a comma, with that comma, unless one of the sources has both."""
    known = [set(words(source)) for source in sources] if _ASIDE.search(text) else []
    found = _ASIDE.finditer(text)
    return [each.span() for each in found if not any({*words(each["before"] + each[0])} <= some for some in known)]


def without_parts(text: str, parts: Iterable[Span]) -> str:
    for start, end in sorted(parts, reverse=True):
        text = text[:start] + text[end:]
    return text

"""Finds the parts of sentences that an LM likes to add, and without which a sentence is still whole."""

from collections.abc import Iterable

import regex

from graftlm.facts.words import Span, sentence_spans, words

_ASIDE = regex.compile(
    r"(?<=(?P<before>\p{Lu}[\p{L}\p{M}]{1,40})), (?:\p{Lu}\p{Ll}[\p{L}\p{M}-]*+(?: of)? ?)+(?=[.,;)])"
)
_NAME = r"[\p{Lu}\d][\w.'’–-]*+"
_LINK = r",? (?:(?:the|of|and|to) ){0,2}"
_TAIL = regex.compile(
    rf"(?<= [\p{{Lu}}\d][\w.'’–-]{{0,40}}),? (?:in|on|at|from|during|since|until|near) (?:the )?{_NAME}"
    rf"(?:{_LINK}{_NAME}){{0,12}}(?<=\.)\Z"
)


def added_names(text: str, sources: Iterable[str]) -> list[Span]:
    """Returns each name after a name and a comma, with that comma, unless one of the sources has both.

    A judge lets "born in Rome, Italy" pass, since it knows the same. But the row's Rome may be another one.
    """
    known = [set(words(source)) for source in sources] if _ASIDE.search(text) else []
    found = _ASIDE.finditer(text)
    return [each.span() for each in found if not any({*words(each["before"] + each[0])} <= some for some in known)]


def tails(text: str) -> dict[Span, Span]:
    """Returns, for each sentence that has one, the place or time that ends it after a name or a number."""
    found = {(start, end): _TAIL.search(text[start:end]) for start, end in sentence_spans(text)}
    return {(start, end): (start + tail.start(), end - 1) for (start, end), tail in found.items() if tail}


def without_parts(text: str, parts: Iterable[Span]) -> str:
    for start, end in sorted(parts, reverse=True):
        text = text[:start] + text[end:]
    return text

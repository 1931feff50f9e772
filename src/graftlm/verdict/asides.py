"""Finds the parts of sentences that an LM likes to add, and without which a sentence is still whole."""

from collections.abc import Iterable
from itertools import pairwise

import regex

from graftlm.facts.words import Span, sentence_spans, words

_ASIDE = regex.compile(
    r"(?<=(?P<before>\p{Lu}[\p{L}\p{M}]{1,40})), (?:\p{Lu}\p{Ll}[\p{L}\p{M}-]*+(?: of(?: the)?)? ?)+(?=[.,;)])"
)
_PLACE, _YEAR = r"\p{Lu}[\p{L}\p{M}.'’-]*+", r"\d{4}"
_TAIL = regex.compile(
    rf"(?<= {_YEAR}),? (?:in|at|near) (?:the )?{_PLACE}(?:,? (?:of )?{_PLACE}){{0,8}}(?<=\.)\Z"
    rf"|(?<= \p{{Lu}}\p{{L}}{{1,40}}),? (?:in|since|until|from) {_YEAR}(?: to {_YEAR})?\.\Z"
)
# After one of these words, a sentence may say more without its tail, or be broken.
_BINDING = regex.compile(r"(?i)\b(?:and|or|no|not|never|without|first|last|only|most|\w+est)\b|n['’]t\b")


def added_names(text: str, sources: Iterable[str]) -> list[Span]:
    """Returns each name after a name and a comma, with that comma, unless one of the sources has both.

    A judge lets "born in Rome, Italy" pass, since it knows the same. But the row's Rome may be another one.
    Two sources that follow each other in the same way, such as a city and its state, also keep the second name.
    """
    known = [words(each) for each in sources if any(map(str.isalpha, each))] if _ASIDE.search(text) else []
    pairs = [first[-1:] + second for first, second in pairwise(known)]
    said = {each.span(): words(each["before"] + each[0]) for each in _ASIDE.finditer(text)}
    return [span for span, both in said.items() if both not in pairs and not any({*both} <= {*some} for some in known)]


def tails(text: str) -> dict[Span, Span]:
    """Returns the tail of each English sentence that ends with a place after a date, or a year after a name."""
    spans = [(start, end) for start, end in sentence_spans(text) if not _BINDING.search(text, start, end)]
    found = {(start, end): _TAIL.search(text[start:end]) for start, end in spans}
    return {(start, end): (start + tail.start(), end - 1) for (start, end), tail in found.items() if tail}


def without_parts(text: str, parts: Iterable[Span]) -> str:
    for start, end in sorted(parts, reverse=True):
        text = text[:start] + text[end:]
    return text

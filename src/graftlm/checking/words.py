"""A text as words and sentences, with their places. Words are folded, so that "Café" and "CAFE" are equal."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import regex

from graftlm.checking.claims import NUMBER, SMALL_NUMBERS, UNSPACED, Words, number_value
from graftlm.core.sentences import language, sentence_ends

Span = tuple[int, int]

# These English words claim nothing by themselves. In other languages, every word counts.
NEUTRAL = {"a", "an", "the", "it", "its", "they", "this", "that", "which", "is", "are", "has", "have", "and", "also"}
NEUTRAL |= {"with", "of", "in", "at"}
NEGATIONS = {"no", "not", "non", "t"}
_SIGN = r"(?:(?<![\w\p{Pd}%°]|\d )[-−])?"  # The dash in "20-25" is none.
_WORD = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+|{_SIGN}(?:{NUMBER.pattern})", regex.VERSION1)
_ACCENT = regex.compile(r"(?<=\p{Latin})\p{M}+")
_BLOCK_TAG = regex.compile(r"</?(?:p|br|li|ul)\s*/?>")
_BODY = regex.compile(r"(?s)(?:\s*\d{1,2}[.)]\s+|[\s•*#-])*+(.*\S)")
_CAMEL = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})")


@lru_cache(maxsize=65536)
def _fold(word: str) -> str:
    if number := NUMBER.fullmatch(digits := word.lstrip("-−")):
        return "-" * (digits != word) + f"{number_value(number).normalize():f}"
    word = _ACCENT.sub("", unicodedata.normalize("NFD", word.casefold()))
    return str(SMALL_NUMBERS.index(word)) if word in SMALL_NUMBERS else word


def words(text: str) -> Words:
    return tuple(_fold(match[0]) for match in _WORD.finditer(text))


def word_spans(text: str) -> list[Span]:
    """Returns where each of `words(text)` lies."""
    return [match.span() for match in _WORD.finditer(text)]


def span_of(spans: Sequence[Span], place: range) -> Span:
    """Returns the characters of the words at `place`, given their text's `word_spans`."""
    return spans[place.start][0], spans[place.stop - 1][1]


def ngrams(sequence: Words, size: int) -> Iterator[Words]:
    return (sequence[start : start + size] for start in range(len(sequence) - size + 1))


def sentence_spans(text: str) -> list[Span]:
    """Returns the sentences and lines that have a word, without their bullets."""
    text = _BLOCK_TAG.sub(lambda tag: "\n" * len(tag[0]), text)
    bodies = (_BODY.match(text, start, end) for start, end in pairwise([0, *sentence_ends(text), len(text)]))
    return [body.span(1) for body in bodies if body and _WORD.search(body[1])]


def is_english(text: str) -> bool:
    return language(text) == "en"


def name_in_words(name: str) -> str:
    """Spells a column's name as a sentence would: "priceRange" and "price_range" become "price range"."""
    return " ".join(_CAMEL.sub(" ", name).replace("_", " ").lower().split())

"""Splits a text into claims, and finds the words of a claim that its evidence lacks."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import regex

from graftlm.facts.words import Span, sentence_spans, word_spans, words
from graftlm.verdict.windows import STEM

HEADING_WORDS = 3
_QUESTION = regex.compile(r"""(?r)[?？؟][?!\p{Pe}\p{Pf}\p{So}"'*\s]*\Z""")
_TELLING = regex.compile(r"(?i)\b(?:did|do)(?:n['’]t)? you (?:know|hear|realise|realize)(?: that)? (?=.+\?)")
_HEADING = regex.compile(r"(?r)[:：]\**\Z")


@dataclass(frozen=True)
class Claim:
    span: Span
    text: str  # As the judge reads it.
    asserts: bool  # A question or a heading does not.


def is_question(sentence: str) -> bool:
    return bool(_QUESTION.search(sentence))


def claims_of(text: str, english: bool) -> Iterator[Claim]:
    """Each sentence or line is one claim. "Did you know that" asks nothing, and tells what follows it."""
    for start, end in sentence_spans(text):
        sentence = text[start:end]
        if english and (telling := _TELLING.search(sentence)):
            yield Claim((start, end), f"{sentence[: telling.start()]}{sentence[telling.end() :].rstrip('?!')}.", True)
        else:
            is_heading = _HEADING.search(sentence) and len(words(sentence)) <= HEADING_WORDS
            yield Claim((start, end), sentence, not (is_heading or is_question(sentence)))


def new_words(text: str, sentence: Span, known: Container[str], english: bool) -> list[Span]:
    """Returns the sentence's words of content whose stems are not `known`."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    part = text[slice(*sentence)]
    return [
        (sentence[0] + start, sentence[0] + end)
        for word, (start, end) in zip(words(part), word_spans(part), strict=True)
        if word[:STEM] not in known and not (english and (word in ENGLISH_STOP_WORDS or len(word) < 3))
    ]


def new_names(text: str, sentence: Span, known: Container[str]) -> list[Span]:
    """Returns the new words of an English sentence that have a capital without starting it."""
    first = sentence[0] + word_spans(text[slice(*sentence)])[0][0]
    return [span for span in new_words(text, sentence, known, True) if span[0] > first and text[span[0]].isupper()]


def new_phrases(text: str, sentence: Span, known: Container[str]) -> list[Span]:
    """Returns the runs of new words in an English sentence."""
    phrases: list[Span] = []
    for start, end in new_words(text, sentence, known, True):
        is_next = bool(phrases) and text[phrases[-1][1] : start] in (" ", "-")
        phrases.append((phrases.pop()[0] if is_next else start, end))
    return phrases

"""Finds the words of a claim that its evidence lacks. They are where a problem is shown."""

from collections.abc import Container

from graftlm.facts.words import Span, word_spans, words
from graftlm.verdict.windows import STEM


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

"""Splits a text into claims, and finds the words of a claim that its evidence lacks."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import regex

from graftlm.facts.words import Span, sentence_spans, word_spans, words
from graftlm.verdict.windows import STEM

HEADING_WORDS = 3
_QUESTION = regex.compile(r"""(?r)[?？؟][?!\p{Pe}\p{Pf}\p{So}"'*\s]*\Z""")
_ASKING = (
    r"(?:wh(?:at|o|y|en|ere|ich)|how|(?:do|does|did|is|are|was|were|ha(?:ve|s)|ca|wo|can|will|[cw]ould)(?:n['’]t)?)\b"
)
# "Did you know that it floats?" tells something, and so do "It floats, doesn't it?" and "It floats, so why wait?"
_TELLING = regex.compile(
    r"(?i).{0,40}?\b(?:did|do)(?:n['’]t)? you (?:know|hear|reali[sz]e)(?: that|,)? (?!(?:any|of|about|an?|if)\b|"
    rf"{_ASKING})(?P<told>[^?]+)"
    rf"|(?!{_ASKING}|if |since |speaking )(?P<told>\S+ \S+ [^?]+?)"
    rf"(?:[,;:]| ?[–—]) ?(?:so |and |but )?(?:{_ASKING}|right\?)"
)
_HEADING = regex.compile(r"(?r)[:：]\**\Z")
# A courtesy consists of these phrases alone. Judges that were asked to find courtesies also let short claims through.
_COURTESY = regex.compile(
    r"(?:(?:hi|hello|hey|greetings|dear (?:customer|reader|sir|madam|all)|good (?:morning|afternoon|evening|day|luck)"
    r"|(?:many )?thanks|thank you|for (?:asking|reading|writing|your (?:time|message|question|interest|patience))"
    r"|(?:you re |you are )?welcome|(?:i m |we re |we are |i am )?(?:sorry|happy to help)|about that|please"
    r"|(?:good)?bye|see you|(?:best |kind |warm )?(?:regards|wishes)|(?:yours )?sincerely|cheers|take care|enjoy"
    r"|have (?:fun|a (?:nice|good|great|lovely) day)|(?:i |we )?hope (?:this|that) helps|that helps|let (?:me|us) know"
    r"|if you (?:need anything else|have any (?:other |more |further )?questions)|(?:contact|visit) us|get in touch"
    r"|come|take a look|check it out|give it a try|sure(?: thing)?|of course|certainly|ok|okay|oh|wow|well|i see"
    r"|interesting|there|again|everyone|soon|back|so much|very much|and) )++"
)


@dataclass(frozen=True)
class Claim:
    span: Span
    text: str  # As the judge reads it.
    asserts: bool  # A question, a heading or a courtesy does not.


def is_question(sentence: str) -> bool:
    return bool(_QUESTION.search(sentence))


def claims_of(text: str, english: bool) -> Iterator[Claim]:
    """Each sentence or line is one claim. Of an English question, the part that tells something is."""
    for start, end in sentence_spans(text):
        sentence = text[start:end]
        if english and is_question(sentence) and (telling := _TELLING.match(sentence)):
            yield Claim((start, end), f"{telling['told']}.", True)
        else:
            is_heading = _HEADING.search(sentence) and len(words(sentence)) <= HEADING_WORDS
            is_courtesy = english and _COURTESY.fullmatch(" ".join(words(sentence)) + " ")
            yield Claim((start, end), sentence, not (is_heading or is_courtesy or is_question(sentence)))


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

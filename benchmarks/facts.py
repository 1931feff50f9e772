"""Which facts of an E2E or WebNLG input a text states, judged by word patterns."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from corpora import attributes

_FAMILY = r"(famil|child|kid)"
_NOT_FAMILY = rf"(\bno|\bnot|\bnon|n't|cannot)\b[^.,]{{0,30}}{_FAMILY}|adult"
_RATING = r"(rat(ed|ing)|review|star)"
_PRICE = r"(pric|cost|expensive)"


def _beside(words: str, topic: str) -> str:
    return rf"\b({words})\w*[ -](\w+[ -])?{topic}|{topic}\w* ((?!and |with |but )\w+ ){{0,3}}({words})"


PATTERNS = {
    ("area", "riverside"): r"river",
    ("area", "city centre"): r"cent(re|er)",
    ("eatType", "coffee shop"): r"coffee",
    ("food", "English"): r"english|british",
    ("priceRange", "cheap"): rf"cheap|inexpensive|{_beside('low', _PRICE)}",
    ("priceRange", "less than £20"): rf"(less than|under|below) £?20|cheap|inexpensive|{_beside('low', _PRICE)}",
    ("priceRange", "moderate"): _beside("moderate|average|mid|medium", _PRICE),
    ("priceRange", "£20-25"): rf"£?20 ?(-|to|and) ?£?25|{_beside('moderate|average|mid|medium', _PRICE)}",
    ("priceRange", "high"): rf"\bexpensive|{_beside('high', _PRICE)}",
    ("priceRange", "more than £30"): rf"(more than|over|above) £?30|\bexpensive|{_beside('high', _PRICE)}",
    ("customer rating", "low"): _beside("low|poor", _RATING),
    ("customer rating", "average"): _beside("average", _RATING),
    ("customer rating", "high"): _beside("high", _RATING),
    ("customer rating", "1 out of 5"): rf"\b(1|one)( out of|[ -]star)|{_beside('low|poor', _RATING)}",
    ("customer rating", "3 out of 5"): rf"\b(3|three)( out of|[ -]star)|{_beside('average', _RATING)}",
    ("customer rating", "5 out of 5"): rf"\b(5|five)( out of|[ -]star)|{_beside('high', _RATING)}",
    ("familyFriendly", "no"): _NOT_FAMILY,
}
ALIKE = [
    {"cheap", "less than £20"},
    {"moderate", "£20-25"},
    {"high", "more than £30"},
    {"low", "1 out of 5"},
    {"average", "3 out of 5"},
    {"high", "5 out of 5"},
]


def states(key: str, value: str, text: str) -> bool:
    text = text.lower()
    if (key, value) == ("familyFriendly", "yes"):
        return bool(re.search(_FAMILY, text)) and not re.search(_NOT_FAMILY, text)
    return bool(re.search(PATTERNS.get((key, value), re.escape(value.lower().removeprefix("the "))), text))


def facts_stated(mrs: Sequence[str], texts: Sequence[str]) -> float:
    """In percent, over all attributes of all inputs."""
    hits = [states(*fact, text) for mr, text in zip(mrs, texts, strict=True) for fact in attributes(mr).items()]
    return 100 * sum(hits) / len(hits)


def adds(mr: str, text: str, values: Mapping[str, Sequence[str]]) -> bool:
    """Whether the text states a value that the input lacks. Any place to eat may be called a restaurant."""
    given = attributes(mr)
    for name in filter(None, (given.get("name"), given.get("near"))):
        text = re.sub(re.escape(name.removeprefix("The ")), "X", text, flags=re.IGNORECASE)
    return any(
        states(key, value, text)
        for key in values
        for value in values[key]
        if value not in ("restaurant", given.get(key)) and {value, given.get(key)} not in ALIKE
    )


def _letters(text: str) -> str:
    """Without case, accents, notes in brackets, articles, punctuation, or the zeros that end a decimal number."""
    text = re.sub(r"\(.*?\)|\bthe\b|\.0+\b|@en", "", unicodedata.normalize("NFKD", text.replace("_", " ").lower()))
    text = re.sub(r"(?<=\d),(?=\d{3})|[\u0300-\u036f.']", "", text)
    return f" {' '.join(re.findall(r'[a-z]+|[0-9]+', text))} "


def entities_stated(inputs: Sequence[Sequence[str]], texts: Sequence[str]) -> float:
    """In percent, over the distinct subjects and objects of each WebNLG input. Only whole words count."""
    hits = [
        entity in _letters(text.replace("(", "").replace(")", "")) or entity in _letters(text)
        for triples, text in zip(inputs, texts, strict=True)
        for entity in {_letters(part) for triple in triples for part in triple.split(" | ")[::2]}
    ]
    return 100 * sum(hits) / len(hits)

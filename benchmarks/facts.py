"""The share of an E2E input's attributes that a text states, judged by word patterns."""

import re
from collections.abc import Sequence

from corpora import attributes

_FAMILY = r"(famil|child|kid)"
_NOT_FAMILY = rf"(\bno|\bnot|\bnon|n't|cannot)\b[^.,]{{0,30}}{_FAMILY}|adult"
_RATING = r"(rat(ed|ing)|review|star)"
_PRICE = r"(pric|cost|expensive)"


def _beside(words: str, topic: str) -> str:
    return rf"\b({words})\w*[ -](\w+[ -])?{topic}|{topic}\w* (\w+ ){{0,3}}({words})"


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


def states(key: str, value: str, text: str) -> bool:
    text = text.lower()
    if (key, value) == ("familyFriendly", "yes"):
        return bool(re.search(_FAMILY, text)) and not re.search(_NOT_FAMILY, text)
    return bool(re.search(PATTERNS.get((key, value), re.escape(value.lower().removeprefix("the "))), text))


def facts_stated(mrs: Sequence[str], texts: Sequence[str]) -> float:
    """In percent, over all attributes of all inputs."""
    hits = [states(*fact, text) for mr, text in zip(mrs, texts, strict=True) for fact in attributes(mr).items()]
    return 100 * sum(hits) / len(hits)

"""The numbers, names and label values in a text, and whether its row gave them. It goes by spelling alone."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import regex

Cells = Mapping[str, str]
Words = tuple[str, ...]

MOST_WORDS = 6  # A text is expected to quote a value only if it has at most this many.
CELL_CHARACTERS = 200_000  # Only this much of a cell can support a text.
NUMBER = regex.compile(r"(?P<grouped>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?)|\d+(?:[.,]\d+)?|(?<![\w.])\.\d+")
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # In these scripts, a character counts as a word.
_WORD = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+|\d+(?:\.\d+)?", regex.VERSION1)
_NAME = r"\p{Lu}[\p{L}\p{M}]*(?:['’]\p{Lu}[\p{L}\p{M}]*)?"
_CAPITALS = regex.compile(rf"(?<![\p{{L}}\p{{N}}'’]){_NAME}(?: {_NAME})*")
_SENTENCE_START = regex.compile(r"""(?r)(?:^|[.!?:\n])[\s"'“‘(*•-]*\Z""")
_YES_OR_NO = {"yes", "no", "true", "false", "none", "other", "unknown"}
SMALL_NUMBERS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
]


def _words(text: str) -> Words:
    return tuple(_WORD.findall(unicodedata.normalize("NFC", text).casefold()))


def number_value(match: regex.Match[str]) -> Decimal:
    """Takes a match of `NUMBER`. A comma groups thousands where it can."""
    return Decimal(match[0].replace(",", "" if match["grouped"] else "."))


def _numbers(text: str) -> dict[Decimal, str]:
    """Maps the numbers in a text, without signs, to their digits."""
    return {number_value(hit): hit[0] for hit in NUMBER.finditer(text)}


def phrase_starts(words: Words, phrase: Words) -> list[int]:
    return [start for start in range(len(words) - len(phrase) + 1) if words[start : start + len(phrase)] == phrase]


def _has(words: Words, phrase: Words, wider: Sequence[Words] = ()) -> bool:
    """Whether the phrase occurs anywhere but inside one of the `wider` phrases."""
    inside = {
        start + place
        for outer in wider
        for start in phrase_starts(words, outer)
        for place in phrase_starts(outer, phrase)
    }
    return not inside.issuperset(phrase_starts(words, phrase))


def _phrases(words: Words) -> set[Words]:
    return {words[start : start + size] for size in range(1, MOST_WORDS + 1) for start in range(len(words))}


def can_be_stated(value: str) -> bool:
    """Whether a text would quote the value. A yes or a no is stated in other words, and so is a long text."""
    words = _words(value)
    return 0 < len(words) <= MOST_WORDS and " ".join(words) not in _YES_OR_NO


def states(text: str, value: str) -> bool:
    if NUMBER.fullmatch(digits := value.lstrip("+-")):
        number = next(iter(_numbers(digits)))
        return number in _numbers(text) or (
            number in range(len(SMALL_NUMBERS)) and SMALL_NUMBERS[int(number)] in _words(text)
        )
    return _has(_words(text), _words(value))


@dataclass(frozen=True)
class Claims:
    labels: Mapping[str, Sequence[str]]  # Each label column's values.
    prompt: str = ""

    @cached_property
    def _values(self) -> dict[Words, str]:
        """The label values that mean something alone, by their words. A letter or a number is in any text."""
        values = (value for column in self.labels.values() for value in column if can_be_stated(value))
        return {_words(value): value for value in values if len("".join(filter(str.isalpha, value)).encode()) > 2}

    @cached_property
    def _wider(self) -> dict[Words, list[Words]]:
        """Maps a value to the others of its column that contain it but mean something else, as non-vegan does."""
        found: dict[Words, list[Words]] = {}
        for values in self.labels.values():
            phrases = {_words(value) for value in values if can_be_stated(value)}
            for whole in phrases:
                for part in (_phrases(whole) & phrases) - {whole}:
                    found.setdefault(part, []).append(whole)
        return found

    def __call__(self, text: str, cells: Cells) -> dict[str, bool]:
        """Returns each claim as the text has it, and whether a cell, a column's name or the prompt has it."""
        source = "\n".join([self.prompt, *(f"{name}\n{cell[:CELL_CHARACTERS]}" for name, cell in cells.items())])
        source_words, numbers, words = _words(source), _numbers(source), _words(text)
        numbers |= _numbers(source.replace(",", " "))  # A cell may be a list.
        numbers |= {Decimal(number): word for number, word in enumerate(SMALL_NUMBERS) if word in source_words}
        claims = {digits: number in numbers for number, digits in _numbers(text).items()}
        for match in _CAPITALS.finditer(text):
            name = match[0].split(" ")
            if _SENTENCE_START.search(text, 0, match.start()):  # A sentence's first word always has a capital.
                name = name[1:]
            if name := [word for word in name if word != "I"]:
                claims[" ".join(name)] = all(word in source_words for word in _words(" ".join(name)) if word != "the")
        for phrase in sorted(_phrases(words) & self._values.keys()):
            if _has(words, phrase, wider := self._wider.get(phrase, [])):
                claims = {claim: known for claim, known in claims.items() if not _has(phrase, _words(claim))}
                claims[self._values[phrase]] = _has(source_words, phrase, wider)
        return claims

    def unsupported(self, text: str, cells: Cells) -> list[str]:
        return [claim for claim, known in self(text, cells).items() if not known]

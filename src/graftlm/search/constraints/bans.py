"""What counts as a banned phrase in a text: any case and spacing, and the forms that its script gives a word."""

import unicodedata
from collections.abc import Sequence

import regex

from graftlm.facts.words import UNSPACED

SHORT_WORD = 4  # A banned phrase of at most this many letters is banned only as a word, so "art" allows "start".
_UNSPACED = rf"{UNSPACED}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}ー"
IS_UNSPACED = regex.compile(f"[{_UNSPACED}]")
# Korean has spaces, but joins compounds and particles at will.
_JOINED = regex.compile(rf"[{_UNSPACED}\p{{Hangul}}]")
_LETTER = rf"[\w--{_JOINED.pattern}]"
_TAKES_CLITICS = regex.compile(r"[\p{Arabic}\p{Hebrew}]")
_CLITICS = "(?:[وف]?(?:[بكل]?(?:ال)?|لل)|[ובכלמשה]{0,3})"  # Such as "and", "with" and "the".
# What writers may add or leave out: invisible characters, Arabic and Hebrew vowels, Greek accents, the dot of an İ.
_OPTIONAL = regex.compile(r"[\p{Cf}ـ]|(?<=[\p{Arabic}\p{Hebrew}\p{Greek}ـ])\p{Mn}+|(?<=i)\u0307")
# In Turkish, I is the capital of the dotless i. The others are variants of a letter, or its form at the end of a word.
_ALIKE = str.maketrans("’ıёىیکةךםןףץ", "'iеييكتכמנפצ")


def folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", text).casefold())
    return unicodedata.normalize("NFC", _OPTIONAL.sub("", letters)).translate(_ALIKE)


def is_short_word(phrase: str) -> bool:
    """Whether the phrase is banned only where a word starts with it."""
    word = folded(phrase)
    is_joined = _JOINED.search(word) and (len(word) > 1 or IS_UNSPACED.match(word))
    return len(word) <= SHORT_WORD and word.isalnum() and not is_joined


def ban_pattern(phrases: Sequence[str], is_growing: bool = False) -> regex.Pattern[str]:
    """It finds the phrases in a folded text. The last word of a growing one may yet become another."""
    patterns = (_pattern(phrase, is_growing) for phrase in map(folded, phrases) if phrase.strip())
    return regex.compile("|".join(patterns) or "(?!)", regex.VERSION1)


def _pattern(phrase: str, is_growing: bool) -> str:
    spelled = last = ""
    for gap, letter in regex.findall(r"(\s*)(\S)", phrase):
        joins = [bool(_JOINED.match(each)) for each in (last, letter)]
        if last and ((gap and any(joins)) or (all(joins) and len(phrase) > 2)):
            spelled += r"\s*"
        elif last and gap:
            spelled += r"\s+(?:ال|ה)?" if _TAKES_CLITICS.match(letter) else r"\s+"  # An adjective repeats the article.
        spelled, last = spelled + regex.escape(letter), letter
    if not is_short_word(phrase):
        return spelled
    if _JOINED.match(phrase):
        return rf"(?<!\p{{Hangul}}){spelled}"
    end = rf"(?!{_LETTER}|\Z)" if is_growing else rf"(?!{_LETTER})"
    if _TAKES_CLITICS.match(phrase):  # A root has three letters, and what follows one is an ending.
        return rf"(?<=(?<!{_LETTER}){_CLITICS}){spelled}{end if len(phrase) < 3 else ''}"
    return rf"(?<!{_LETTER}){spelled}{end}"

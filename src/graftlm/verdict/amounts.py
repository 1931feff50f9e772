"""Reads the numbers and dates of a text, each with all that it may mean. English words count only in English."""

import unicodedata
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise

import regex
from text_to_num import alpha2digit

from graftlm.facts.words import UNSPACED, Span
from graftlm.verdict.units import Units, convert, fold, month_names, scale_names, unit_names

Date = tuple[int, int, int]  # The year, or 0 if none is given; the month; the day.

NEAR = 40  # Only this many characters on each side bear on a number.
CLOCK = frozenset({"clock-minute"})
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]"
_TOKEN = regex.compile(
    r"(?V1)(?P<hour>[012]?\d)(?::(?P<minute>[0-5]?\d)(?::\d\d)?(?!\d)|(?:\.(?P<minute>\d\d))?(?= ?[aApP]\.?[mM]\b))"
    r"(?: ?(?P<half>[aApP])\.?[mM]\b)?"
    r"|(?:(?P<whole>\d{1,9}) ?)??(?P<vulgar>[¼-¾⅐-⅞])|(?:(?P<whole>\d{1,9}) )?(?P<over>\d)[/⁄](?P<under>[2-8])(?![\d/])"
    r"|(?P<digits>\d{1,3}(?:(?:,\d\d){0,5}(?:, ?|[.'’٬\p{Zs}])\d{3}){1,6}(?!\d)(?:[.,٫]\d{1,20})?"
    r"|\d{1,30}(?:(?:[.,٫]|\. (?=\d{1,2}\b))\d{1,20})?|(?<![\w.])\.\d{1,20})"
    rf"|{_LETTER}+"
)
_PIECE = regex.compile(rf"(?V1)[\p{{Zs}}-]{{0,3}}(?:{_LETTER}+(?:[²³23](?!\d))?\.?|[^\s\d.,;()-])")
_PREFIX = regex.compile(r"(?r)(?P<unit>\p{Lu}{0,2}\p{Sc}|\b\p{Lu}{3}|\bRs\.?|%) ?")
_MINUS = regex.compile(r"(?r)(?<![\w\p{Pd}%°+)]|\d |\d\p{L}{1,3} )[-−–]\p{Sc}?|\bminus ")
_DASH = regex.compile(r"–|(?<=\n[ \t]*|^[ \t]+)-|^-(?=.*\n)")  # It may be a minus, or a bullet or a pause.
_RANGE = regex.compile(r" ?[\p{Pd}x×/] ?| (?:to|and|or|by) ")
# The "in" of "5 in the box" is no inch, and neither is a quotation's closing mark.
_NO_INCH = regex.compile(
    r'[ -]{0,3}(?:in (?!(?:x|wide|long|high|tall|deep|thick|and|by|in)\b)|(?<=(?<!\d)"[^"]{0,200})"|"\()'
)
_MONTH = r"\b(?P<name>[\p{L}\p{M}]{3,12})\b"
_DATES = [
    regex.compile(rf"(?<!\d[.,]?)(?:{pattern})(?!\d)")
    for pattern in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<day>\d\d?)(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<year>\d{4}|(?<=/|\d\d.\d\d.)\d\d)",
        rf"(?P<day>\d\d?)(?:\.|\p{{L}}{{1,2}})?[ -](?:of |de )?{_MONTH}(?:\.?,?[ -](?:de )?(?P<year>\d{{4}}))?",
        _MONTH + r"\.? (?:the )?(?P<day>\d\d?)(?:\p{L}\p{L})?\b(?![.,:]\d)(?:,? ?(?P<year>\d{4}))?",
    )
]


@dataclass(frozen=True)
class Figure:
    value: float
    step: float = 1  # What its last digit counts.
    units: Units = frozenset()


@dataclass
class Amount:
    span: Span  # With its sign and its unit.
    readings: list[Figure]
    parts: list[float] = field(default_factory=list)  # It may be several numbers, as "5, 300" may.
    is_spelled: bool = False


def amounts(text: str, language: str) -> list[Amount]:
    found, free = list[Amount](), 0
    for token in _TOKEN.finditer(text):
        if token.start() >= free and (amount := _number(token, language)):
            if not token["hour"]:
                _add_units(amount, text, free, language)
            found.append(amount)
            free = amount.span[1]
    for left, right in reversed([*pairwise(found)]):
        _join(left, right, text[left.span[1] : right.span[0]])
    return found


def _number(token: regex.Match[str], language: str) -> Amount | None:
    parts = [float(part) for part in regex.findall(r"\d+", token[0])]
    if token["hour"]:
        hour, half = int(token["hour"]), (token["half"] or "").lower()
        hours = [hour % 12 + 12 * (half == "p")] if half else [hour % 24, *([hour + 12] if hour <= 12 else [])]
        readings = [Figure(60 * (each % 24) + int(token["minute"] or 0), 0, CLOCK) for each in hours]
        return Amount(token.span(), readings, parts if half else [*parts, hour % 12 or 12])
    if token["vulgar"] or token["over"]:
        share = unicodedata.numeric(token["vulgar"]) if token["vulgar"] else int(token["over"]) / int(token["under"])
        score = [] if token["whole"] or token["vulgar"] else parts[:1]  # A rating of 4 may be written 4/5.
        return Amount(token.span(), [Figure(int(token["whole"] or 0) + share, 0.01)], score)
    if not token["digits"]:
        return _spelled(token, language)
    digits = token["digits"].replace("٫", ".")
    whole, mark, last = regex.fullmatch(r"(.*?)(?:([.,]) ?(\d+))?", digits).groups("")  # type: ignore[union-attr]
    whole = regex.sub(r"\D", "", whole)
    decimal, grouped = Figure(float(f"0{whole}.{last}"), 10.0 ** -len(last)), Figure(float(whole + last))
    if len(last) != 3 or not float(whole or 0):
        readings = [decimal]
    elif digits.count(mark) > 1 or (language == "en" and mark == ","):
        readings = [grouped]
    else:
        readings = [decimal] if language == "en" else [grouped, decimal]
    is_loose = " " in digits or (mark == "," and readings == [decimal] and language == "en")
    return Amount(token.span(), readings, parts if is_loose else [])


def knows_number_words(language: str) -> bool:
    return bool(_in_digits("1", language))


@lru_cache(65536)
def _in_digits(words: str, language: str) -> str:
    """Returns the number that the words spell, or nothing."""
    try:
        number = regex.fullmatch(r"(\d+(?:[.,]\d+)?)[\p{L}.]{0,4}", alpha2digit(words.lower(), language, 0))
    except (ValueError, NotImplementedError):  # text2num knows only some languages.
        return ""
    return number[1].replace(",", ".") if number else ""


def _spelled(token: regex.Match[str], language: str) -> Amount | None:
    text, start = token.string, token.start()
    if language == "en" and token[0] in ("a", "an") and _name_at(text, token.end(), unit_names(language))[0]:
        return Amount(token.span(), [Figure(1)], is_spelled=True)
    if not _in_digits(token[0], language):
        return None
    ends = regex.compile(r"(?:\p{L}+()[\p{Zs}-]{0,3}){1,9}").match(text, start)
    for end in reversed(ends.ends(1) if ends else []):
        if digits := _in_digits(" ".join(text[start:end].split()).replace(" - ", "-"), language):
            step = 10.0 ** -len(digits.partition(".")[2])
            return Amount((start, end), [Figure(float(digits), step)], is_spelled=True)
    return None


def _name_at(text: str, start: int, names: Container[str]) -> tuple[str, int]:
    """Returns the longest of the names that stands at `start`, and its end."""
    found, end = ("", start), start
    for _ in range(5):
        if not (piece := _PIECE.match(text, end, start + NEAR)):
            break
        if (name := fold(text[start : (end := piece.end())])) in names:
            found = name, end - piece[0].endswith(".")
    return found


def _add_units(amount: Amount, text: str, free: int, language: str) -> None:
    (start, end), names, scales = amount.span, unit_names(language), scale_names(language)
    readings, floor = amount.readings, max(free, start - NEAR)
    before = _PREFIX.match(text, floor, start)
    prefix = names.get(fold(before["unit"]), frozenset()) if before else frozenset()
    if minus := _MINUS.match(text, max(0, start - NEAR), start):
        start, negative = minus.start(), [replace(each, value=-each.value) for each in readings]
        readings = readings + negative if _DASH.match(text, start) else negative
    elif before and prefix:
        start = before.start("unit")
    if language == "en" and text.startswith(" and a half", end):
        readings, end = [Figure(each.value + 0.5, 0.1) for each in readings], end + len(" and a half")
    if language == "en" and text.endswith(("half a ", "half "), floor, start) and amount.is_spelled:
        readings = [replace(each, value=each.value / 2) for each in readings]
    (scale, after_scale), (name, after_name) = _name_at(text, end, scales), _name_at(text, end, names)
    plain = [] if scale else [replace(each, units=prefix) for each in readings]
    if name and not prefix and after_name >= after_scale and not _NO_INCH.match(text, end):
        plain, end = [replace(each, units=names[name]) for each in readings], after_name
    elif len(scale) == 1 and scale.isascii() and not prefix:
        plain = readings  # This may be a name, as 4K is.
    if scale and after_scale >= after_name:
        name, end = ("", after_scale) if prefix else _name_at(text, after_scale, names)
        plain += [Figure(r.value * scales[scale], r.step * scales[scale], names.get(name, prefix)) for r in readings]
    amount.span, amount.readings = (start, end), plain or readings
    if amount.readings[0].units and len(amount.parts) == 1:
        amount.parts = []


def _join(left: Amount, right: Amount, between: str) -> None:
    """Adds what two neighbours mean together."""
    first, second = left.readings[0], right.readings[-1]
    if len(between) < 6 and _RANGE.fullmatch(between):
        if second.units == CLOCK and not first.units:  # 5 to 9 pm
            left.readings += [Figure((first.value % 12 + half) * 60, 0, CLOCK) for half in (0, 12)]
        elif first.value > 1000 and second.value < 100:  # 2017-18
            right.readings.append(Figure(first.value // 100 * 100 + second.value))
        elif not first.units and "and" not in between and "or" not in between:  # 80 x 40 cm
            left.readings = [replace(each, units=right.readings[0].units) for each in left.readings]
        if second.step >= 100:  # 2 to 3 million
            size = 1000 ** ((len(f"{second.step * 100:.0f}") - 1) // 3)
            left.readings.append(Figure(first.value * size, first.step * size, second.units))
    if between in ("", " ", " and ", ", "):
        if left.is_spelled and right.is_spelled and len(between) < 2 and first.value <= 20:
            # Speech splits off the hundreds, as in "nineteen ninety-eight" and "one thirty".
            both = [Figure(first.value * 100 + second.value)]
        else:  # 5 ft 11 in
            sizes = ((convert(first.value, a, b), b) for a in first.units for b in right.readings[0].units if a != b)
            both = [Figure(size + right.readings[0].value, 1, frozenset({unit})) for size, unit in sizes if size]
        left.readings, right.readings = left.readings + both, right.readings + both


def dates(text: str, language: str) -> Iterator[tuple[Span, list[Date]]]:
    """Yields each date's span and the days that it may be: 03/05/2024 may be two."""
    for match in (match for pattern in _DATES for match in pattern.finditer(text)):
        parts = match.groupdict()
        month = month_names(language).get(fold(parts["name"]), 0) if "name" in parts else int(parts["month"])
        year, day = int(parts["year"] or 0), int(parts["day"])
        orders = [(month, day), (day, month)] if "mark" in parts else [(month, day)]
        years = [2000 + year, 1900 + year] if len(parts["year"] or "") == 2 else [year]
        days = [(year, month, day) for year in years for month, day in orders if 1 <= month <= 12 and 1 <= day <= 31]
        if days and not (language == "en" and not year and parts.get("name", "").islower()):  # "20 may attend"
            yield match.span(), days

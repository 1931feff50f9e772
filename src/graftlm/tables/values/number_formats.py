"""Shows a number or a date as a spreadsheet's format does (ECMA-376, 18.8.31), with English separators and names.

openpyxl does not apply formats, and ssf, which does, no longer works with today's Babel.
"""

import calendar
import datetime
import operator
import re
from collections.abc import Iterable
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from functools import lru_cache
from typing import Any

from graftlm.core.cells import Formatted, to_text
from graftlm.tables.values.numbers import ORDERS

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|(?i:general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+)|.', re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|[<>=])(-?\d+(?:\.\d+)?)\]")
_COMPARE = {**ORDERS, "=": operator.eq, "<>": operator.ne}
# Two built-in date formats follow the reader's own country. They are shown as ISO dates, like those that spell one.
_ISO = re.compile(r"(?i)(mm-dd-yy|m/d/yy h:mm|yyyy\\?-mm\\?-dd(\\? h?h:mm:ss)?)(;@)?")
_DIGITS = ("0", "#", "?")

Tokens = list[str]


def shown(value: Any, number_format: str) -> Any:
    """Returns the value itself where the format adds nothing to it, or would hide it."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        text = "" if _ISO.fullmatch(number_format) else _show_date(value, _sections(number_format)[0])
    elif type(value) in (int, float) and number_format not in ("General", "@"):
        text = _show_number(value, _sections(number_format))
    else:
        return value
    text = " ".join(text.split())
    return Formatted(text, value, number_format) if text.strip("-–") and text != to_text(value) else value


def shared_format(values: Iterable[Any]) -> dict[str, str]:
    """Returns the one format that a sheet gave all the values, as an encoder stores it to show new ones alike."""
    found = ""
    for value in values:
        if not isinstance(value, Formatted) or not value.number_format or found not in ("", value.number_format):
            return {}
        found = value.number_format
    return {"format": found} if found else {}


@lru_cache(1024)
def _sections(number_format: str) -> list[Tokens]:
    sections: list[Tokens] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    """Returns what a token shows that is no digit and no part of a date. Of those in brackets, a currency shows."""
    if token.startswith("["):
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _show_number(number: float, sections: list[Tokens]) -> str:
    """The sections are for positive numbers, negative ones and zero, unless they have conditions of their own."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, section)), None) for section in sections[:3]]
    if any(conditions):
        holds = [not test or _COMPARE[test[1]](number, float(test[2])) for test in conditions]
        place = holds.index(True) if any(holds) else 0
    else:
        place = 1 if number < 0 and sections[1:] else 2 if number == 0 and sections[2:] else 0
    with localcontext(prec=700, rounding=ROUND_HALF_UP):
        text = _show_digits(Decimal(f"{abs(number):.15g}"), sections[place])
    # A format may mark a loss by colour alone, which text cannot show.
    has_own_sign = place == 1 and not any(conditions) and re.search("[-(−▼]", text)
    return f"-{text}" if number < 0 and text.strip() and not has_own_sign else text


def _show_digits(number: Decimal, tokens: Tokens) -> str:
    places = [place for place, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(f"{number:f}" if token.lower() in ("general", "@") else _literal(token) for token in tokens)
    first = places[0] - (tokens[places[0] - 1 : places[0]] == ["."])
    last = places[-1] + 1
    if tail := re.match(r",+|/[1-9]\d*", "".join(token[0] for token in tokens[last:])):  # A scale, or a denominator.
        last += tail.end()
    body = tokens[first:last]
    number *= 100 ** tokens.count("%")
    while body[-1] == ",":  # Each comma after the digits stands for a thousand.
        body = body[:-1]
        number /= 1000
    if "/" in body:
        digits = _show_fraction(number, body)
    elif mark := next((token for token in body if token.lower() in ("e+", "e-")), None):
        decimals = sum(token in _DIGITS for token in body[: body.index(mark)][body.index(".") :]) if "." in body else 0
        digits = f"{float(number):.{decimals}E}"
    else:
        digits = _show_decimal(number, body)
    return "".join([*map(_literal, tokens[:first]), digits, *map(_literal, tokens[last:])])


def _show_decimal(number: Decimal, tokens: Tokens) -> str:
    point = tokens.index(".") if "." in tokens else len(tokens)
    before = tokens[:point]
    after = [token for token in tokens[point:] if token in _DIGITS]
    whole, _, fraction = f"{number:.{len(after)}f}".partition(".")
    whole = whole.lstrip("0").zfill(before.count("0"))
    fraction = fraction.rstrip("0").ljust(after.count("0"), "0")
    if "," in before:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    else:  # Digits fill the places from the right, around whatever stands between those.
        parts = []
        for token in reversed(before):
            parts.append(whole[-1:] if token in _DIGITS else _literal(token))
            whole = whole[:-1] if token in _DIGITS else whole
        whole += "".join(reversed(parts))
    return f"{whole}.{fraction}" if fraction else whole or ("0" if "#" in before else "")


def _show_fraction(number: Decimal, tokens: Tokens) -> str:
    above, below = "".join(map(_literal, tokens)).split("/", 1)
    whole = int(number) if " " in above else 0
    if below.isdecimal() and int(below):
        size = int(below)
        parts = round((number - whole) * size)
    else:
        parts, size = Fraction(number - whole).limit_denominator(10 ** max(1, len(below)) - 1).as_integer_ratio()
    if not parts % size:
        return str(whole + parts // size)
    return f"{whole or ''} {parts}/{size}"


def _show_date(value: Any, tokens: Tokens) -> str:
    elapsed = value if isinstance(value, datetime.timedelta) else datetime.timedelta()
    if isinstance(value, datetime.timedelta):
        value = datetime.datetime(2000, 1, 1) + value % datetime.timedelta(1)
    elif not isinstance(value, datetime.datetime):
        date, time = (value, datetime.time()) if isinstance(value, datetime.date) else (datetime.date.min, value)
        value = datetime.datetime.combine(date, time)
    codes = [token.lower() for token in tokens]
    units = [(place, code.lstrip("[")[0]) for place, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+\]?", code)]
    letters = f" {''.join(letter for _, letter in units)} "
    minutes = {place for at, (place, _) in enumerate(units) if re.match("hm.|.ms", letters[at : at + 3])}
    hour = (value.hour % 12 or 12) if {"am/pm", "a/p"} & set(codes) else value.hour
    month = calendar.month_name[value.month]
    day = calendar.day_name[value.weekday()]
    names = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": day[:3], "dddd": day}
    names |= {"am/pm": "AM" if value.hour < 12 else "PM", "a/p": "A" if value.hour < 12 else "P"}
    numbers = {"m": value.month, "d": value.day, "h": hour, "s": value.second}

    def show(place: int, code: str) -> str:
        if code in names:
            return names[code]
        if whole := re.fullmatch(r"\[([hms])\1*\]", code):
            return str(int(elapsed.total_seconds() // {"h": 3600, "m": 60, "s": 1}[whole[1]])).zfill(len(code) - 2)
        if code[0] == "y":
            return str(value.year)[-2 if len(code) < 3 else 0 :]
        if code[0] in numbers:
            return str(value.minute if place in minutes else numbers[code[0]]).zfill(len(code))
        if code == "0" and "." in codes[:place]:
            return f"{value.microsecond:06}".ljust(place, "0")[codes[place::-1].index(".") - 1]
        return _literal(tokens[place])

    return "".join(show(place, code) for place, code in enumerate(codes))

"""Dates as people write them. A date counts only if it has a day, a month and a year."""

import datetime
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from graftlm.core.cells import Formatted

LANGUAGES = ["en", "de", "fr", "es", "it", "pt", "nl", "pl", "sv", "da", "tr", "ru", "uk", "cs"]
_TIME = r"(?:(?:T|,? | at )\d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[AaPp][Mm]|Z|UTC|[+-]\d\d:?\d\d)?)?"
_YEAR_FIRST = re.compile(rf"(\d{{4}})(?:([-/.])(\d\d?)\2|年(\d\d?)月)(\d\d?)日?{_TIME}", re.ASCII)
# With points and a short year, a version such as 1.2.10 would pass for a date.
_YEAR_LAST = re.compile(rf"(?!\d\.\d\d?\.\d\d$|\d\d\.\d\.\d\d$)(\d\d?)([-/.])(\d\d?)\2(\d{{4}}|\d\d){_TIME}", re.ASCII)
_WORD, _DAY = r"[^\W\d]{3,}\.?", r"\d\d?(?:\.|st|nd|rd|th|er|º)?"
_NAMED = re.compile(
    rf"(?:{_WORD},? )?(?:{_DAY}[ -](?:de |of )?{_WORD},?[ -](?:de )?(?:\d\d){{1,2}}|{_WORD} {_DAY},? \d{{4}}){_TIME}"
)


def read_date(cell: Any, day_first: bool = True) -> datetime.date | None:
    """`day_first` decides only where both orders give a date."""
    readings = readings_of(cell)
    return readings.get(day_first) or next(iter(readings.values()), None)


def readings_of(cell: Any) -> dict[bool | None, datetime.date]:
    """Returns a cell's date under True if the day may come first, under False if the month may, or else under None."""
    value = cell.value if isinstance(cell, Formatted) else cell
    if not isinstance(value, datetime.date):
        return _read(" ".join(value.split())) if isinstance(value, str) and 6 <= len(value) <= 60 else {}
    date = datetime.date(value.year, value.month, value.day)
    typed = _read(str(cell)) if isinstance(cell, Formatted) else {}
    return {order: date for order in typed if typed[order] == date} or {None: date}


def day_comes_first(cells: Iterable[Any]) -> bool | None:
    """Returns the order that most cells prove. It is None if they prove none, although it matters."""
    votes, matters = 0, False
    for cell in cells:
        readings = readings_of(cell)
        votes += (True in readings) - (False in readings)
        matters |= len(set(readings.values())) > 1 and "." not in cell[:6]  # With points, the day comes first.
    return votes > 0 if votes else None if matters else True


@lru_cache(2**16)
def _read(text: str) -> dict[bool | None, datetime.date]:
    orders: dict[bool | None, tuple[int, int, int]] = {}
    if match := _YEAR_FIRST.fullmatch(text):
        orders[None] = int(match[1]), int(match[3] or match[4]), int(match[5])
    elif match := _YEAR_LAST.fullmatch(text):
        first = int(match[1])
        second = int(match[3])
        year = int(match[4])
        year += 0 if len(match[4]) == 4 else 2000 if year < 69 else 1900
        orders = {True: (year, second, first), False: (year, first, second)}
    elif _NAMED.fullmatch(text):
        import dateparser

        settings: Any = {"STRICT_PARSING": True, "PARSERS": ["absolute-time"], "DATE_ORDER": "DMY"}
        found = dateparser.parse(text, languages=LANGUAGES, settings=settings)
        return {None: found.date()} if found else {}
    dates = {}
    for order, parts in orders.items():
        with suppress(ValueError):
            dates[order] = datetime.date(*parts)
    return dates

"""How a language names units, currencies, months and large numbers, by Babel's CLDR data. Pint converts the units.

A unit is "KIND-NAME", such as "mass-pound" or "money-GBP". A name stands for a set of them, as "pounds" does.
"""

from collections import defaultdict
from functools import cache
from typing import Any

import regex
from babel import Locale, localedata
from babel.core import get_global
from babel.numbers import get_currency_symbol

Units = frozenset[str]

# CLDR has many more, whose names are mostly ordinary words: point, item, bar, drop, night.
_EVERYDAY = regex.compile(
    r"(?:length|area|volume|mass)-(?:square-|cubic-)?(?:kilo|centi|milli|micro|nano|deci)?"
    r"(?:meter|mile|yard|foot|inch|hectare|acre|liter|gallon|cup|fluid-ounce|gram|pound|ounce|ton|tonne|t\w+spoon)"
    r"|duration-(?:year|month|week|day|hour|minute|second|millisecond)|temperature-(?:celsius|fahrenheit)"
    r"|(?:digital|power|frequency|electric|energy)-\w*(?:byte|bit|watt|watt-hour|horsepower|hertz|ampere|joule)"
    r"|speed-\w+-per-\w+|concentr-percent|energy-kilocalorie|electric-volt"
)
# People write these, and CLDR lacks them. Each has the names that it stands for.
_SIGNS = {"$": "dollar,peso,R$", "¥": "yen,yuan", "rs": "rupee", "l": "L", "C": "°c", "F": "°f", "℃": "°c", "℉": "°f"}
_SIGNS |= {"°": "°c,°f", "″": "in", '"': "in", "mcg": "μg", "kilo": "kg", "oz": "fl oz", "kmh": "km/h"}
_SIGNS |= {"c": "°c", "′": "ft"}
_ENGLISH = {"degree": "°", "celsius": "C", "fahrenheit": "F", "pct": "%", "sqft": "ft2", "sqm": "m2", "kph": "km/h"}
_ENGLISH |= {"ounce": "oz", "ounces": "oz", "ton": "t", "tons": "t", "calorie": "kcal"}
_SAME_SIGN = str.maketrans("º²³", "°23")
# Many other names of currencies are words, as in `fee_all` and `games_won`.
_PLAIN_MONEY = regex.compile(
    r"usd|eur|gbp|jpy|cny|inr|chf|cad|aud|nzd|brl|mxn|krw|sek|nok|dkk|pln|(?:dollar|euro|rupee)s?|yen|.*\p{Sc}"
)
_PRICES = {"price", "cost", "fee"}


def fold(name: str) -> str:
    """Only a single letter's case matters: 5 g is a weight, and 5G is none."""
    name = regex.sub(r"[\s.-]+", " ", name).strip().translate(_SAME_SIGN).replace("° ", "°")
    return name.casefold() if len(name) > 1 else name


def kind(unit: str) -> str:
    return unit.partition("-")[0]


def _locale(language: str) -> Locale:
    return Locale.parse(language) if localedata.exists(language) else Locale("root")


@cache
def unit_names(language: str) -> dict[str, Units]:
    """Maps folded names to their units. Every language has the international signs, such as kg, lb and USD."""
    names, english = defaultdict[str, set[str]](set), Locale("en")
    uses = (use for territory in get_global("territory_currencies").values() for use in territory)
    tender = {code for code, _, end, is_tender in uses if is_tender and not end}
    for locale in (english, Locale("en", "GB") if language == "en" else _locale(language)):
        data = locale._data  # Babel only formats with these tables, and has no public way to list them.
        for unit in filter(_EVERYDAY.fullmatch, data["unit_patterns"]):
            for width in ("short",) if locale is english and language != "en" else ("long", "short"):
                for form, pattern in data["unit_patterns"][unit].get(width, {}).items():
                    if form != "per":
                        names[fold(pattern.replace("{0}", ""))].add(unit)
        for code in tender:
            spelled = [*data["currency_names_plural"].get(code, {}).values()]
            ends = (-1,) if locale.language == "en" else (0, -1)  # The noun of "US dollars" or "dollars américains".
            nouns = [regex.split(r"[\s-]", name)[end] for name in spelled for end in ends]
            for name in (code, locale.currency_symbols.get(code, code), *spelled, *nouns):
                names[fold(name)].add(f"money-{code}")
    names.pop("c", None)  # It is a cup in CLDR, and Celsius in a column's name.
    for sign, meanings in (_SIGNS | _ENGLISH if language == "en" else _SIGNS).items():
        names[sign] = names[sign].union(*(names[fold(meaning)] for meaning in meanings.split(",")))
    plurals = {f"{name}s": units for name, units in names.items() if len(name) > 1 and language == "en"}
    if language != "en":
        del names["in"]
    return {name: frozenset(units) for name, units in (plurals | names).items() if name and units}


def column_units(name: str, language: str) -> tuple[list[str], str, Units]:
    """Returns the words before the unit that ends a column's name, that unit as it is written, and what it may be.

    A rate has none: the last word of "dose mg kg" or "price kg" is not what the number counts.
    """
    words = regex.findall(r"[^\s()\[\],]+", name)
    for start in range(max(0, len(words) - 3), len(words)):
        if units := _named(written := " ".join(words[start:]), language):
            last = words[start - 1] if start else "in"
            is_price = _PRICES.intersection(words) and {"money", "concentr"}.isdisjoint(map(kind, units))
            if is_price or "per" in words[:start] or (last not in ("in", "min") and _named(last, language)):
                break
            return words[:start], written, units
    return words, "", frozenset()


def _named(name: str, language: str) -> Units:
    known = (unit_names(each).get(fold(form)) for each in (language, "en") for form in (name, name.upper()))
    return frozenset(
        unit for unit in next(filter(None, known), ()) if kind(unit) != "money" or _PLAIN_MONEY.fullmatch(name)
    )


def with_unit(name: str, value: str) -> tuple[str, str]:
    """Moves a sure unit from an English name to its number. That of "price min" or "built in" is not sure."""
    words, written, units = column_units(name, "en")
    if not words or len(written) < 2 or written == "in" or kind(min(units)) == "duration":
        return name, value
    is_code = f"money-{written.upper()}" in units
    value = f"{get_currency_symbol(written.upper(), 'en')}{value}" if is_code else f"{value} {written}"
    return " ".join(words).removesuffix(" in"), value


@cache
def scale_names(language: str) -> dict[str, int]:
    """Maps "million", "Mio." and "万", folded, to their numbers."""
    names = {"k": 10**3, "m": 10**6, "M": 10**6, "bn": 10**9}
    if language == "en":
        names |= {"hundred": 100, "dozen": 12, "lakh": 10**5, "crore": 10**7, "mn": 10**6, "b": 10**9}
    for forms in _locale(language).compact_decimal_formats.values():
        for size, form in (entry for sizes in forms.values() for entry in sizes.items()):
            if zeros := form.pattern.count("0"):
                names[fold(regex.sub("[0']", "", form.pattern.partition(";")[0]))] = int(size) // 10 ** (zeros - 1)
    return {name: size for name, size in names.items() if name}


@cache
def month_names(language: str) -> dict[str, int]:
    months = _locale(language).months
    forms = (months[use][width] for use in ("format", "stand-alone") for width in ("wide", "abbreviated"))
    return {fold(name): month for form in forms for month, name in form.items()}


@cache
def _registry() -> Any:
    import pint  # It is slow to start, and most texts convert nothing.

    return pint.UnitRegistry()


@cache
def _line(unit: str, to: str) -> tuple[float, float]:
    source, target = (regex.sub("(?<=fluid|watt) ", "_", " ".join(each.split("-")[1:])) for each in (unit, to))
    zero, one = (_registry().Quantity(value, source).to(target).magnitude for value in (0, 1))
    return zero, one - zero


def convert(value: float, unit: str, to: str) -> float | None:
    """Returns None if one unit is no fixed amount of the other."""
    if unit == to:
        return value
    if kind(unit) != kind(to) or kind(unit) == "money" or unit.endswith("volt") != to.endswith("volt"):
        return None
    zero, slope = _line(unit, to)
    return zero + slope * value

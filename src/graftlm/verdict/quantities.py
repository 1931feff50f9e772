"""Settles what is exact: numbers with their units and their columns, dates, and symbols that are part of a value.

Each problem is certain. So a number that may have been counted or worked out from the evidence is left to the judge.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations

import regex

from graftlm.core.result import Problem
from graftlm.facts import sentences
from graftlm.facts.rows import RowFacts
from graftlm.facts.words import Span, name_in_words, without_markup
from graftlm.verdict.amounts import CLOCK, NEAR, Amount, Figure, amounts, dates, knows_number_words
from graftlm.verdict.units import Units, column_units, convert, fold, kind, scale_names, unit_names

COUNTED = 12  # A bare whole number up to this may be a count of things that the evidence lists.
SUMMED = 8  # Among more numbers than this, some sum or difference fits almost any wrong number.
OFTEN_SPELLED = (*range(20), *range(20, 101, 10))  # Prose may have these in words that text2num does not know.
ROUNDED, ROUGHLY = 0.1, 0.2  # The share by which a rounded number may be off, and one that the text calls rough.
# The pools of all numbers; of those with no unit; of those that are no cell of their own; of sums' terms; and of
# the numbers that the evidence may give without their digits.
ANY, BARE, UNNAMED, TERMS, POSSIBLE = "any", "bare", "unnamed", "terms", "possible"

# A symbol after a code or before a number: A+, C#, <4.
_MARKED = regex.compile(
    r"(?<![\w+#-])(?P<base>\p{Lu}{1,3})(?P<mark>\+\+?|#|[-−](?! (?:and|or|to) ))(?![\w+#-])"
    r"|(?<![-=]|</?\w{1,9})(?P<mark>[<>≤≥])=? ?\p{Sc}?(?P<base>\d+(?:[.,]\d+)?)"
)
_SAME_MARK = str.maketrans("−≤≥", "-<>")
# A bound, a scale's top, a name such as CO2 and a manner of speaking state no amount.
_VAGUE = regex.compile(r"(?<=[<>≤≥]=? ?|\d ?/ ?)|(?<=\p{Lu}-?)\d\d?(?!\d)|[\d,.]+\+")
_ENGLISH_BEFORE_VAGUE = regex.compile(r"(?ri)\b(?:than|over|under|above|below|least|up to|within|out of|per) ")
_ENGLISH_IDIOM = regex.compile(r"\d+0'?s\b|\w+[ -]centur|24/7|24[ -]hours?|\w+ days (?:a|per) week|100 ?%")
_ENGLISH_ROUGH = regex.compile(r"(?ri)(?:~|\b(?:about|around|approx\w*\.?|roughly|nearly|almost|some|close to)) ?")
_ENGLISH_DIMENSIONS = {"wide": "width", "high": "height", "tall": "height", "long": "length", "deep": "depth"}
_FIGURATIVE = {10**power for power in range(13)}  # "A million reasons" are not counted.
_LIST_NUMBER = regex.compile(r"(?<=(?:^|[\n.:])[ (]{0,8})\d{1,2}[.)] ")
_CODE = regex.compile(r"\d(?:[ ().-]{0,2}\d){6,}")  # A telephone number may be grouped in any way.
_COUNT_WORDS = {"number", "num", "no", "of", "count", "in"}  # They leave what a column's name is about as it is.
_WORD_AFTER = regex.compile(r"[ -]{1,3}([\p{L}\p{M}]++)(?!:| +\p{Sc}?\d)")  # It may label the next number.
_WORD_BEFORE = regex.compile(r"(?r)\b([\p{L}\p{M}]+)(?:: ?| (?:of|is|was) )")


@dataclass(frozen=True)
class Excerpt:
    """Where the evidence gives a value, and in which words."""

    column: str | None
    quote: str

    def contradicts(self, text: str, span: Span) -> Problem:
        message = f"The text has {text[slice(*span)]!r}, where {self.column or 'an input'} has {self.quote!r}."
        return Problem("contradicted", self.column, span, message)


class Given:
    """The evidence's numbers. Each lies in several pools: that of its unit, those of its column's words, and so on."""

    def __init__(self, row: RowFacts, background: Sequence[str], language: str) -> None:
        self.pools: dict[str, dict[float, Excerpt]] = defaultdict(dict)
        self.units: set[str] = set()
        self.dates: dict[tuple[int, int], dict[int, Excerpt]] = defaultdict(dict)
        self.marks: dict[str, dict[str, Excerpt]] = defaultdict(dict)
        self.columns: dict[str, list[Excerpt | None]] = defaultdict(list)  # By each word of their names.
        names = [name_in_words(fact.relation or fact.key or fact.column) for fact in row.facts]
        stated = [f.value for name, f in zip(names, row.facts, strict=True) if name.endswith(("unit", "currency"))]
        lent = frozenset(unit for value in stated for unit in unit_names(language).get(fold(value), ()))
        scales = scale_names(language) | {"cent": 0.01, "pence": 0.01}
        for name, fact in zip(names, row.facts, strict=True):
            words, written, units = column_units(name, language)
            found, nouns = amounts(fact.value, language), [w for w in words or [written] if w not in _COUNT_WORDS]
            is_number = len(found) == 1 and found[0].span == (0, len(fact.value))
            for noun in nouns:
                self.columns[noun].append(Excerpt(fact.column, fact.value) if is_number and len(nouns) == 1 else None)
            for word in regex.findall(r"\p{L}+", name) if is_number else ():
                if scale := scales.get(word) or scales.get(word.removesuffix("s")):  # As in `salary_k`.
                    found[0].readings.append(replace(first := found[0].readings[0], value=first.value * scale))
            if fact.is_code:
                self.marks[fact.value][""] = Excerpt(fact.column, fact.value)
            pools = [f"column {noun}" for noun in nouns] if is_number else [UNNAMED]
            is_sure = set(map(kind, units)) == {"money"}
            self._read(
                fact.value, found, language, fact.column, pools, units or lent, is_sure, written or "/".join(stated)
            )
        columns, possible = {cell: column for column, cell in row.cells.items()}, list[float]()
        for prose in (*row.prose, *background):
            for each in {language, "en" if language == "en" else sentences.language(prose)}:
                self._read(prose, amounts(prose, each), each, columns.get(prose), [UNNAMED])
                possible += () if knows_number_words(each) else OFTEN_SPELLED
        possible += _derived(sorted(self.pools[TERMS]), {*self.pools["concentr-percent"], *self.pools[BARE]})
        self.pools[POSSIBLE] = dict.fromkeys(possible, Excerpt(None, ""))
        # The names of columns and keys hold numbers too.
        record = " ".join(map(" ".join, row.cells.items()))
        self.codes = set(_CODE.findall(record))
        for digits in regex.findall(r"(?<!\d[.,]?|\\u)\d{1,30}(?![.,]?\d)", record):
            if float(digits) not in self.pools[ANY] and -float(digits) not in self.pools[ANY]:
                self._add(float(digits), Excerpt(None, digits), [ANY, BARE, UNNAMED])
        self._sorted = {name: sorted(pool) for name, pool in self.pools.items()}

    def _read(
        self,
        text: str,
        found: list[Amount],
        language: str,
        column: str | None,
        pools: list[str],
        units: Units = frozenset(),
        is_sure: bool = False,
        written: str = "",
    ) -> None:
        """`units` hold for a number that has none. Unless they are sure, they rule out only others of their kind."""
        in_dates = set[int]()
        for span, days in (date for each in {language, "en"} for date in dates(text, each)):
            in_dates.update(range(*span))
            for year, month, day in days:
                self.dates[month, day][year] = source = Excerpt(column, text[slice(*span)])
                for part in (year, year % 100, month, day):
                    self._add(part, source, [ANY, BARE])
        for amount in found:
            own_pools = [ANY] if amount.span[0] in in_dates and amount.readings[0].value < 32 else [ANY, TERMS, *pools]
            for reading in (*amount.readings, *map(Figure, amount.parts)):
                own, quote = reading.units or units, text[slice(*amount.span)]
                source = Excerpt(column, f"{quote} {written}" if own and not reading.units else quote)
                unsure = [] if reading.units or is_sure else [f"unless {kind(unit)}" for unit in own] or [BARE]
                self.units.update(own)
                self._add(reading.value, source, CLOCK if own == CLOCK else [*own, *unsure, *own_pools])
                if 0 < abs(reading.value) <= 1:  # A share may be stated in percent.
                    self._add(reading.value * 100, source, [ANY, "concentr-percent", *pools])
        for marked in _MARKED.finditer(text):
            self.marks[marked["base"]][marked["mark"].translate(_SAME_MARK)] = Excerpt(column, marked[0])

    def _add(self, value: float, source: Excerpt, pools: Iterable[str]) -> None:
        for pool in pools:
            self.pools[pool].setdefault(value, source)

    def find(self, pool: str, value: float, slack: float = 0) -> Excerpt | None:
        values, slack = self._sorted.get(pool, []), slack + abs(value) * 1e-12
        place = bisect_left(values, value - slack)
        return self.pools[pool][values[place]] if place < len(values) and values[place] <= value + slack else None

    def gives(self, reading: Figure, slack: float) -> bool:
        """Whether the evidence has the number in the same unit, in none, or in one that converts to it."""
        other_kinds = set(map(kind, self.units)) - set(map(kind, reading.units))
        pools = [BARE, *reading.units, *(f"unless {each}" for each in other_kinds)] if reading.units else [ANY]
        if any(self.find(pool, reading.value, slack) for pool in (CLOCK if reading.units == CLOCK else pools)):
            return True
        slack = max(slack, abs(reading.value) * ROUNDED / 4)  # People convert by rules of thumb.
        for unit, to in ((unit, to) for unit in reading.units for to in self.units - reading.units):
            middle, high = convert(reading.value, unit, to), convert(reading.value + slack, unit, to)
            if middle is not None and high is not None and self.find(to, middle, high - middle):
                return True
        return False


def wrong_quantities(text: str, row: RowFacts, background: Sequence[str], language: str) -> list[Problem]:
    text = without_markup(text)
    found, marks = amounts(text, language), [*_MARKED.finditer(text)]
    if not found and not marks:
        return []
    given = Given(row, background, language)
    settled: dict[Span, Excerpt | None] = {m.span(): None for m in _CODE.finditer(text) if _regroups(m[0], given.codes)}
    settled.update(_settled_dates(text, given, language))
    for marked in marks:
        if (known := given.marks.get(marked["base"])) and marked["mark"].translate(_SAME_MARK) not in known:
            source = next(iter(known.values()))
            if not regex.search(rf"(?<!\w){regex.escape(source.quote)}(?![\w+#−-])", text):  # "C and C++" has both.
                settled[marked.span()] = source
    problems = [source.contradicts(text, span) for span, source in settled.items() if source]
    places = {place for span in settled for place in range(*span)}
    for amount in found:
        if places.isdisjoint(range(*amount.span)) and not _LIST_NUMBER.match(text, amount.span[0]):
            problems += filter(None, [_wrong_amount(text, amount, given, language == "en")])
    return sorted(problems, key=lambda problem: problem.span or ())


def _regroups(code: str, codes: set[str]) -> bool:
    """One of the two may lack a country's prefix."""
    own, *others = (regex.sub(r"^0+|\D", "", each) for each in (code, *codes))
    return code not in codes and any(own.endswith(other) or other.endswith(own) for other in others if other)


def _derived(terms: list[float], percents: set[float]) -> Iterator[float]:
    """Yields what two numbers give: a share, a total, a saving, a change in percent, or an age."""
    for share, whole in permutations(terms, 2) if len(terms) <= SUMMED else ():
        if (percent := share * 100 if share < 1 else share) in percents and 0 < percent < 100:
            yield from (whole * part / 100 for part in (percent, 100 - percent, 100 + percent))
    for low, high in combinations(terms, 2) if len(terms) <= SUMMED else ():
        if _is_year(Figure(low)) and _is_year(Figure(high)):
            yield high - low - 1
        if 0 < high / 10 < low:
            yield from (high + low, high - low, 100 * (high - low) / high, 100 * (high - low) / low)


def _settled_dates(text: str, given: Given, language: str) -> Iterator[tuple[Span, Excerpt | None]]:
    """Yields each date that the evidence gives or contradicts, with what contradicts it."""
    for span, days in dates(text, language):
        known = [(year, given.dates.get((month, day), {})) for year, month, day in days]
        if any(year in years for year, years in known):
            yield span, None
        elif not any(years and (not year or 0 in years) for year, years in known):
            _, month, day = days[0]
            others = known[0][1] or given.dates.get((day, month)) or next(iter(given.dates.values()), {})
            if others and not given.find(UNNAMED, day):  # "March 5 and 6" gives March 6.
                yield span, next(iter(others.values()))


def _wrong_amount(text: str, amount: Amount, given: Given, english: bool) -> Problem | None:
    (start, end), first = amount.span, amount.readings[0]
    if (amount.is_spelled and first.value == 1) or (english and _ENGLISH_IDIOM.match(text, start)):
        return None  # One is also a pronoun or an article.
    before, kinds = text[max(0, start - NEAR) : start], set(map(kind, first.units))
    slacks = {reading: _slack(reading, before, english) for reading in amount.readings}
    is_given = any(given.gives(*entry) for entry in slacks.items())
    if amount.parts and not is_given and not (first.units == CLOCK and given.units >= CLOCK):
        hours = (first.value / 60, first.value // 60 * 100 + first.value % 60) if first.units == CLOCK else ()
        is_given = all(given.find(ANY, part) or not part for part in amount.parts)
        is_given |= any(given.find(ANY, each) for each in hours)  # A cell may have 17 or 1700 for 5 pm.
    is_bound = is_vague(text, amount, english)
    is_converted = is_given and not given.find(ANY, first.value)
    is_possible = given.find(POSSIBLE, first.value, slacks[first])

    near = () if is_bound or is_converted else _nouns(text, amount, english, bool(is_given or is_possible))
    nouns = [noun for noun in near if given.columns[noun]]
    pools = [UNNAMED, *(f"column {noun}" for noun in nouns)]
    is_elsewhere = nouns and not any(given.find(pool, each.value, slacks[each]) for pool in pools for each in slacks)
    is_below = english and "below" in text[end : end + NEAR]
    if is_elsewhere and not is_below and len(given.columns[nouns[0]]) == 1 and (source := given.columns[nouns[0]][0]):
        return source.contradicts(text, amount.span)
    if is_given:
        return None
    if source := given.find(ANY, -first.value):  # "It fell by 5" states -5, but "5 °C" does not.
        is_degrees = english and "temperature" in kinds and not is_below
        return source.contradicts(text, amount.span) if first.value < 0 or is_degrees else None
    for unit in sorted(given.units, key=lambda unit: (kind(unit) not in kinds, unit)):
        if (source := given.find(unit, first.value)) and (kind(unit) in kinds or not amount.is_spelled):
            return source.contradicts(text, amount.span)
    is_count = not kinds and (first.value in range(COUNTED + 1) or (amount.is_spelled and first.value in _FIGURATIVE))
    is_period = amount.is_spelled and kinds == {"duration"}  # It may be counted from dates, or from days' names.
    if is_bound or is_count or is_period or is_possible:
        return None
    return Problem("unsupported", None, amount.span, f"No input gives {text[start:end]!r}.")


def is_vague(text: str, amount: Amount, english: bool) -> bool:
    start = amount.span[0]
    return bool(
        _VAGUE.match(text, start) or (english and _ENGLISH_BEFORE_VAGUE.match(text, max(0, start - NEAR), start))
    )


def _slack(reading: Figure, before: str, english: bool) -> float:
    """Returns how far the evidence's number may be from this one."""
    size = abs(reading.value)
    if reading.units == CLOCK or _is_year(reading):  # No one rounds a time or a year.
        return 0
    if english and _ENGLISH_ROUGH.match(before):
        return max(size * ROUGHLY, reading.step / 2)
    if not english and size % 10 == 0:  # The word for "about" is not known here.
        return size * ROUNDED / 2
    return min(reading.step / 2, size * ROUNDED)


def _nouns(text: str, amount: Amount, english: bool, has_source: bool) -> Iterator[str]:
    """Yields the words that may name the number's column: "3 bedrooms", "80 cm wide", "a width of 80 cm".

    The word before is too weak to overrule a source: "it bears a weight of 120 kg" states a capacity.
    """
    (start, end), dimensions = amount.span, _ENGLISH_DIMENSIONS if english else {}
    after = _WORD_AFTER.match(text, end, end + NEAR)
    if after and (after[1] in dimensions or not (amount.readings[0].units or _is_year(amount.readings[0]))):
        noun = dimensions.get(after[1], after[1]).casefold()
        yield from (noun, f"{noun}s")  # A "3-bedroom flat" counts `bedrooms`, but "10 floors" is no `floor`.
    if not has_source and (before := _WORD_BEFORE.match(text, max(0, start - NEAR), start)):
        yield before[1].casefold()


def _is_year(reading: Figure) -> bool:
    return not reading.units and 1700 < reading.value < 2100

"""Settles whose figure a number is, where a row lists named records, such as branches, players or an order's lines.

Judges are poor at this. A number is said of the records that were last named in each list, or of one that follows it
in its clause. The words after it tell which of their figures it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import regex

from graftlm.core.result import Problem
from graftlm.facts.rows import Fact, RowFacts
from graftlm.facts.words import Span, name_in_words, sentences_at, without_markup, word_spans, words
from graftlm.verdict.amounts import Amount, amounts
from graftlm.verdict.quantities import COUNTED, is_vague
from graftlm.verdict.wording import is_prose, record_in

_NOUNS = regex.compile(r"(?:[ -](?!(?:and|or|in|on|of|to|for|with)\b)\p{L}+){0,3}")
_CLAUSE = regex.compile(r"[^,;.!?\n]* (?:from|by) \S+|(?:(?! (?:and|while|but) )[^,;.!?\n])*")
_SECOND = regex.compile(r"(?<=\d\p{Pd})")  # The second number of a score may be that of someone unnamed.


@dataclass(frozen=True, eq=False)
class Record:
    column: str
    group: int  # The records of one list have the same.
    name: str
    figures: dict[str, float]

    def keys_with(self, nouns: set[str]) -> list[str]:
        """Returns the keys that have one of these nouns, or all if there is none."""
        return [key for key in self.figures if not nouns or nouns & _nouns(key)]


@dataclass(frozen=True)
class _Mention:
    span: Span
    records: set[Record]  # A surname may be that of several.


def records_of(row: RowFacts, language: str) -> list[Record]:
    """A record's name is its first short text that starts with a capital. A lone record has nothing to confuse."""
    found = list[Record]()
    for column, cell in row.cells.items():
        for items in _lists(record_in(cell)):
            group = len(found)
            for item in items:
                texts = {name_in_words(key): str(each) for key, each in item.items() if type(each) in (str, int, float)}
                numbers = {key: amounts(text, language) for key, text in texts.items() if not is_prose(text)}
                figures = {key: some[0].readings[0].value for key, some in numbers.items() if len(some) == 1}
                if name := next((texts[key] for key in numbers if texts[key][:1].isupper()), None):
                    found.append(Record(column, group, name, figures))
    return found if len(found) > 1 else []


def _lists(value: Any) -> Iterator[list[dict[str, Any]]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        yield value
    elif isinstance(value, dict):
        yield from (items for each in value.values() for items in _lists(each))


def _mentions(text: str, records: Sequence[Record]) -> list[_Mention]:
    found, names = list[_Mention](), {record: words(record.name) for record in records}
    for word, (start, end) in zip(words(text), word_spans(text), strict=True):
        if len(word) > 1 and word.isalpha() and (named := {each for each in records if word in names[each]}):
            if found and start - found[-1].span[1] <= 1 and named & found[-1].records:
                found[-1] = _Mention((found[-1].span[0], end), named & found[-1].records)
            else:
                found.append(_Mention((start, end), named))
    return found


def about_named(claim: str, records: Sequence[Record], passages: Sequence[str]) -> str:
    """Returns the passages of the records that an English claim names, and how those compare in the figures it quotes.

    A judge cannot compare numbers, so without this it would never accept that one of them won, or sold the most.
    """
    named = {record for mention in _mentions(claim, records) for record in mention.records}
    quoted, found = {amount.readings[0].value for amount in amounts(claim, "en")}, list[str]()
    for record in filter(named.__contains__, records):
        found += [each for each in passages if f": {record.name};" in each or f": {record.name}." in each]
        for key, value in ((key, value) for key, value in record.figures.items() if value in quoted):
            rivals = [each for each in records if each.group == record.group and key in each.figures]
            behind = [each for each in rivals if each.figures[key] < value]
            found += [f"\n{record.name} has the most {key}."] * (len(behind) == len(rivals) - 1 > 1)
            for other in (each for each in behind if each in named and each.figures[key] in quoted):
                both = f"{value:.15g} to {other.figures[key]:.15g}"
                found.append(f"\nIn {key}, {record.name} is ahead of {other.name}, {both}.")
    return "".join(dict.fromkeys(found))


def misplaced_figures(text: str, row: RowFacts, language: str) -> list[Problem]:
    records, text, problems = records_of(row, language), without_markup(text), []
    for amount, owners, nouns in _said(text, records, language):
        value, (start, end) = amount.readings[0].value, amount.span
        is_figure = nouns or (value > COUNTED and any(value in each.figures.values() for each in records))
        is_open = (amount.is_spelled and value == 1) or _SECOND.match(text, start)
        if is_figure and not (is_open or is_vague(text, amount, language == "en") or _is_theirs(amount, owners, nouns)):
            said, names = text[start:end] + _after(text, end), " or ".join(each.name for each in owners)
            message = f"No input gives {said!r} for {names}."
            problems.append(Problem("unsupported", owners[-1].column, amount.span, message))
    return problems


def stated_figures(text: str, row: RowFacts, language: str) -> dict[Fact, bool]:
    """Returns whether the text states each of the row's facts that is a record's name or figure."""
    records, text = records_of(row, language), without_markup(text)
    named = {record for mention in _mentions(text, records) for record in mention.records}
    said = {
        (owner, key)
        for amount, owners, nouns in _said(text, records, language)
        for owner in owners
        for key in owner.keys_with(nouns)
        if _matches(amount, owner.figures[key])
    }
    found = dict[Fact, bool]()
    for fact in row.facts if records else ():
        key, values = name_in_words(fact.key), [amount.readings[0].value for amount in amounts(fact.value, language)]
        own = [each for each in records if each.column == fact.column]
        if bearers := [each for each in own if each.name == fact.value]:
            found[fact] = not named.isdisjoint(bearers)
        elif holders := [each for each in own if [each.figures.get(key)] == values]:
            found[fact] = any((each, key) in said for each in holders)
    return found


def _said(text: str, records: Sequence[Record], language: str) -> Iterator[tuple[Amount, list[Record], set[str]]]:
    """Yields each number that is said of some records, with those, and with the words of their keys that follow it."""
    mentions, latest, end = _mentions(text, records), dict[int, set[Record]](), 0
    keys = [_nouns(key) for key in {key for record in records for key in record.figures}]
    in_names = {word for record in records for word in words(record.name)}

    def named(start: int, stop: int) -> set[Record]:
        return {record for each in mentions if start <= each.span[0] < stop for record in each.records}

    for amount in amounts(text, language) if mentions else ():
        new, end = named(end, amount.span[0]), amount.span[1]
        latest |= {group: {each for each in new if each.group == group} for group in {each.group for each in new}}
        owners = named(end, end + len(_after(text, end, _CLAUSE))).union(*latest.values())
        if not (nouns := _nouns(_after(text, end)) & set[str]().union(*keys)):
            owners = owners.union(*(named(*sentence) for sentence in sentences_at(text, [amount.span])))
        # The number may be part of a name or a key, as in "Model 3" and "the second quarter".
        number = f"{amount.readings[0].value:g}"
        if owners and number not in in_names and not any(number in key and nouns & key for key in keys):
            yield amount, sorted(owners, key=records.index), nouns


def _after(text: str, place: int, pattern: regex.Pattern[str] = _NOUNS) -> str:
    return found[0] if (found := pattern.match(text, place)) else ""


def _nouns(text: str) -> set[str]:
    return {word.removesuffix("s") for word in words(text)}


def _is_theirs(amount: Amount, owners: Sequence[Record], nouns: set[str]) -> bool:
    """Several records also have the sum and the differences of a figure."""
    for key in {key for owner in owners for key in owner.keys_with(nouns)}:
        some = [owner.figures[key] for owner in owners if key in owner.figures]
        if any(_matches(amount, value) for value in (*some, sum(some), *(a - b for a, b in permutations(some, 2)))):
            return True
    return False


def _matches(amount: Amount, value: float) -> bool:
    return any(abs(value - reading.value) <= reading.step / 2 for reading in amount.readings)

"""Settles whose figure a number is, where a row lists named records, such as branches, players or an order's lines.

Judges are poor at this. A number is said of the records that its sentence last named in each list, or of one that
follows it in its clause. The words after it tell which of their figures it is. What is doubtful is left to the judge.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import regex

from graftlm.core.result import Problem
from graftlm.facts.rows import Fact, RowFacts
from graftlm.facts.words import Span, is_filler, name_in_words, sentence_spans, without_markup, word_spans, words
from graftlm.verdict.amounts import Amount, amounts
from graftlm.verdict.quantities import COUNTED, is_vague
from graftlm.verdict.wording import is_prose, record_in

INFLECTED = 4  # A name of so many letters is also known with a short ending, such as that of a plural.
_NAMING = regex.compile(r"\b(?:name|title)$")
_PRONOUN = regex.compile(r"(?i)\b(?:s?he|they|his|her|their)\b")
_VALUE = regex.compile(r": ([^:;]+)(?:;|\.\Z)")  # As a record's passage has it.
_NOUNS = regex.compile(r"(?:[ -](?!(?:and|or|in|on|of|to|for|with)\b)\p{L}+){0,3}")
_CLAUSE = regex.compile(r"[^,;.!?\n]* (?:from|by)(?: [^\s,;.]+){1,2}|(?:(?! (?:and|while|but) )[^,;.!?\n])*")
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
    """Records need figures and names. A lone record has nothing to confuse."""
    found = list[Record]()
    for column, cell in row.cells.items():
        for items in _lists(record_in(cell)):
            group, records = len(found), list(map(_short_values, items))
            naming = _naming_key(records)
            for record in (each for each in records if naming in each):
                numbers = {key: amounts(text, language) for key, text in record.items() if key != naming}
                figures = {key: some[0].readings[0].value for key, some in numbers.items() if len(some) == 1}
                found.append(Record(column, group, record[naming], figures))
    return found if len(found) > 1 and any(each.figures for each in found) else []


def _short_values(item: dict[str, Any]) -> dict[str, str]:
    texts = {name_in_words(key): str(each) for key, each in item.items() if type(each) in (str, int, float)}
    return {key: text for key, text in texts.items() if text and not is_prose(text)}


def _naming_key(records: Sequence[dict[str, str]]) -> str:
    """It is called a name or a title, or else it is the only one whose values are all different words."""
    values = {key: [each[key] for each in records if key in each] for key in records[0]}
    worded = [key for key, some in values.items() if not any(map(str.isdigit, "".join(some)))]
    distinct = [key for key in worded if len(set(values[key])) == len(records)]
    named = [key for key in values if _NAMING.search(key)]
    return next(iter(named or distinct), "") if len(named or distinct) == 1 else ""


def _lists(value: Any) -> Iterator[list[dict[str, Any]]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        yield value
    elif isinstance(value, dict):
        yield from (items for each in value.values() for items in _lists(each))


def _mentions(text: str, records: Sequence[Record]) -> list[_Mention]:
    found, bearers = list[_Mention](), defaultdict[str, set[Record]](set)
    for record in records:
        for word in (word for word in words(record.name) if word.isalpha() and not is_filler(word, True)):
            bearers[word].add(record)
    for word, (start, end) in zip(words(text), word_spans(text), strict=True):
        forms = (word, *(form for form in (word[:-1], word[:-2], f"{word}s") if len(form) >= INFLECTED))
        if named := next((bearers[form] for form in forms if bearers[form]), None):
            if found and start - found[-1].span[1] <= 1 and named & found[-1].records:
                found[-1] = _Mention((found[-1].span[0], end), named & found[-1].records)
            else:
                found.append(_Mention((start, end), named))
    return found


def about_named(claim: str, records: Sequence[Record], passages: Sequence[str]) -> list[str] | None:
    """Returns the evidence for an English claim that names records. It lacks the others, which a judge mixes up.

    A judge cannot compare numbers either, so it is told who is ahead in the figures that the claim quotes.
    """
    named = {record for mention in _mentions(claim, records) for record in mention.records}
    if not named or _PRONOUN.match(claim):
        return None
    others = {each.name for each in records} - {each.name for each in named}
    found = [each for each in passages if others.isdisjoint(_VALUE.findall(each)) or _has_any(each, named)]
    quoted = {amount.readings[0].value for amount in amounts(claim, "en")}
    for record in filter(named.__contains__, records):
        for key, value in ((key, value) for key, value in record.figures.items() if value in quoted):
            rivals = [each for each in records if each.group == record.group and key in each.figures]
            behind = [each for each in rivals if each.figures[key] < value]
            found += [f"\n{record.name} has the most {key}."] * (len(behind) == len(rivals) - 1 > 1)
            for other in (each for each in behind if each in named and each.figures[key] in quoted):
                both = f"{value:.15g} to {other.figures[key]:.15g}"
                found.append(f"\nIn {key}, {record.name} is ahead of {other.name}, {both}.")
    return found


def _has_any(passage: str, records: set[Record]) -> bool:
    return any(record.name in passage for record in records)


def misplaced_figures(text: str, row: RowFacts, language: str) -> list[Problem]:
    """A number that the row also has outside its records, such as a total, may be meant as that."""
    if not (records := records_of(row, language)):
        return []
    inside, text, problems = {(each.column, key) for each in records for key in each.figures}, without_markup(text), []
    others = [*row.prose, *(fact.value for fact in row.facts if (fact.column, name_in_words(fact.key)) not in inside)]
    outside = {amount.readings[0].value for each in others for amount in amounts(each, language)}
    for amount, owners, nouns in _said(text, records, language):
        value, (start, end) = amount.readings[0].value, amount.span
        is_figure = nouns or (value > COUNTED and any(value in each.figures.values() for each in records))
        is_word = amount.is_spelled and (value == 1 or text[end : end + 1] == "-")  # As in "a three-point line".
        is_open = value in outside or is_word or _SECOND.match(text, start)
        if is_figure and not (is_open or is_vague(text, amount, language == "en") or _is_theirs(amount, owners, nouns)):
            said, names = text[start:end] + _after(text, end), " or ".join(each.name for each in owners)
            message = f"No input gives {said!r} for {names}."
            problems.append(Problem("unsupported", owners[-1].column, amount.span, message))
    return problems


def stated_figures(text: str, row: RowFacts, language: str) -> dict[Fact, bool]:
    """Returns whether the text states the records' names and figures, of those for which that is plain."""
    if not (records := records_of(row, language)):
        return {}
    text, found = without_markup(text), dict[Fact, bool]()
    named = {(record.column, record.name) for mention in _mentions(text, records) for record in mention.records}
    given = {(record.column, *figure) for record in records for figure in record.figures.items()}
    said = {
        (owner.column, key, owner.figures[key])
        for amount, owners, nouns in _said(text, records, language)
        for owner in owners
        for key in owner.keys_with(nouns)
        if _matches(amount, owner.figures[key])
    }
    written = amounts(text, language)
    for fact in row.facts:
        value = next((amount.readings[0].value for amount in amounts(fact.value, language)), 0)
        if (figure := (fact.column, name_in_words(fact.key), value)) in said or (fact.column, fact.value) in named:
            found[fact] = True
        elif figure in given and value not in (0, 1) and not any(_matches(amount, value) for amount in written):
            found[fact] = False  # A text may say "no" for 0, and "a" for 1.
    return found


def _said(text: str, records: Sequence[Record], language: str) -> Iterator[tuple[Amount, list[Record], set[str]]]:
    """Yields each number that is said of some records, with those, and with the words of their keys that follow it."""
    mentions, numbers, latest = _mentions(text, records), amounts(text, language), dict[int, set[Record]]()
    keys = [_nouns(key) for key in {key for record in records for key in record.figures}]
    in_names = {word for record in records for word in words(record.name)}

    def named(start: int, stop: int) -> set[Record]:
        return {record for each in mentions if start <= each.span[0] < stop for record in each.records}

    def by_list(some: set[Record]) -> dict[int, set[Record]]:
        return {group: {each for each in some if each.group == group} for group in {each.group for each in some}}

    for first, last in sentence_spans(text) if mentions else ():
        latest, end = latest if _PRONOUN.search(text, first, last) else {}, first
        for amount in (each for each in numbers if first <= each.span[0] < last):
            # After "In the match of A and B, A had", only A is meant.
            comma = max(end, text.rfind(",", end, amount.span[0]))
            before, after = named(end, comma), named(comma, amount.span[0])
            latest, end = latest | by_list(before | after) | by_list(after if after < before else set()), amount.span[1]
            owners = named(end, end + len(_after(text, end, _CLAUSE))).union(*latest.values())
            nouns = _nouns(_after(text, end)) & set[str]().union(*keys)
            owners |= set() if nouns or not owners else named(first, last)
            # The number may be part of a name or a key, as in "Model 3" and "the second quarter".
            number = f"{amount.readings[0].value:g}"
            if owners and number not in in_names and not any(number in key and nouns & key for key in keys):
                yield amount, sorted(owners, key=records.index), nouns
        latest |= by_list(named(end, last))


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

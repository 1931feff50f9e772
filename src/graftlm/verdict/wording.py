"""Puts a row into the sentences that a judge reads. English gets English sentences, and other languages NAME: VALUE."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import regex

from graftlm.facts.rows import Fact, Prose, RowFacts, as_json, facts_in
from graftlm.facts.words import NUMBER, ends_with_mark, name_in_words, sentence_spans, words
from graftlm.verdict.units import with_unit

SENTENCE_WORDS, LONG_WORDS = 4, 17  # A value is prose from this many words, with a full stop and without one.
_TRUTH = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_FLAGS = {"1": "yes", "0": "no"}
_CODES = ("N", "NO")  # Each may also be north, or Norway.
_VERB = regex.compile(r"(is|has|can|contains|includes|allows|needs|requires|supports) (.+)")


def record_in(cell: str) -> Any:
    return None if isinstance(cell, Prose) else as_json(cell)


def is_prose(value: str) -> bool:
    """Takes a value inside a record."""
    return " | " not in value and len(words(value)) >= (SENTENCE_WORDS if ends_with_mark(value) else LONG_WORDS)


def statement(name: str, value: str, english: bool) -> str:
    name = name_in_words(name).rstrip("?:")
    if not english:
        return f"{name}: {value}."
    if value.lower() == "none":
        return f"It has no {name}."
    if (truth := _TRUTH.get(value.lower())) is not None:
        verb, rest = found.groups() if (found := _VERB.fullmatch(name)) else ("is", name)
        return f"It {verb} {'' if truth else 'not ' if verb in ('is', 'can') else 'no '}{rest}."
    if NUMBER.fullmatch(value):
        name, value = with_unit(name, value)
    return f"The {name} is {value}."


def readings(fact: Fact, english: bool) -> list[str]:
    """A text that states the fact implies one of these. A name may be an adjective or a noun, and a 1 a count.

    Judges seldom find that a text says "The light is shade". They do tell "It has average rating" from its omission.
    """
    name, value = name_in_words(fact.relation or fact.key or fact.column), fact.value
    if fact.subject:
        return [f"The {name} of {fact.subject} is {value}." if english else f"{fact.subject}, {name}: {value}."]
    if english and value in _FLAGS:
        return [f"It has {value} {name}.", statement(name, _FLAGS[value], english)]
    if english and (truth := _TRUTH.get(value.lower())) is not None and not _VERB.match(name):
        noun = f"The {name} is {value}." if value in _CODES else f"It has {'' if truth else 'no '}{name}."
        return [statement(name, value, english), noun]
    if english and value.isalpha() and value.islower() and value not in _TRUTH:
        return [f"It has {value} {name}."]
    return [statement(name, value, english)]


def _passage(name: str, value: str, english: bool) -> str:
    if english and value in _CODES:
        return f" The {name_in_words(name)} is {value}. {statement(name, value, english)}"
    return f" {statement(name, f'{value} ({_FLAGS[value]})' if english and value in _FLAGS else value, english)}"


def passages_of(row: RowFacts, background: Sequence[str], english: bool) -> list[str]:
    """Each passage starts with the space or the line break that parts it from the one before."""
    passages = [passage for text in background for passage in sentences_of(text)]
    for name, cell in row.cells.items():
        column = row.own_name(name)
        if (record := record_in(cell)) is not None:
            passages += _record(column, record, english)
        elif isinstance(cell, Prose) or (facts := facts_in(column, cell)) is None:
            passages += sentences_of(f"{name_in_words(column)}: {cell}" if len(row.cells) > 1 else cell)
        elif any(fact.key or fact.relation for fact in facts):
            passages += _notation(facts, english)
        elif cell.strip():
            passages.append(_passage(column, cell.strip(), english))
    return passages


def sentences_of(prose: str) -> list[str]:
    ends = [0, *(end for _, end in sentence_spans(prose))]
    return [prose[start:end] if start else f"\n{prose[:end]}" for start, end in pairwise(ends)]


def _notation(facts: Sequence[Fact], english: bool) -> Iterator[str]:
    """The values of one key are one sentence."""
    values = defaultdict(list)
    for fact in facts:
        if fact.subject:
            yield f" {readings(fact, english)[0]}"
        elif not fact.relation:
            values[fact.key or fact.column].append(fact.value)
    yield from (_passage(name, ", ".join(some), english) for name, some in values.items())


def _record(name: str, record: Any, english: bool, depth: int = 0) -> Iterator[str]:
    """Keeps what belongs together in one passage: the values of an inner object, or a row of a grid."""
    if isinstance(record, dict):
        plain = {key: value for key, value in record.items() if depth and _is_plain(value)}
        if pairs := [f"{name_in_words(key)}: {_text(value)}" for key, value in plain.items() if value is not None]:
            yield f"\n{name_in_words(name)}: {'; '.join(pairs)}."
        for key in (key for key in record if key not in plain):
            yield from _record(
                f"{name} {key}" if depth and isinstance(record[key], dict) else key, record[key], english, depth + 1
            )
    elif not isinstance(record, list):
        if record is not None:
            yield from _value(name, _text(record), english)
    elif len(record) > 1 and all(isinstance(line, list) and all(map(_is_plain, line)) for line in record):
        yield from _grid([[_text(cell) for cell in line] for line in record])
    elif all(_is_plain(item) and " | " not in str(item) for item in record):
        yield from _value(name, ", ".join(map(_text, record)), english)
    else:
        yield from (passage for item in record for passage in _record(name, item, english, depth + 1))


def _value(name: str, value: str, english: bool) -> list[str]:
    if is_prose(value):
        return sentences_of(f"{name_in_words(name)}: {value}")
    facts = facts_in(name, value) or []
    if any(fact.subject for fact in facts):
        return list(_notation(facts, english))
    return [_passage(name, value, english)] if value else []


def _grid(lines: list[list[str]]) -> Iterator[str]:
    """The first line is a heading if its corner is empty, or if it has no number."""
    has_heading = lines[0][:1] == [""] or not any(map(NUMBER.fullmatch, lines[0]))
    heading, body = (lines[0], lines[1:]) if has_heading else ([], lines)
    for line in body:
        cells = (f"{name}: {cell}" if name else cell for name, cell in zip_longest(heading, line) if cell)
        yield f"\n{'; '.join(cells)}."


def _is_plain(value: Any) -> bool:
    return not isinstance(value, dict | list) and not (isinstance(value, str) and is_prose(value))


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)

"""What a row says, as single facts and as prose.

A short cell is one fact. A cell in one of the common notations for records holds several: a JSON list or object,
`key=value` or `key[value]` pairs, values between bars or semicolons, or `subject | relation | object` lines.
Any other cell is prose, which can support a text but need not be stated.
"""

import calendar
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex
from text_to_num import alpha2digit

from graftlm.facts.words import CELL_CHARACTERS, MOST_WORDS, Cells, Words, name_in_words, words

MOST_WORDS_IN_RECORD = 16  # A value between separators may be longer than a cell that is quoted whole.
_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
_NO_VALUE = {"none", "other", "unknown", "n/a", "null"}
_KEY = r"[\p{L}_][\w -]{0,40}"
_BRACKETED = regex.compile(rf"(?:[,;\s]*({_KEY})\[([^\]]*)\])+")
_ASSIGNED = regex.compile(rf"(?:(?:^|[,;|\n]\s*)({_KEY})=((?:(?![,;|\n]\s*{_KEY}=).)*))+")
_SEPARATOR = regex.compile(r"\||(?<!&#?\w{1,8});|,(?!\d)")
_DATE = regex.compile(r"(\d{4})-(0[1-9]|1[0-2])-(\d\d)(?:[T ]00:00:00)?")
_WRAPPER = regex.compile(r"\w+\.(?=\w)")
_HUNDREDS = regex.compile(r"(?<=\b(?:1?\d|20)) (?=\d\d\b)")  # Speech has "one thirty" for 130.
_ASIDE = regex.compile(r"\([^()]*\)")


class Prose(str):
    """A text that holds no facts to be stated, however short it is. A transcript is one."""


@dataclass(frozen=True)
class Fact:
    column: str
    value: str
    key: str = ""  # Its name inside the cell, as in `key=value`.
    subject: str = ""  # With `relation`, the rest of a triple whose object is the value.
    relation: str = ""

    @property
    def field(self) -> str:
        """The column, or COLUMN.KEY. Training learns for each field whether texts state it."""
        return f"{self.column}.{self.key}" if self.key else self.column

    @property
    def truth(self) -> bool | None:
        """It is None unless the value is a yes or a no, which a text states in other words."""
        return _TRUTH.get(self.value.lower())

    @property
    def is_name(self) -> bool:
        return self.value[0].isupper() and self.truth is None

    @property
    def is_code(self) -> bool:
        """Whether it is like the size S or the country IT, which are other words in lower case."""
        return self.value.isalpha() and self.value.isupper() and len(self.value) <= 3 and self.truth is None

    @property
    def is_long(self) -> bool:
        return len(words(self.value)) > MOST_WORDS_IN_RECORD

    @cached_property
    def spellings(self) -> list[Words]:
        """The words that quote the value: all of them, or those without an article or a note in brackets."""
        whole, short = words(self.value), words(_ASIDE.sub(" ", self.value))
        forms = [whole, short, short[1:] if short[:1] == ("the",) else (), *_date_spellings(self.value)]
        return [] if self.truth is not None else [form for form in dict.fromkeys(forms) if form]


@dataclass(frozen=True)
class RowFacts:
    cells: Cells
    facts: list[Fact]
    prose: list[str]

    @classmethod
    def of(cls, cells: Cells) -> "RowFacts":
        cells = {
            name: (Prose if isinstance(cell, Prose) else str)(cell[:CELL_CHARACTERS]) for name, cell in cells.items()
        }
        found = {name: None if isinstance(cell, Prose) else facts_in(name, cell) for name, cell in cells.items()}
        facts = [fact for some in found.values() for fact in some or ()]
        prose = [cells[column] for column, some in found.items() if some is None]
        return cls(cells, [f for f in facts if not f.is_long], prose + [f.value for f in facts if f.is_long])

    def own_name(self, column: str) -> str:
        """Leaves out the name of an object that holds all the cells. It would only confuse a judge."""
        return column.removeprefix(self._wrapper) or column

    @cached_property
    def _wrapper(self) -> str:
        starts = {found[0] if (found := _WRAPPER.match(name)) else "" for name in self.cells}
        return starts.pop() if len(starts) == 1 < len(self.cells) else ""

    @cached_property
    def vocabulary(self) -> set[str]:
        """The words of the cells and of the columns' names, and the numbers that English prose spells out."""
        text = " ".join(f"{name} {cell}" for name, cell in self.cells.items())
        digits = alpha2digit("\n".join(self.prose), "en", 0)
        return {*words(text), *words(name_in_words(text)), *words(digits), *words(_HUNDREDS.sub("", digits))}


def facts_in(column: str, cell: str) -> list[Fact] | None:
    """Returns None for prose."""
    record, lines = as_json(cell), cell.splitlines()
    if record is not None:
        facts = list(_from_json(column, record))
    elif pairs := _BRACKETED.fullmatch(cell) or _ASSIGNED.fullmatch(cell):
        facts = [
            fact for key, value in zip(*pairs.allcaptures()[1:], strict=True) for fact in _line(column, value, key)
        ]
    elif "|" not in cell and ";" not in cell and len(lines) == 1 and len(words(cell)) <= MOST_WORDS:
        facts = [Fact(column, _plain(cell))]
    elif len(cell.split()) > 1 and "|" not in cell and not _is_list(lines):
        return None
    else:
        facts = [fact for line in lines for fact in _line(column, line)]
    if any(fact.is_long and not fact.key for fact in facts):
        return None
    return [fact for fact in dict.fromkeys(facts) if words(fact.value) and fact.value.lower() not in _NO_VALUE]


def _is_list(lines: list[str]) -> bool:
    items = [item.strip() for line in lines for item in _SEPARATOR.split(line)]
    return all(len(words(item)) <= MOST_WORDS and not item.endswith((".", "?", "!", "。")) for item in items)


def as_json(cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if cell.startswith(("[", "{")) else None
    return None


def _from_json(column: str, record: Any, key: str = "") -> Iterator[Fact]:
    if isinstance(record, dict | list):
        for name, item in record.items() if isinstance(record, dict) else ((key, item) for item in record):
            yield from _from_json(column, item, name)
    else:
        yield from _line(column, record if isinstance(record, str) else json.dumps(record), key)


def _line(column: str, line: str, key: str = "") -> list[Fact]:
    parts = [_plain(part) for part in line.split(" | ")]
    if len(parts) == 3 and all(parts) and parts[1].lstrip("0123456789")[:1].islower() and not parts[0][0].islower():
        subject, relation, value = parts
        return [Fact(column, subject, key, relation="subject"), Fact(column, value, key, subject, relation)]
    items = [Fact(column, _plain(part), key.strip()) for part in _SEPARATOR.split(line)]
    return [Fact(column, line, key.strip())] if any(item.is_long for item in items) else items


def _date_spellings(value: str) -> list[Words]:
    """Returns the English ways to write a date such as 2024-03-05."""
    if not (date := _DATE.fullmatch(value)):
        return []
    months, days = (calendar.month_name, calendar.month_abbr), [date[3] + end for end in ("", "st", "nd", "rd", "th")]
    orders = ("{0} {1} {2}", "{1} {0} {2}", "{1} of {0} {2}")
    return [words(o.format(names[int(date[2])], day, date[1])) for o in orders for names in months for day in days]


def _plain(value: str) -> str:
    return value.replace("_", " ").strip().strip('"')

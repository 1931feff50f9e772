"""The conditions of --where. They are parsed and compared here, and never run as code."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from graftlm.core.cells import MAX_DEPTH, is_empty, to_text
from graftlm.core.errors import DataError, SettingError
from graftlm.core.messages import shorten
from graftlm.tables.table import PlacedRow, Table, match_column
from graftlm.tables.values.dates import day_comes_first, read_date
from graftlm.tables.values.numbers import ORDERS, decimal_mark, is_gap, number_of, unit_of
from graftlm.tables.values.plain import text_or_blank

Test = Callable[[PlacedRow], bool]

_TOKEN = re.compile(
    r"""\s*(?:("(?:[^"]|"")*"|'(?:[^']|'')*'|`[^`]*`)|(<=|>=|<>|!=|==|&&|\|\||[<>=()\[\],&|]|[^\s<>=!()\[\],&|]+)|(\S))"""
)
_EQUAL, _UNEQUAL = ("=", "=="), ("!=", "<>")
_AND, _OR = ("and", "&", "&&"), ("or", "|", "||")
_SIGNS = (*ORDERS, *_EQUAL, *_UNEQUAL)
_SYNTAX = "Write --where as in: price > 20 and (colour in (red, blue) or name contains 'cap') and notes is not empty."


class _Token(NamedTuple):
    text: str
    is_quoted: bool
    start: int
    end: int


def parse_where(expression: str, table: Table) -> Test:
    parser = _WhereParser(expression, table)
    test = parser.either(0)
    if parser.tokens:
        raise parser.error("and or or")
    return test


class _WhereParser:
    def __init__(self, expression: str, table: Table) -> None:
        self.expression = expression
        self.table = table
        self.tokens = list[_Token]()
        for match in _TOKEN.finditer(expression):
            quoted = match[1]
            word = match[2] or match[3]
            text = quoted[1:-1].replace(quoted[0] * 2, quoted[0]) if quoted else word
            self.tokens.insert(0, _Token(text, bool(quoted), match.start(match.lastindex or 0), match.end()))
            if word and word[0] in "\"'`":
                fault = f"In the condition {shorten(expression)!r}, the quote before {word[1:]!r} is not closed."
                raise SettingError(fault, "Close it in --where.")

    def error(self, expected: str) -> SettingError:
        place = f"at {shorten(self.expression[self.tokens[-1].start :], 30)!r}" if self.tokens else "at its end"
        return SettingError(f"The condition {shorten(self.expression)!r}: expected {expected} {place}.", _SYNTAX)

    def at(self, *words: str) -> bool:
        return bool(self.tokens) and not self.tokens[-1].is_quoted and self.tokens[-1].text.lower() in words

    def take(self, *words: str) -> str:
        return self.tokens.pop().text.lower() if self.at(*words) else ""

    def either(self, depth: int) -> Test:
        options = [[self.single(depth)]]
        while word := self.take(*_AND, *_OR):
            if word in _OR:
                options.append([])
            options[-1].append(self.single(depth))
        return lambda row: any(all(test(row) for test in tests) for tests in options)

    def single(self, depth: int) -> Test:
        if depth > MAX_DEPTH:
            raise self.error("fewer brackets")
        if self.take("not", "!"):
            return _unless(True, self.single(depth + 1))
        if not self.take("("):
            return self.comparison()
        test = self.either(depth + 1)
        if not self.take(")"):
            raise self.error("')'")
        return test

    def comparison(self) -> Test:
        column = self.column()
        if self.take("is"):
            negated = bool(self.take("not"))
            if not self.take("empty", "null", "blank"):
                raise self.error("empty")
            return _unless(negated, lambda row: is_empty(row[2].get(column)))
        if sign := self.take(*ORDERS):
            return _Comparer(self.table, column).ordered(ORDERS[sign], self.value())
        if sign := self.take(*_EQUAL, *_UNEQUAL):
            return _unless(sign in _UNEQUAL, _Comparer(self.table, column).among([self.value()]))
        negated = bool(self.take("not"))
        if self.take("contains"):
            part = self.value().text.casefold()
            return _unless(negated, lambda row: part in text_or_blank(row[2].get(column)).casefold())
        if not (self.take("in") and self.take("(", "[")):
            raise self.error("a comparison such as =, >, in (...), contains or is empty")
        values = [self.value()]
        while self.take(","):
            values.append(self.value())
        if not self.take(")", "]"):
            raise self.error("')'")
        return _unless(negated, _Comparer(self.table, column).among(values))

    def column(self) -> str:
        """A name may hold spaces, brackets or one of the language's words, so the longest that the table has counts."""
        if self.tokens and not self.tokens[-1].is_quoted:
            for place in range(max(0, len(self.tokens) - 12), len(self.tokens)):
                name = self.expression[self.tokens[-1].start : self.tokens[place].end]
                if found := match_column(name, self.table.columns):
                    del self.tokens[place:]
                    return found
        return self.table.find(self.phrase("a column", "in", "not", "is", "contains").text)

    def value(self) -> _Token:
        return self.phrase("a value", *_AND, *_OR)

    def phrase(self, what: str, *ends: str) -> _Token:
        """Takes a text in quotes, or the words up to a sign or one of `ends`."""
        if self.tokens and self.tokens[-1].is_quoted:
            return self.tokens.pop()
        words = []
        while self.tokens and not self.tokens[-1].is_quoted and not self.at(*ends, *_SIGNS, *"()[],!"):
            words.append(self.tokens.pop())
        if not words:
            raise self.error(what)
        return words[0]._replace(text=self.expression[words[0].start : words[-1].end])


def _unless(negated: bool, test: Test) -> Test:
    return lambda row: test(row) != negated


class _Comparer:
    """Compares a column's cells as numbers or dates where the value is one, and otherwise as text."""

    def __init__(self, table: Table, name: str) -> None:
        self.table = table
        self.name = name
        cells = table.cells(name)
        self.mark = decimal_mark(cells) or ("," if table.delimiter == ";" else ".")
        self.day_first = day_comes_first(cells[:2000]) is not False

    def among(self, values: list[_Token]) -> Test:
        """A value in quotes is text, so "007" is not 7."""
        texts = {to_text(value.text) for value in values}
        truths = {text.lower() for text in texts} & {"true", "false"}
        numbers = {number_of(value.text, ".") for value in values if not value.is_quoted} - {None}
        dates = {read_date(value.text, self.day_first) for value in values} - {None}

        def test(row: PlacedRow) -> bool:
            text = text_or_blank(cell := row[2].get(self.name))
            if text in texts or text.lower() in truths or (numbers and number_of(cell, self.mark) in numbers):
                return True
            return bool(dates) and read_date(cell, self.day_first) in dates

        return test

    def ordered(self, compare: Callable[[Any, Any], bool], value: _Token) -> Test:
        date = read_date(value.text, self.day_first)
        number = number_of(value.text, ".")
        unit = "" if date else unit_of(value.text)
        if date is None and number is None:
            fault = f"The condition compares {self.name!r} by size with {value.text!r}."
            raise SettingError(fault, "Give --where a number, or a date as 2024-03-05.")

        def test(row: PlacedRow) -> bool:
            if is_empty(cell := row[2].get(self.name)) or is_gap(cell):
                return False
            if (found := read_date(cell, self.day_first) if date else number_of(cell, self.mark)) is None:
                fix = f"Make the cell a {'date' if date else 'number'}, or leave its row out first with != in --where."
            elif unit and unit_of(cell) not in ("", unit):
                fix = "Give all cells the same unit."
            else:
                return compare(found, date or number)
            fault = f"the condition cannot compare {shorten(text_or_blank(cell), 40)!r} with {value.text}."
            raise self.table.error(row[0], row[1], self.name, DataError(fault, fix))

        return test

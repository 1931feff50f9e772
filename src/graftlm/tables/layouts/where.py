"""The conditions of --where. They are parsed and compared here, and never run as code."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from graftlm.core.cells import MAX_DEPTH, is_empty, to_text
from graftlm.core.errors import GraftError
from graftlm.core.messages import shorten
from graftlm.tables.table import Table, match_column
from graftlm.tables.values.dates import day_comes_first, read_date
from graftlm.tables.values.numbers import decimal_mark, is_gap, number_of, unit_of

Test = Callable[[dict[str, Any]], bool]

_TOKEN = re.compile(
    r"""\s*(?:("(?:[^"]|"")*"|'(?:[^']|'')*'|`[^`]*`)|(<=|>=|<>|!=|==|&&|\|\||[<>=()\[\],&|]|[^\s<>=!()\[\],&|]+)|(\S))"""
)
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_EQUAL, _UNEQUAL = ("=", "=="), ("!=", "<>")
_AND, _OR = ("and", "&", "&&"), ("or", "|", "||")
_AFTER_NAME = (*_ORDER, *_EQUAL, *_UNEQUAL, "in", "not", "is", "contains")
_SYNTAX = "Write it as in: price > 20 and (colour in (red, blue) or name contains 'cap') and notes is not empty"


class _Token(NamedTuple):
    text: str
    is_quoted: bool
    start: int
    end: int


class Unordered(ValueError):
    """A cell that cannot be compared by size. Its arguments are the column and the fault."""


def parse_where(expression: str, table: Table) -> Test:
    parser = _Parser(expression, table)
    test = parser.either(0)
    if parser.tokens:
        raise parser.error("and or or")
    return test


class _Parser:
    def __init__(self, expression: str, table: Table) -> None:
        self.expression, self.table, self.tokens = expression, table, list[_Token]()
        for match in _TOKEN.finditer(expression):
            quoted, word = match[1], match[2] or match[3]
            text = quoted[1:-1].replace(quoted[0] * 2, quoted[0]) if quoted else word
            self.tokens.insert(0, _Token(text, bool(quoted), match.start(match.lastindex or 0), match.end()))
            if word and word[0] in "\"'`":
                raise GraftError(
                    f"--where {shorten(expression)!r}: the quote before {word[1:]!r} is not closed. Close it."
                )

    def error(self, expected: str) -> GraftError:
        place = f"at {shorten(self.expression[self.tokens[-1].start :], 30)!r}" if self.tokens else "at its end"
        return GraftError(f"--where {shorten(self.expression)!r}: expected {expected} {place}. {_SYNTAX}.")

    def at(self, *words: str) -> bool:
        return bool(self.tokens) and not self.tokens[-1].is_quoted and self.tokens[-1].text.lower() in words

    def take(self, *words: str) -> str:
        return self.tokens.pop().text.lower() if self.at(*words) else ""

    def either(self, depth: int) -> Test:
        options = [[self.single(depth)]]
        while word := self.take(*_AND, *_OR):
            options += [[]] * (word in _OR)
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
            return _unless(negated, lambda row: is_empty(row.get(column)))
        if sign := self.take(*_ORDER):
            return _Column(self.table, column).ordered(_ORDER[sign], self.value())
        if sign := self.take(*_EQUAL, *_UNEQUAL):
            return _unless(sign in _UNEQUAL, _Column(self.table, column).among([self.value()]))
        negated = bool(self.take("not"))
        if self.take("contains"):
            part = self.value().text.casefold()
            return _unless(negated, lambda row: part in _text(row.get(column)).casefold())
        if not (self.take("in") and self.take("(", "[")):
            raise self.error("a comparison such as =, >, in (...), contains or is empty")
        values = [self.value()]
        while self.take(","):
            values.append(self.value())
        if not self.take(")", "]"):
            raise self.error("')'")
        return _unless(negated, _Column(self.table, column).among(values))

    def column(self) -> str:
        """A name may hold spaces, brackets or one of the language's words, so the longest that the table has counts."""
        if self.tokens and not self.tokens[-1].is_quoted:
            for place in range(max(0, len(self.tokens) - 12), len(self.tokens)):
                name = self.expression[self.tokens[-1].start : self.tokens[place].end]
                if found := match_column(name, self.table.columns):
                    del self.tokens[place:]
                    return found
        return self.table.find(self.phrase("a column", *_AFTER_NAME).text)

    def value(self) -> _Token:
        return self.phrase("a value", *_AND, *_OR)

    def phrase(self, what: str, *ends: str) -> _Token:
        """Takes a text in quotes, or the words up to a sign or one of `ends`."""
        if self.tokens and self.tokens[-1].is_quoted:
            return self.tokens.pop()
        words = []
        while (
            self.tokens and not self.tokens[-1].is_quoted and not self.at(*ends, *_ORDER, *_EQUAL, *_UNEQUAL, *"()[],!")
        ):
            words.append(self.tokens.pop())
        if not words:
            raise self.error(what)
        return words[0]._replace(text=self.expression[words[0].start : words[-1].end])


def _unless(negated: bool, test: Test) -> Test:
    return lambda row: test(row) != negated


def _text(cell: Any) -> str:
    return "" if is_empty(cell) or isinstance(cell, bytes) else to_text(cell)


class _Column:
    """Compares a column's cells as numbers or dates where the value is one, and otherwise as text."""

    def __init__(self, table: Table, name: str) -> None:
        self.name, cells = name, table.cells(name)
        self.mark = decimal_mark(cells) or ("," if table.delimiter == ";" else ".")
        self.day_first = day_comes_first(cells[:2000]) is not False

    def among(self, values: list[_Token]) -> Test:
        """A value in quotes is text, so "007" is not 7."""
        texts = {to_text(value.text) for value in values}
        truths = {text.lower() for text in texts} & {"true", "false"}
        numbers = {number_of(value.text, ".") for value in values if not value.is_quoted} - {None}
        dates = {read_date(value.text, self.day_first) for value in values} - {None}

        def test(row: dict[str, Any]) -> bool:
            text = _text(cell := row.get(self.name))
            if text in texts or text.lower() in truths:
                return True
            return (bool(numbers) and number_of(cell, self.mark) in numbers) or (
                bool(dates) and read_date(cell, self.day_first) in dates
            )

        return test

    def ordered(self, compare: Callable[[Any, Any], bool], value: _Token) -> Test:
        date, number = read_date(value.text, self.day_first), number_of(value.text, ".")
        unit = "" if date else unit_of(value.text)
        if date is None and number is None:
            raise GraftError(
                f"--where compares {self.name!r} by size with {value.text!r}. Give a number, or a date as 2024-03-05."
            )

        def test(row: dict[str, Any]) -> bool:
            if is_empty(cell := row.get(self.name)) or is_gap(cell):
                return False
            if (found := read_date(cell, self.day_first) if date else number_of(cell, self.mark)) is None:
                raise Unordered(
                    self.name,
                    f"--where cannot compare {shorten(_text(cell), 40)!r} with {value.text}, since it is no "
                    f"{'date' if date else 'number'}. Mend the cell, or leave its row out first with !=",
                )
            if unit and unit_of(cell) not in ("", unit):
                raise Unordered(
                    self.name, f"--where cannot compare {cell!r} with {value.text}. Give all cells the same unit"
                )
            return compare(found, date or number)

        return test

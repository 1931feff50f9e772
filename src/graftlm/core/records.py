"""The one text in which a model with several targets writes them all, and a row's cells beyond its inputs.

Each field is `name: value`, and then more line breaks than any of its training values has in a row.
"""

from collections.abc import Iterable, Mapping
from typing import Any

Breaks = Mapping[str, int]  # The number of line breaks that end each field.


def join_record(values: Iterable[tuple[str, str]], breaks: Breaks) -> str:
    return "".join(f"{name}:{' ' * bool(value)}{value}" + "\n" * breaks[name] for name, value in values)


def split_record(text: str, breaks: Breaks) -> tuple[dict[str, str], str | None]:
    """Returns the values in the order of the text, and the name of the last one if its end is still to come."""
    values: dict[str, str] = {}
    while name := max((name for name in breaks if text.startswith(f"{name}:")), key=len, default=None):
        value, end, text = text[len(name) + 1 :].partition("\n" * breaks[name])
        values[name] = value.lstrip()
        if not end:
            return values, name
    return values, None


class Row(dict[str, Any]):
    """A row's inputs, with other cells of it that bear on what is written."""

    quoted: Mapping[str, str] = {}  # The cells that a rule names, but that are no inputs.
    given: Mapping[str, str] = {}  # The targets that the row already has, which are kept.
    constants: Mapping[str, str] = {}  # Its own cells in the columns that never varied in training.

    def like(self, other: Mapping[str, Any]) -> "Row":
        if isinstance(other, Row):
            self.quoted, self.given, self.constants = other.quoted, other.given, other.constants
        return self

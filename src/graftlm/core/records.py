"""The one text in which a model writes its targets, and a row's cells beyond its inputs."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Breaks = Mapping[str, int]  # The number of line breaks that end each field.


@dataclass(frozen=True)
class Codec:
    """Turns the values of a model's fields into the text that the LM writes, and back.

    A lone text is bare: it stands for itself. Anything else is a record, in which each field is `name: value`, and then
    more line breaks than any of its training values has in a row.
    """

    breaks: Breaks
    is_bare: bool = False

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Codec":
        """Takes a model's `Field`s."""
        return cls({field.name: field.breaks for field in fields}, [field.kind for field in fields] == ["text"])

    def join(self, values: Mapping[str, str]) -> str:
        """Writes the values in the order in which they are given."""
        if self.is_bare:
            return "".join(values.values())
        text = ""
        for name, value in values.items():
            line = f"{name}: {self.fitted(name, value)}" if value else f"{name}:"
            text += line + "\n" * self.breaks[name]
        return text

    def split(self, text: str) -> dict[str, str]:
        """Returns the values in the order of the text. A field that it does not have is left out."""
        return self.split_growing(text)[0]

    def split_growing(self, text: str) -> tuple[dict[str, str], str | None]:
        """Also returns the name of the last value, if its end is still to come."""
        if self.is_bare:
            [name] = self.breaks
            return {name: text}, name
        values: dict[str, str] = {}
        while name := max((name for name in self.breaks if text.startswith(f"{name}:")), key=len, default=""):
            value, end, text = text[len(name) + 1 :].partition("\n" * self.breaks[name])
            values[name] = value.lstrip()
            if not end:
                return values, name
        return values, None

    def fitted(self, name: str, value: str) -> str:
        """Shortens a run of line breaks that is longer than any in training, since it would end the field."""
        breaks = self.breaks[name]
        return value if self.is_bare else re.sub(f"\n{{{breaks},}}", "\n" * (breaks - 1) or " ", value)


class Instruction(NamedTuple):
    """Words that a run adds after each row."""

    text: str = ""
    room: int = sys.maxsize  # The tokens that it leaves for a row's lines.


def instruction_of(row: Mapping[str, Any]) -> Instruction:
    return row.instruction if isinstance(row, Row) else Instruction()


class Row(dict[str, Any]):
    """A row's inputs, with other cells of it that bear on what is written."""

    quoted: Mapping[str, str] = {}  # The cells that a rule names, but that are no inputs.
    given: Mapping[str, str] = {}  # The targets that the row already has, which are kept.
    constants: Mapping[str, str] = {}  # Its own cells in the columns that never varied in training.
    instruction = Instruction()

    def like(self, other: Mapping[str, Any]) -> "Row":
        if isinstance(other, Row):
            self.quoted, self.given, self.constants = other.quoted, other.given, other.constants
            self.instruction = other.instruction
        return self

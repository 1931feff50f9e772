"""Steering and verdicts for a model with several targets. Each text has a lexicon of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graftlm.checking.verdict import Checker
from graftlm.core.cells import Inputs, to_text
from graftlm.core.records import Breaks, split_record
from graftlm.core.result import FieldText, Problem
from graftlm.data.fields import Field
from graftlm.facts.lexicon import Reader
from graftlm.facts.words import states, words
from graftlm.model.columns import Columns
from graftlm.model.spec import Spec

SURE = 0.8  # A value that no input spells passes only with this probability.


class FieldReader:
    """Reads the text of all the fields for one row, as `Reader` does a lone text."""

    def __init__(self, readers: Mapping[str, Reader], breaks: Breaks) -> None:
        self.readers, self.breaks = readers, breaks
        self.required = [fact for reader in readers.values() for fact in reader.required]
        self._counts: dict[tuple[str, str], float] = {}

    def faults(self, text: str, endings: Sequence[str]) -> list[tuple[float, float]]:
        """A fact that a finished field lacks can no longer be stated, and so counts as wrong."""
        values, growing = split_record(text, self.breaks)
        later = sum(len(reader.required) for name, reader in self.readers.items() if name not in values)
        past = sum(
            self._count(name, value) for name, value in values.items() if name in self.readers and name != growing
        )
        if growing is None or growing not in self.readers:
            return [(later, past)] * len(endings)
        return [
            (later + missing, past + wrong) for missing, wrong in self.readers[growing].faults(values[growing], endings)
        ]

    def _count(self, name: str, value: str) -> float:
        if (name, value) not in self._counts:
            self._counts[name, value] = sum(self.readers[name].count(words(value)))
        return self._counts[name, value]


def field_problems(
    spec: Spec, columns: Columns, checker: Checker, row: Inputs, texts: Mapping[str, FieldText]
) -> Iterator[Problem]:
    """The cells that the user gave are not judged, and those that are not whole have a problem already."""
    for field in spec.fields:
        if (written := texts[field.name]).is_given or not written.is_whole:
            continue
        if field.kind == "text" and written.text:
            own = replace(checker, lexicon=spec.lexicon_of(field.name))
            yield from (problem.of_field(field.name) for problem in columns.problems(own, row, written.text))
        elif written.probability < SURE and not _is_spelled(field, written.text, columns.evidence(row)):
            value = repr(written.text[:60]) if written.text else "an empty cell"
            message = f"The model gives {value} a probability of only {written.probability:.0%}."
            yield Problem("unchecked", None, None, message).of_field(field.name)


def _is_spelled(field: Field, text: str, cells: Mapping[str, str]) -> bool:
    """That the inputs have a label's words says little, since they may have those of the other labels too."""
    leaves, said = list(_leaves(field.value(text))) if field.kind != "label" else [], "\n".join(cells.values())
    return bool(leaves) and all(states(said, to_text(leaf)) for leaf in leaves)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        yield from (leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item))
    elif value is not None:
        yield value

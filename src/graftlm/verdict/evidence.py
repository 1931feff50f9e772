"""All that can support a row's text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from graftlm.config.settings import Task
from graftlm.facts.rows import RowFacts
from graftlm.facts.words import CELL_CHARACTERS, Cells, sentence_spans
from graftlm.verdict.claims import is_question
from graftlm.verdict.wording import is_prose, record_in


@dataclass(frozen=True)
class Evidence:
    cells: Cells  # Those with a text form, and transcripts. A row's own value of a constant column is among them.
    background: Sequence[str] = ()  # What holds without being a cell: the prompt, and the phrases that rules require.
    pictures: Sequence[Any] = ()
    unread: Sequence[str] = ()  # The columns that have no text form, such as those of the pictures.
    given_task: Task | None = None  # The one that the user set. Under "open", a claim needs no support.
    answers: dict[Any, Any] = field(default_factory=dict, compare=False)  # The judge is asked nothing twice.

    @cached_property
    def questions(self) -> Cells:
        """The cells that only ask. They assert nothing, though a text may repeat their names and numbers."""
        return {name: cell for name, cell in self.cells.items() if _only_asks(cell[:CELL_CHARACTERS])}

    @cached_property
    def row(self) -> RowFacts:
        """Where the row has nothing but questions, the text can only be about them."""
        asserting = {name: cell for name, cell in self.cells.items() if name not in self.questions}
        whole, prose = RowFacts.of(asserting or self.cells), list[str]()
        records = {name: record for name, cell in whole.cells.items() if (record := record_in(cell)) is not None}
        rest = {name: json.dumps(_without_prose(record, prose), ensure_ascii=False) for name, record in records.items()}
        plain = RowFacts.of({**whole.cells, **rest}) if prose else whole
        return RowFacts(whole.cells, plain.facts, plain.prose + prose)

    @cached_property
    def task(self) -> Literal["facts", "summary"]:
        """How the judge reads the row. One that is mostly running text is summarised, and a long name is none."""
        if self.given_task in ("facts", "summary"):
            return self.given_task
        prose, whole = "\n".join(self.row.prose), sum(map(len, self.row.cells.values()))
        return "summary" if 2 * len(prose) > whole and len(sentence_spans(prose)) > 1 else "facts"


def _only_asks(cell: str) -> bool:
    """A title that is a question has capitals throughout."""
    if not is_question(cell) or 2 * sum(word[0].isupper() for word in cell.split()[1:]) > len(cell.split()):
        return False
    return all(is_question(cell[start:end]) for start, end in sentence_spans(cell))


def _without_prose(record: Any, prose: list[str]) -> Any:
    """Moves a record's sentences to `prose`, such as a business's reviews, or the passages that a search found."""
    if isinstance(record, dict):
        return {key: _without_prose(value, prose) for key, value in record.items()}
    if isinstance(record, list):
        return [_without_prose(item, prose) for item in record]
    if isinstance(record, str) and is_prose(record):
        prose.append(record)
        return None
    return record

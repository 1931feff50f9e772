"""All that can support a row's text, and how a judge reads it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from graftlm.facts.rows import RowFacts
from graftlm.facts.words import Cells, sentence_spans, words
from graftlm.verdict.judges.base import TextJudge

STEM = 5  # Words that start with this many equal letters count as one.


@dataclass(frozen=True)
class Evidence:
    cells: Cells  # Those with a text form, and transcripts. A row's own value of a constant column is among them.
    background: Sequence[str] = ()  # What holds without being a cell: the prompt, and the phrases that rules require.
    pictures: Sequence[Any] = ()
    unread: Sequence[str] = ()  # The columns that have no text form, such as those of the pictures.
    is_cut: bool = False  # Whether the model that wrote the text read only the start of the row.

    @cached_property
    def row(self) -> RowFacts:
        return RowFacts.of(self.cells)

    @cached_property
    def passages(self) -> list[str]:
        passages = [f" {fact.sentence}" for fact in self.row.facts if fact.relation != "subject"]
        for prose in (*self.background, *self.row.prose):
            ends = [0, *(end for _, end in sentence_spans(prose))]
            passages += ["\n" * (not start) + prose[start:end] for start, end in pairwise(ends)]
        return passages


def stems(text: str) -> set[str]:
    return {word[:STEM] for word in words(text)}


def windows(passages: Sequence[str], claim: str, judge: TextJudge) -> Iterator[str]:
    shared = [stems(claim) & stems(passage) for passage in passages]
    counts = Counter(stem for some in shared for stem in some)
    overlaps = [sum(1 / counts[stem] for stem in sorted(some)) for some in shared]
    chosen, room = list[int](), judge.capacity - judge.length(claim)
    for index in sorted(range(len(passages)), key=lambda index: -overlaps[index]):
        if (length := judge.length(passages[index]) + 1) <= room or not chosen:
            chosen, room = [*chosen, index], room - length
    yield "".join(passages[index] for index in sorted(chosen)).strip()

"""Finds the part of a row that a reader should hold a doubted claim against."""

from collections import Counter
from typing import NamedTuple

from graftlm.facts.words import CELL_CHARACTERS, STEM, Cells, is_filler, name_in_words, sentence_spans, words

WHOLE_CELL = 200  # A longer cell is searched sentence by sentence.


class Passage(NamedTuple):
    column: str
    text: str


class Passages:
    def __init__(self, cells: Cells) -> None:
        self.passages = [Passage(name, text) for name, cell in cells.items() for text in _parts(cell)]
        self.stems = [_stems(f"{name_in_words(each.column)} {each.text}") for each in self.passages]
        self.counts = Counter(stem for some in self.stems for stem in some)

    def closest(self, claim: str, sentence: str, column: str | None = None) -> Passage | None:
        """The words of the claim count first, and then those of its sentence. One that many passages have counts less.

        `column` is the one that the claim is known to be about. Otherwise a passage must share a word with the claim,
        unless that is only a figure.
        """
        wanted = _stems(claim), _stems(sentence)

        def likeness(index: int) -> list[float]:
            shared = (sorted(some & self.stems[index]) for some in wanted)
            return [self.passages[index].column == column, *(sum(1 / self.counts[x] for x in each) for each in shared)]

        best = max(range(len(self.passages)), key=likeness, default=None)
        telling = 2 if any(stem.isalpha() for stem in wanted[0]) else 3
        return self.passages[best] if best is not None and any(likeness(best)[:telling]) else None


def _parts(cell: str) -> list[str]:
    if len(cell) <= WHOLE_CELL:
        return [cell]
    return [cell[start:end] for start, end in sentence_spans(cell[:CELL_CHARACTERS])]


def _stems(text: str) -> set[str]:
    return {word[:STEM] for word in words(text) if not is_filler(word, english=True)}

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
        """Returns None unless a passage shares a word with the claim, or the claim's sentence names its column.

        `column` is the one that the claim is known to be about. A word that many passages have counts less.
        """
        claimed, said = _stems(claim), _stems(sentence)

        def likeness(index: int) -> tuple[bool, float, bool, float]:
            name, own = self.passages[index].column, self.stems[index]
            first, second = (sum(1 / self.counts[stem] for stem in sorted(some & own)) for some in (claimed, said))
            return name == column, first, bool(said & _stems(name_in_words(name))), second

        best = max(range(len(self.passages)), key=likeness, default=None)
        return self.passages[best] if best is not None and any(likeness(best)[:3]) else None


def _parts(cell: str) -> list[str]:
    if len(cell) <= WHOLE_CELL:
        return [cell]
    return [cell[start:end] for start, end in sentence_spans(cell[:CELL_CHARACTERS])]


def _stems(text: str) -> set[str]:
    return {word[:STEM] for word in words(text) if not is_filler(word, english=True)}

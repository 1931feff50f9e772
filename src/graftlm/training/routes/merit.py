"""How good a model's texts are for a table. Loss and ROUGE have no part in it, since they prefer false texts."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Self

import regex

from graftlm.core.result import Assessment
from graftlm.training.routes.texts import content_stems

_TOKEN = regex.compile(r"\p{L}+|[^\p{L}\d ]")
MARGIN = 1.05  # A challenger must be better by this factor, since a few rows cannot tell closer ones apart.
OMITS = 0.5  # The score of a text whose only fault is an omission, which `facts` counts.


@dataclass(frozen=True)
class Merit:
    """Each part runs from 0 to 1. An empty text states no facts, and a copy of the row has none of the style."""

    verdict: float  # The mean score.
    facts: float  # The share that the texts have of the words which the table's texts take from their rows.
    style: float  # The likeness of their own words and marks to those of the table's texts of the same kind.
    length: float  # The mean ratio of the shorter to the longer of a text and the table's.

    @classmethod
    def of(
        cls,
        rows: Sequence[str],
        texts: Sequence[str],
        references: Sequence[str],
        verdicts: Sequence[Assessment],
        kinds: Sequence[Hashable],
    ) -> Self:
        """`kinds` are the rows' style labels."""
        wanted = [content_stems(row) & content_stems(text) for row, text in zip(rows, references, strict=True)]
        shares = [len(some & content_stems(text)) / len(some) for some, text in zip(wanted, texts, strict=True) if some]
        lengths = [sorted(map(len, pair)) for pair in zip(texts, references, strict=True)]
        return cls(
            verdict=fmean(map(_score, verdicts)),
            facts=fmean(shares or [1]),
            style=_cosine(_own_words(rows, texts, kinds), _own_words(rows, references, kinds)),
            length=fmean(short / max(1, long) for short, long in lengths),
        )

    @property
    def overall(self) -> float:
        """Truth counts as much as the other three together."""
        others = self.facts, self.style, self.length
        return self.verdict * geometric_mean(others) if all(others) else 0.0


def style_likeness(written: Sequence[tuple[str, str]], references: Sequence[tuple[str, str]]) -> float:
    """Returns `Merit.style` for texts whose references are of other rows. Each pair is a row and its text."""
    own = (_own_words([row for row, _ in x], [text for _, text in x], [()] * len(x)) for x in (written, references))
    return _cosine(*own)


def _score(verdict: Assessment) -> float:
    return OMITS if {problem.kind for problem in verdict.problems} == {"missing"} else verdict.score


def _own_words(rows: Sequence[str], texts: Sequence[str], kinds: Sequence[Hashable]) -> Counter[Hashable]:
    """Counts the texts of each kind that have each word or mark without their row having it."""
    pairs = ([{*_TOKEN.findall(each.lower())} for each in pair] for pair in zip(rows, texts, strict=True))
    return Counter((kind, token) for kind, (row, text) in zip(kinds, pairs, strict=True) for token in text - row)


def _cosine(first: Counter[Hashable], second: Counter[Hashable]) -> float:
    if not (first or second):  # Both keep wholly to their rows' words.
        return 1.0
    product = sum(count * second[key] for key, count in first.items())
    return product and product / math.hypot(*first.values()) / math.hypot(*second.values())

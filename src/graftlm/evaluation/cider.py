"""CIDEr-D (Vedantam et al. 2015), as the MS-COCO scorer computes it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from graftlm.evaluation.metrics import Mean, grams, metrics

ORDERS = (1, 2, 3, 4)
SPREAD = 72  # twice the variance of the length penalty
# Penn Treebank's tokens: a clitic or a currency sign stands alone, and hyphens and a number's marks stay inside.
_TOKEN = regex.compile(r"\p{Han}|\w+(?=n't\b)|n't\b|'(?:s|m|d|re|ve|ll)\b|\d+(?:[.,:]\d+)+|\w+(?:[-/]\w+)*|[\p{S}%&#@]")


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(text.lower().replace("’", "'"))


@metrics.register("cider")
class Cider(Mean):
    scale = 10

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        """An n-gram's weight comes from all the references together, and stays as it is in a resample."""
        tokenised = [[_tokens(text) for text in own] for own in references]
        found = Counter(gram for own in tokenised for gram in {g for t in own for n in ORDERS for g in grams(t, n)})

        def vector(tokens: list[str], order: int) -> dict[tuple[str, ...], float]:
            counted = Counter(grams(tokens, order))
            return {gram: count * math.log(len(references) / max(1, found[gram])) for gram, count in counted.items()}

        def likeness(output: list[str], reference: list[str], order: int) -> float:
            ours, theirs = vector(output, order), vector(reference, order)
            norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
            shared = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
            return shared / norms * math.exp(-((len(output) - len(reference)) ** 2) / SPREAD) if norms else 0.0

        pairs = zip(map(_tokens, outputs), tokenised, strict=True)
        return np.array([[np.mean([likeness(ours, t, n) for t in own for n in ORDERS]), 1] for ours, own in pairs])

    def settings(self) -> dict[str, Any]:
        return {"variant": "CIDEr-D", "tokenize": "Penn Treebank, lower-cased, without punctuation", "highest": 10}

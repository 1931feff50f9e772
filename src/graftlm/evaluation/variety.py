"""How much the texts repeat one another, and themselves."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graftlm.evaluation.metrics import Mean, grams, metrics, words

REPEAT = 4


class Distinct(Mean):
    """The share of all the texts' n-grams that are different (Li et al. 2016)."""

    def __init__(self, order: int) -> None:
        self.order = order

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        """An n-gram's one count is shared among its occurrences, or a resample's copies would lower the score."""
        texts = [grams(words(text), self.order) for text in outputs]
        found = Counter(gram for own in texts for gram in own)
        return np.array([[sum(1 / found[gram] for gram in own), len(own)] for own in texts])

    def settings(self) -> dict[str, Any]:
        return {"order": self.order, "over": "all texts together, so it falls as they grow in number"}


metrics.register("distinct1")(partial(Distinct, 1))
metrics.register("distinct2")(partial(Distinct, 2))


@metrics.register("repetition")
class Repetition(Mean):
    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        texts = [grams(words(text), REPEAT) for text in outputs]
        return np.array([[len(own) - len(set(own)), len(own)] for own in texts])

    def settings(self) -> dict[str, Any]:
        return {"order": REPEAT, "measure": "share of n-grams that their own text already had"}

"""Counts what `inspect` reports of every row, and keeps only some rows for the slow steps, such as tokenising."""

import heapq
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from graftlm.core.views import DiskList
from graftlm.data.examples import Example
from graftlm.data.targets import has_html

ALL_UP_TO = 2000  # A table with no more examples is kept whole.
DRAWN, EXTREMES = 500, 50


class Survey:
    """Of a larger table, it keeps a random sample, and the longest and shortest inputs and texts."""

    def __init__(self) -> None:
        self.count = self.with_html = 0
        self.values: dict[str, Any] = defaultdict(DiskList)  # Each column's values.
        self._rng = random.Random(0)
        self._first: list[tuple[int, Example]] = []
        # Each holds the examples with the highest scores, as the score, the example's index and the example.
        self._best = defaultdict[str, list[tuple[float, int, Example]]](list)

    def add(self, examples: Sequence[Example]) -> None:
        for name in {name: None for example in examples for name in example.inputs}:
            self.values[name].extend([example.inputs[name] for example in examples if name in example.inputs])
        texts = [
            example.references[0] if len(example.references) == 1 else "\0".join(example.references)
            for example in examples
        ]
        self.with_html += sum(map(has_html, texts))
        targets = [max(map(len, example.references)) for example in examples]
        sources = [
            sum([len(cell) for cell in example.inputs.values() if isinstance(cell, str)]) for example in examples
        ]
        self._keep("drawn", [self._rng.random() for _ in examples], examples, DRAWN)
        for name, lengths in (("source", sources), ("target", targets)):
            self._keep(name, lengths, examples, EXTREMES)
            self._keep(f"short {name}", [-length for length in lengths], examples, EXTREMES // 5)
        self._first += enumerate(examples[: max(0, ALL_UP_TO - self.count)], self.count)
        self.count += len(examples)

    def _keep(self, name: str, scores: Sequence[float], examples: Sequence[Example], most: int) -> None:
        best = self._best[name]
        least = best[-1][0] if len(best) == most else -float("inf")
        new = [(score, self.count + place, examples[place]) for place, score in enumerate(scores) if score > least]
        self._best[name] = heapq.nlargest(most, best + new)

    @property
    def is_sampled(self) -> bool:
        return self.count > ALL_UP_TO

    def kept(self) -> dict[int, Example]:
        """Returns the kept examples by their index among all, in order."""
        if not self.is_sampled:
            return dict(self._first)
        return dict(sorted({index: example for best in self._best.values() for _, index, example in best}.items()))

    def places(self, name: str) -> set[str]:
        """Returns the places of the examples that were "drawn", or have the longest "source" or "target"."""
        return {example.place for _, _, example in self._best[name]}

"""Counts what `inspect` reports of every row, and keeps only some rows for the slow steps, such as tokenising."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import length_hint
from typing import Any

import numpy as np

from graftlm.core.views import DiskList
from graftlm.tables.examples import Example
from graftlm.tables.values.texts import has_html

ALL_UP_TO = 2000  # A table with no more examples is kept whole.
DRAWN, EXTREMES = 500, 50


class Survey:
    """Of a larger table, it keeps a random sample, and the longest and shortest inputs and texts."""

    def __init__(self) -> None:
        self.count = self.with_html = 0
        self.values: dict[str, Any] = defaultdict(DiskList)  # Each column's values.
        self._rng = np.random.default_rng(0)
        self._first: list[tuple[int, Example]] = []
        # Each holds the examples with the highest scores, as the score, the example's index and the example.
        self._best = defaultdict[str, list[tuple[float, int, Example]]](list)

    def add(self, examples: Sequence[Example]) -> None:
        rows, references = [example.inputs for example in examples], [example.references for example in examples]
        for name in dict.fromkeys(chain.from_iterable(rows)):
            self.values[name].extend([row[name] for row in rows if name in row])
        texts = list(map("\0".join, references))
        self.with_html += sum([has_html(text) for text in texts if "<" in text or "&" in text])
        has_one_each = sum(map(len, references)) == len(references)
        targets = np.array(list(map(len, texts)) if has_one_each else [max(map(len, some)) for some in references])
        sources = np.array([sum(map(length_hint, row.values())) for row in rows])
        self._keep("drawn", self._rng.random(len(examples)), examples, DRAWN)
        for name, lengths in (("source", sources), ("target", targets)):
            self._keep(name, lengths, examples, EXTREMES)
            self._keep(f"short {name}", -lengths, examples, EXTREMES // 5)
        self._first += enumerate(examples[: max(0, ALL_UP_TO - self.count)], self.count)
        self.count += len(examples)

    def _keep(self, name: str, scores: np.ndarray, examples: Sequence[Example], most: int) -> None:
        best = self._best[name]
        places = np.flatnonzero(scores > (best[-1][0] if len(best) == most else -np.inf)).tolist()
        if new := [(float(scores[place]), self.count + place, examples[place]) for place in places]:
            self._best[name] = sorted(best + new, reverse=True)[:most]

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

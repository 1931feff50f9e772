"""Batches of rows with similar lengths, which need little padding."""

from collections.abc import Iterator, Sequence

import numpy as np

POOL = 8  # This many batches are sorted together, which cuts padding and still keeps the batches mixed.


def shuffled_batches(lengths: np.ndarray, size: int, generator: np.random.Generator, skip: int) -> Iterator[list[int]]:
    """Yields one epoch's batches of row indices, without the first `skip`. Only one batch can be short."""
    order = generator.permutation(len(lengths))
    for batch in generator.permutation(-(-len(order) // size))[skip:]:
        pool = order[batch // POOL * POOL * size :][: POOL * size]
        yield pool[np.argsort(lengths[pool], kind="stable")][batch % POOL * size :][:size].tolist()


def fill(costs: Sequence[int], budget: int, most: int | None = None) -> Iterator[list[int]]:
    """Yields row indices, costliest first, in batches whose padded cost fits `budget`. A costlier row goes alone."""
    order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        size = max(1, min(budget // max(1, costs[order[start]]), most or len(order)))
        yield order[start : start + size]
        start += size

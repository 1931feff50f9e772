"""Groups of rows with like lengths."""

from collections.abc import Iterator, Sequence

import numpy as np

POOL = 8  # batches that are sorted together: enough to cut padding, few enough to keep batches mixed


def shuffled_batches(lengths: np.ndarray, size: int, generator: np.random.Generator, skip: int) -> Iterator[list[int]]:
    """One epoch's batches of row indices, without the first `skip`. Only one can be short."""
    order = generator.permutation(len(lengths))
    for batch in generator.permutation(-(-len(order) // size))[skip:]:
        pool = order[batch // POOL * POOL * size :][: POOL * size]
        yield pool[np.argsort(lengths[pool], kind="stable")][batch % POOL * size :][:size].tolist()


def fill(costs: Sequence[int], budget: int, most: int | None = None) -> Iterator[list[int]]:
    """Row indices, costliest first, in groups whose padded cost is within `budget`. A dearer row goes alone."""
    order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        size = max(1, min(budget // max(1, costs[order[start]]), most or len(order)))
        yield order[start : start + size]
        start += size

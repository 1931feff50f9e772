"""Groups of rows with like lengths."""

import random
from collections.abc import Iterator, Sequence

POOL = 8  # batches that are sorted together: enough to cut padding, few enough to keep batches mixed


def shuffled_batches(lengths: Sequence[int], size: int, generator: random.Random) -> list[list[int]]:
    """One epoch's batches of row indices. Only one can be short."""
    order = generator.sample(range(len(lengths)), len(lengths))
    batches = []
    for start in range(0, len(order), POOL * size):
        pool = sorted(order[start : start + POOL * size], key=lengths.__getitem__)
        batches += [pool[index : index + size] for index in range(0, len(pool), size)]
    generator.shuffle(batches)
    return batches


def fill(costs: Sequence[int], budget: int, most: int | None = None) -> Iterator[list[int]]:
    """Row indices, costliest first, in groups whose padded cost is within `budget`. A dearer row goes alone."""
    order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        size = max(1, min(budget // max(1, costs[order[start]]), most or len(order)))
        yield order[start : start + size]
        start += size

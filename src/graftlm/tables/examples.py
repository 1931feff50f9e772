"""Examples: the parsed inputs of a row, with its texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.views import View, mapped

MIN_UNITS = 10  # With fewer groups of rows that can be split apart, every one is needed for training.
FEW_TEXTS = 20  # Fewer rows with a text than this are too few to tune on, or to tell what the columns are like.


@dataclass
class Example:
    """It is never changed, though it is not frozen, which would make it three times as slow to create."""

    inputs: Inputs
    references: list[str]
    place: str  # Where its first row is, for messages.
    group: str | None = None
    carried: Mapping[str, str] = field(default_factory=dict)  # Its filled cells in the columns that a run asks for.

    @cached_property
    def key(self) -> str:
        """Returns a digest that is equal for equal inputs."""
        return fingerprint(self.inputs)


def inputs_of(examples: Sequence[Example]) -> Sequence[Inputs]:
    return mapped(examples, lambda example: example.inputs)


def rows_digest(examples: Sequence[Example]) -> str:
    """Returns a digest of the examples' inputs, references and carried cells, in order."""
    return fingerprint(mapped(examples, lambda example: (example.key, example.references, *example.carried.items())))


def keys_of(examples: Sequence[Example]) -> np.ndarray:
    """Returns a number for each example, which is equal for equal inputs."""
    return np.fromiter((int(example.key[:16], 16) for example in examples), np.uint64, len(examples))


def firsts(values: np.ndarray) -> np.ndarray:
    """Returns for each value the index at which it first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def has_few_inputs(rows: int, distinct: int) -> bool:
    """Whether inputs repeat so much (two sentiments, say) that each row must count as an example of its own."""
    return rows >= (2 if distinct < MIN_UNITS else 20) * distinct


def merge_equal(examples: Sequence[Example]) -> Sequence[Example]:
    """Returns one example for each distinct input, with all of its references. Examples on the disk stay there."""
    first = firsts(keys_of(examples))
    order = np.argsort(first, kind="stable")
    starts = np.r_[np.flatnonzero(order == first[order]), len(order)]

    def merge(number: int) -> Example:
        equal = [examples[index] for index in order[starts[number] : starts[number + 1]]]
        return replace(equal[0], references=[text for example in equal for text in example.references])

    merged = View(len(starts) - 1, merge)
    return list(merged) if isinstance(examples, list) else merged

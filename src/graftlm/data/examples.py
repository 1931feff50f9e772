"""Examples, and which of them belong together."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.views import View, mapped, picked

MIN_UNITS = 10  # With fewer groups of rows that can be split apart, every one is needed for training.
MAX_VALID_ROWS = 1000


@dataclass(frozen=True)
class Example:
    inputs: Inputs
    references: list[str]
    place: str  # Where its first row is, for messages.
    group: str | None = None

    @cached_property
    def key(self) -> str:
        """Returns a digest that is equal for equal inputs."""
        return fingerprint(self.inputs)

    def __getstate__(self) -> dict[str, Any]:
        """An example on the disk keeps its key, which would otherwise be computed at every read."""
        return self.__dict__ | {"key": self.key}


def inputs_of(examples: Sequence[Example]) -> Sequence[Inputs]:
    return mapped(examples, lambda example: example.inputs)


def rows_digest(examples: Sequence[Example]) -> str:
    """Returns a digest of the examples' inputs and references, in order."""
    return fingerprint(mapped(examples, lambda example: (example.key, example.references)))


def keys_of(examples: Sequence[Example]) -> np.ndarray:
    """Returns a number for each example, which is equal for equal inputs."""
    return np.fromiter((int(example.key[:16], 16) for example in examples), np.uint64, len(examples))


def has_few_inputs(examples: Sequence[Example]) -> bool:
    """Whether inputs repeat so much (two sentiments, say) that each row must count as an example of its own."""
    distinct = len(np.unique(keys_of(examples)))
    return len(examples) >= (2 if distinct < MIN_UNITS else 20) * distinct


def merge_equal(examples: Sequence[Example]) -> Sequence[Example]:
    """Returns one example for each distinct input, with all of its references. Examples on the disk stay there."""
    firsts = _firsts(keys_of(examples))
    order = np.argsort(firsts, kind="stable")
    starts = np.r_[np.flatnonzero(order == firsts[order]), len(order)]

    def merge(number: int) -> Example:
        equal = [examples[index] for index in order[starts[number] : starts[number + 1]]]
        return replace(equal[0], references=[text for example in equal for text in example.references])

    merged = View(len(starts) - 1, merge)
    return list(merged) if isinstance(examples, list) else merged


def split(
    examples: Sequence[Example], share: float, few_inputs: bool, seed: int
) -> tuple[Sequence[Example], list[Example]]:
    """Returns training and validation rows. A group stays on one side, and so do equal inputs unless there are few."""
    if not share or len(examples) < MIN_UNITS:
        return examples, []
    roots, grouped = _roots(examples, few_inputs)
    sizes = np.bincount(roots)
    units = np.flatnonzero(sizes)
    if len(units) < (2 if grouped else MIN_UNITS):
        return examples, []
    random.Random(seed).shuffle(units)  # type: ignore[arg-type]
    wanted = min(MAX_VALID_ROWS, max(1, round(share * len(examples))))
    chosen, count = [], 0
    for unit in units[1:]:
        if count >= wanted:
            break
        if count + sizes[unit] <= 1.5 * wanted:
            chosen.append(unit)
            count += sizes[unit]
    held = np.isin(roots, chosen or units[sizes[units].argmin()])
    return picked(examples, np.flatnonzero(~held)), list(picked(examples, np.flatnonzero(held)))


def _roots(examples: Sequence[Example], few_inputs: bool) -> tuple[np.ndarray, bool]:
    """Returns the first row that each is linked to by a chain of equal inputs or groups, and if there are groups."""
    from scipy.sparse import coo_matrix, csgraph

    rows = np.arange(len(examples))
    roots = rows if few_inputs else _firsts(keys_of(examples))
    groups = np.fromiter((0 if example.group is None else hash(example.group) | 1 for example in examples), np.int64)
    if len(members := np.flatnonzero(groups)):  # Each row is linked to the first with its inputs and to its group's.
        ends = np.r_[rows, members], np.r_[roots, members[_firsts(groups[members])]]
        links = coo_matrix((np.ones(len(ends[0])), ends), (len(rows), len(rows)))
        roots = _firsts(csgraph.connected_components(links, directed=False)[1])
    return roots, bool(len(members))


def _firsts(values: np.ndarray) -> np.ndarray:
    """Returns for each value the index at which it first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def overlap(train: Sequence[Example], valid: Sequence[Example], few_inputs: bool) -> list[Example]:
    """Returns the validation rows that training would give away."""

    def marks(example: Example) -> set[tuple[str, ...]]:
        keys = {(example.key, text) for text in example.references} if few_inputs else {(example.key,)}
        return {*keys, ("group", example.group)} if example.group is not None else {*keys}

    theirs = {mark for example in valid for mark in marks(example)}
    seen = {mark for example in train for mark in marks(example) & theirs}
    return [example for example in valid if marks(example) & seen]

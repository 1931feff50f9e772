"""Examples, and which of them belong together."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from graftlm.core.cells import Inputs, fingerprint, is_empty, spell

MIN_UNITS = 10  # with fewer parts that can be split apart, every one is needed for training
MAX_VALID_ROWS = 1000


@dataclass(frozen=True)
class Example:
    inputs: Inputs
    references: list[str]
    place: str  # of its first row, for messages
    group: str | None = None

    @cached_property
    def key(self) -> str:
        """Equal for equal inputs."""
        return fingerprint(self.inputs)


def references(cell: Any) -> list[str]:
    """A target cell's texts: one, or a list of them."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    items = [item for item in (cell if isinstance(cell, list | tuple) else [cell]) if not is_empty(item)]
    if nested := next((item for item in items if isinstance(item, dict | list | tuple)), None):
        raise ValueError(
            f"a target is a text or a list of texts, not {json.dumps(nested, default=str)[:40]}. "
            "To have JSON written, store it as a string"
        )
    return [spell(item) for item in items]


def has_few_inputs(examples: Sequence[Example]) -> bool:
    """Whether inputs repeat so much (two sentiments, say) that each row must count as an example of its own."""
    distinct = len({example.key for example in examples})
    return len(examples) >= (2 if distinct < MIN_UNITS else 20) * distinct


def merge_equal(examples: Sequence[Example]) -> list[Example]:
    """One example for each distinct input, with all of its references."""
    merged: dict[str, Example] = {}
    for example in examples:
        merged.setdefault(example.key, replace(example, references=[])).references.extend(example.references)
    return list(merged.values())


def split(
    examples: Sequence[Example], share: float, few_inputs: bool, seed: int
) -> tuple[list[Example], list[Example]]:
    """Training and validation rows. Equal inputs stay on one side, unless there are few, and so does a group."""
    units = _units(examples, few_inputs)
    grouped = any(example.group is not None for example in examples)
    if not share or len(examples) < MIN_UNITS or len(units) < (2 if grouped else MIN_UNITS):
        return list(examples), []
    random.Random(seed).shuffle(units)
    wanted = min(MAX_VALID_ROWS, max(1, round(share * len(examples))))
    held: set[int] = set()
    for unit in units[1:]:
        if len(held) < wanted and len(held) + len(unit) <= 1.5 * wanted:
            held.update(unit)
    smallest = min(units, key=len)
    held = held or set(smallest)
    return [item for i, item in enumerate(examples) if i not in held], [examples[i] for i in sorted(held)]


def _units(examples: Sequence[Example], few_inputs: bool) -> list[list[int]]:
    """The rows that are joined, directly or through others, by an equal input or group."""
    parents = list(range(len(examples)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first: dict[tuple[str, str], int] = {}
    for index, example in enumerate(examples):
        for sort, value in (("input", None if few_inputs else example.key), ("group", example.group)):
            if value is not None:
                parents[root(index)] = root(first.setdefault((sort, value), index))
    units: dict[int, list[int]] = {}
    for index in range(len(examples)):
        units.setdefault(root(index), []).append(index)
    return list(units.values())


def overlap(train: Sequence[Example], valid: Sequence[Example], few_inputs: bool) -> list[Example]:
    """The validation rows that training would give away."""

    def marks(example: Example) -> set[tuple[str, ...]]:
        own = {(example.key, text) for text in example.references} if few_inputs else {(example.key,)}
        return {*own, ("group", example.group)} if example.group is not None else {*own}

    seen = {mark for example in train for mark in marks(example)}
    return [example for example in valid if marks(example) & seen]

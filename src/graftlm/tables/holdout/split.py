"""Holds out examples for validation, so that none of them is given away by the training rows."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graftlm.tables.examples import MIN_UNITS, Example, firsts
from graftlm.tables.holdout.duplicates import Links, Sketches, count_distinct
from graftlm.tables.values.texts import is_short

MAX_VALID_ROWS = 1000


class Split(NamedTuple):
    held: np.ndarray  # Whether each example is for validation.
    alike: int = 0  # How many examples stay with an earlier one for no other reason than a shared or similar text.
    too_alike: bool = False  # Whether shared texts tie so many together that they could not be kept apart.


def split(sketches: Sketches, share: float, few_inputs: bool, seed: int, by_text: bool = True) -> Split:
    """A group stays on one side, and so do equal inputs unless there are few, and with `by_text` near duplicates."""
    nothing = np.zeros(sketches.count, bool)
    if not share or sketches.count < MIN_UNITS:
        return Split(nothing)
    links = [sketches.same_group(), *([] if few_inputs else [sketches.same_inputs()])]
    roots = plain = _roots(sketches.count, links)
    too_alike = False
    ties = [sketches.same_text, sketches.near_texts, *([] if few_inputs else [sketches.near_inputs])]
    for more in ties if by_text else ():
        sizes = np.bincount(joined := _roots(sketches.count, [*links, new := more()]))
        # Texts from a template are all alike. Nothing could be held out if that counted.
        if np.count_nonzero(sizes) >= MIN_UNITS and sizes.max() <= max(sketches.count / 2, np.bincount(roots).max()):
            links, roots = [*links, new], joined
        elif more == sketches.same_text:
            too_alike = not few_inputs and not np.array_equal(joined, roots)
    sizes = np.bincount(roots)
    units = np.flatnonzero(sizes)
    if len(units) < (2 if sketches["groups"].any() else MIN_UNITS):
        return Split(nothing)
    alike = count_distinct(plain) - len(units)
    order = units.tolist()
    random.Random(seed).shuffle(order)
    wanted = min(MAX_VALID_ROWS, max(1, round(share * sketches.count)))
    chosen, count = [], 0
    for unit in order[1:]:
        if count >= wanted:
            break
        if count + sizes[unit] <= 1.5 * wanted:
            chosen.append(unit)
            count += sizes[unit]
    return Split(np.isin(roots, chosen or min(order, key=sizes.__getitem__)), alike, too_alike)


def _roots(count: int, links: Sequence[Links]) -> np.ndarray:
    """Returns the first example that each is tied to by a chain of links."""
    from scipy.sparse import coo_matrix, csgraph

    one = np.concatenate([ends[0] for ends in links])
    other = np.concatenate([ends[1] for ends in links])
    if not (real := one != other).any():
        return np.arange(count)
    graph = coo_matrix((np.ones(real.sum()), (one[real], other[real])), (count, count))
    return firsts(csgraph.connected_components(graph, directed=False)[1])


def overlap(train: Sequence[Example], valid: Sequence[Example], few_inputs: bool) -> list[Example]:
    """Returns the validation rows that training would give away."""

    def traits(example: Example) -> set[tuple[str, ...]]:
        texts = example.references
        keys = set[tuple[str, ...]]()
        keys |= {(example.key, text) for text in texts} if few_inputs else {(example.key,)}
        keys |= {("text", text) for text in texts if not is_short(text)}
        return {*keys, ("group", example.group)} if example.group is not None else keys

    theirs = {trait for example in valid for trait in traits(example)}
    seen = {trait for example in train for trait in traits(example) & theirs}
    return [example for example in valid if traits(example) & seen]
